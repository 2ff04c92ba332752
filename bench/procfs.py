"""What a process of this machine uses."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def field(file: str, name: str) -> str:
    """The value on the first line of the form `name: value`, or nothing."""
    pairs = (line.partition(":") for line in Path(file).read_text().splitlines())
    return next((value.strip() for key, _, value in pairs if key.strip() == name), "")


def mib(file: str, name: str) -> float:
    return int(field(file, name).removesuffix("kB")) / 1024


def resident_mib(pid: int) -> float:
    return mib(f"/proc/{pid}/status", "VmRSS")


def peak_mib(pid: int) -> float:
    """The kernel's own high-water mark, which no sampling could miss."""
    return mib(f"/proc/{pid}/status", "VmHWM")


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def _stat(pid: int) -> list[str]:
    """The fields after the name, which may hold spaces."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_seconds(pid: int) -> float:
    user, system = _stat(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def with_children(pid: int) -> list[int]:
    family = [pid]
    for other in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):  # It has ended.
            if int(_stat(other)[1]) == pid:
                family.append(other)
    return family
