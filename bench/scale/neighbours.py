"""What one sandbox's flood of output, or its busy loops, cost the others."""

from __future__ import annotations

import time
from collections.abc import Sequence
from statistics import median
from subprocess import DEVNULL, PIPE

from berth_sandbox import Sandbox

from .. import engine
from ..cleanup import child
from ..commands import latency
from ..report import Report, amount, at_most
from ..sampling import MIB, Samples, check, p99
from ..service import Service, container_of

_SLOWDOWN = at_most(5)
_P99_MS = at_most(250)
_RAMP_SECONDS = 0.5
# Ends the noise even if this program is killed.
_LONGEST = 120
_BURN = "for n in 1 2 3 4 5 6 7 8; do while :; do :; done & done; wait"


def measure(
    service: Service, noisy: Sandbox, others: Sequence[Sandbox], seconds: float, report: Report
) -> None:
    quiet = median(latency(others, seconds))
    for title, disturb in [("floods its output", _flood), ("burns its CPU", _burn)]:
        samples, how_hard = disturb(service, noisy, others, seconds)
        report.ratio(
            f"While one sandbox {title}: the others' latency", median(samples), quiet, "ms", _SLOWDOWN
        )
        report.figure(f"While one sandbox {title}: their p99", p99(samples), "ms", _P99_MS, how_hard)


def _flood(
    service: Service, noisy: Sandbox, others: Sequence[Sandbox], seconds: float
) -> tuple[Samples, str]:
    # The reader is another process, or it would slow this one's calls by itself.
    command = [
        str(service.binary),
        "exec",
        noisy.key,
        "--timeout",
        f"{_LONGEST}s",
        "--id",
        "flood",
        "--",
        "yes",
    ]
    with (
        child(command, env=service.env, stdout=PIPE, stderr=DEVNULL) as flood,
        child(["wc", "--bytes"], stdin=flood.stdout, stdout=PIPE) as count,
    ):
        began = time.monotonic()
        time.sleep(_RAMP_SECONDS)
        samples = latency(others, seconds)
        check(flood.poll() is None, "the flood ended early")
        noisy.process("flood").cancel()
        rate = int(count.communicate(timeout=_LONGEST)[0]) / MIB / (time.monotonic() - began)
    check(rate > 1, "there was no flood")
    return samples, f"a flood of {amount(rate, 'MiB/s')}"


def _burn(_: Service, noisy: Sandbox, others: Sequence[Sandbox], seconds: float) -> tuple[Samples, str]:
    container = container_of(noisy)
    with noisy.start(_BURN, timeout=_LONGEST) as burn:
        time.sleep(_RAMP_SECONDS)
        began, before = time.monotonic(), engine.cpu_seconds(container)
        samples = latency(others, seconds)
        cores = (engine.cpu_seconds(container) - before) / (time.monotonic() - began)
        check(burn.cancel().kind == "cancelled" and cores > 0, "the loops did not run throughout")
    return samples, f"loops on {amount(cores)} cores"
