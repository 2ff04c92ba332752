"""A longer thread of `berth agent run`, with its checkpoints on disk."""

from __future__ import annotations

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from ..cleanup import scratch
from ..commands import PeakMeter
from ..harness import agents
from ..options import Options
from ..report import Report, at_most
from .bed import FACTOR


@dataclass(frozen=True)
class _Cost:
    ms: float
    disk_kib: float
    peak_mib: float
    request_kib: float


def thread(options: Options, report: Report) -> None:
    usual = options.size(100, 5)
    small, large = _cost(options, usual), _cost(options, FACTOR * usual)
    title = f"A thread, {usual:,} → {FACTOR * usual:,} steps"
    report.ratio(f"{title}: time", large.ms, small.ms, "ms", at_most(FACTOR))
    report.ratio(f"{title}: size on disk", large.disk_kib, small.disk_kib, "KiB", at_most(FACTOR))
    # Neither of these can be flat: the API takes the whole conversation with every request.
    report.ratio(f"{title}: last request", large.request_kib, small.request_kib, "KiB")
    report.rise(f"{title}: rise in peak memory", small.peak_mib, large.peak_mib, "MiB")


def _cost(options: Options, steps: int) -> _Cost:
    with scratch(options.folder) as folder:
        meter = PeakMeter(folder / "peaks")
        agent = agents.berth(options.binary, folder / "data", "--max-steps", str(steps + 2))
        conversation = replace(agent, command=meter.around(agent.command)).converse(steps)
        ms = conversation.start_ms() + steps * conversation.step_ms()
        request_kib = len(json.dumps(conversation.last_request)) / 1024
        return _Cost(ms, _database_kib(folder / "data/agent.db"), meter.mib(), request_kib)


def _database_kib(path: Path) -> float:
    """With its write-ahead log folded in, whose size says nothing of the thread's."""
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return path.stat().st_size / 1024
