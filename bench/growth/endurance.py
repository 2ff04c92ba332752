"""Very many commands in one sandbox."""

from __future__ import annotations

import os
import time
from dataclasses import dataclass
from itertools import chain
from statistics import median

from .. import procfs
from ..commands import latency
from ..options import Options
from ..report import Report, at_most, progress
from ..sampling import check, in_parallel
from .bed import Bed, new_bed

# Enough to keep two cores busy.
_WIDTH = 4
_BATCH = 10_000
_TURNS = 10
# What "where they began" allows. The service's database cache fills slowly, as does the guest's index of ids.
_RISE_MIB = {"service": at_most(4), "guest": at_most(1)}
_SLOWDOWN = at_most(1.2)


@dataclass(frozen=True)
class _Vitals:
    memory_mib: dict[str, float]
    descriptors: dict[str, int]


def commands(options: Options, report: Report) -> None:
    count, warm_up = options.size((100_000, 2000), (200, 20))
    with new_bed(options) as bed:
        # The guest keeps its latest 1,024 commands, so the beginning is when that table is full.
        _run(bed, range(warm_up))
        before = _vitals(bed)
        for done in range(0, count, _BATCH):
            progress(f"{done:,} of {count:,} commands")
            _run(bed, range(done, min(done + _BATCH, count)))
        after = _vitals(bed)
        with new_bed(options) as control:
            _run(control, range(warm_up))
            worn_ms, new_ms = _latencies_in_turns([bed, control], options.seconds)

    title = f"After {count:,} commands"
    report.ratio(f"{title}: latency, against a new service", worn_ms, new_ms, "ms", _SLOWDOWN)
    for process, mib in before.memory_mib.items():
        report.rise(
            f"{title}: rise in memory, {process}", mib, after.memory_mib[process], "MiB", _RISE_MIB[process]
        )
    for process, held in before.descriptors.items():
        report.rise(
            f"{title}: rise in descriptors, {process}", held, after.descriptors[process], "", at_most(0)
        )
    if "guest" not in before.descriptors:
        report.note("The guest's descriptors were not counted, since only root may see them.")


def _run(bed: Bed, numbers: range) -> None:
    def echo(number: int) -> None:
        result = bed.sandbox.run(["echo", str(number)])
        check(result.exit_code == 0 and result.text == f"{number}\n", result)

    in_parallel(echo, numbers, _WIDTH)


def _latencies_in_turns(beds: list[Bed], seconds: float) -> list[float]:
    """The machine's own speed drifts too much to compare with a time from minutes before."""
    turns = [[latency([bed.sandbox], seconds / 4) for bed in beds] for _ in range(_TURNS)]
    return [median(chain.from_iterable(own)) for own in zip(*turns, strict=True)]


def _vitals(bed: Bed) -> _Vitals:
    # Lets the audit log's last batch through.
    time.sleep(1)
    # The guest's children are its idle supervisors.
    families = {"service": [bed.service.pid], "guest": procfs.with_children(bed.guest_pid)}
    visible = [name for name in families if name == "service" or os.geteuid() == 0]
    return _Vitals(
        {name: sum(map(procfs.resident_mib, pids)) for name, pids in families.items()},
        {name: sum(map(procfs.descriptors, families[name])) for name in visible},
    )
