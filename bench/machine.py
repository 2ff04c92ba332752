"""Says what the figures were measured on."""

from __future__ import annotations

import os
import platform
import subprocess

from . import engine, procfs
from .options import IMAGE, Options


def describe(options: Options) -> str:
    info = engine.client().info()
    processor = procfs.field("/proc/cpuinfo", "model name") or platform.machine()
    memory = procfs.mib("/proc/meminfo", "MemTotal") / 1024
    version = subprocess.check_output([options.binary, "--version"], text=True).strip()
    lines = [
        "# Benchmarks\n",
        f"- {len(os.sched_getaffinity(0))} cores of {processor}, {memory:.0f} GiB, Linux {platform.release()}",
        f"- Docker {info['ServerVersion']} on {info['Driver']}, cgroup v{info['CgroupVersion']}, image {IMAGE}",
        f"- {version} ({options.binary}) as uid {os.geteuid()}, Python {platform.python_version()}",
        f"- Load {os.getloadavg()[0]:.2f} at the start",
    ]
    if options.quick:
        lines.append("- **A quick run**: the sizes are too small for any figure or verdict to count")
    return "\n".join(lines)
