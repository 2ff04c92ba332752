"""What one key's large writes and stalled downloads cost another tenant, in a service capped at 512 MiB."""

from __future__ import annotations

import sys
import time
from statistics import median
from subprocess import PIPE

from berth_sandbox import Client, Sandbox

from .. import procfs
from ..cleanup import child
from ..commands import in_sandbox, latency
from ..options import Options
from ..report import Report, amount, at_most, progress
from ..sampling import MIB, Samples, check, p99
from ..service import Service, serve
from . import load

_CAP_MIB = 512
_SLOWDOWN = at_most(5)


def run(options: Options, report: Report) -> None:
    writes, downloads = options.size((64, 1100), (4, 30))
    seconds = 5 * options.seconds
    with serve(options, memory_cap=_CAP_MIB * MIB) as (service, admin):
        noisy_token = admin.create_token(tenant="noisy", key=load.KEY)[1]
        with (
            Client(service.url, noisy_token) as noisy,
            Client(service.url, admin.create_token(tenant="quiet")[1], retry_for=0) as quiet,
        ):
            in_sandbox(noisy.sandbox(load.KEY), f"head -c 64M /dev/zero > {load.FILE}")
            sandbox = quiet.sandbox("quiet")
            usual = median(latency([sandbox], seconds))
            for title, counts in [
                (f"{writes} writes of 16 MiB", (writes, 0)),
                (f"{downloads:,} stalled downloads", (0, downloads)),
                ("both", (writes, downloads)),
            ]:
                progress(title)
                samples, rate = _beside(service, noisy_token, counts, sandbox, seconds)
                report.ratio(
                    f"Another tenant's `true` beside {title}", median(samples), usual, "ms", _SLOWDOWN
                )
                basis = f"writes at {amount(rate, 'MiB/s')}"
                report.figure(f"Its p99 beside {title}", p99(samples), "ms", at_most(250), basis)
        report.figure("The service's peak memory", procfs.peak_mib(service.pid), "MiB", at_most(_CAP_MIB))


def _beside(
    service: Service, token: str, counts: tuple[int, int], sandbox: Sandbox, seconds: float
) -> tuple[Samples, float]:
    """The latencies under the load, and how fast its writes went."""
    command = [sys.executable, "-m", load.__name__, *map(str, counts)]
    with child(command, env={**service.env, "BERTH_TOKEN": token}, stdin=PIPE, stdout=PIPE) as process:
        began = time.monotonic()
        check(process.stdout and process.stdout.readline() == b"ready\n", "the load did not start")
        samples = latency([sandbox], seconds)
        passed = time.monotonic() - began
        written = process.communicate(timeout=60)[0]
    check(process.returncode == 0, "a call of the load failed")
    return samples, int(written) * load.WRITE_BYTES / MIB / passed
