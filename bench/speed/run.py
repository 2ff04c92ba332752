"""Takes each contestant through the chosen rows."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack

from deepagents.backends.protocol import ExecuteResponse

from .. import engine
from ..options import SPEED_ROWS, Options
from ..report import Report
from ..sampling import Samples, in_parallel, sample
from .peers import CONTESTANTS, Peer, Place
from .rows import Results, Sizes, add_tables
from .workloads import Workloads, is_silent_success

_STARTS = {"warm", "cold"}
_FLEET_ROWS = {*_STARTS, "fleet", "memory"}
_TURNS = 10


def run(options: Options, report: Report) -> None:
    logging.disable(logging.INFO)  # SWE-ReX logs to stdout, where the tables go.
    sizes = options.size(Sizes(fleet=16, files=2000, blob_mib=64), Sizes(fleet=2, files=200, blob_mib=2))
    kinds = [kind for kind in CONTESTANTS if kind.name in options.peers]
    obstacles = {kind.name: obstacle for kind in kinds if (obstacle := kind.obstacle())}
    for name, obstacle in obstacles.items():
        report.note(f"{name} was left out: {obstacle}.")
    kinds = [kind for kind in kinds if kind.name not in obstacles]
    chosen = list(options.chosen(SPEED_ROWS))
    results: Results = {kind.name: {} for kind in kinds}
    for kind in kinds:
        if rows := [row for row in chosen if row in _FLEET_ROWS and row in kind.rows]:
            with report.attempt(f"{kind.name}: {', '.join(rows)}"):
                results[kind.name].update(_measure_fleet(kind, rows, options, sizes))
    if rows := [row for row in chosen if row not in _FLEET_ROWS]:
        with report.attempt(", ".join(rows)):
            for name, row, samples in _measure_in_turns(kinds, rows, options, sizes):
                results[name].setdefault(row, []).extend(samples)
    add_tables(report, results, sizes)


def _measure_in_turns(
    kinds: list[type[Peer]], rows: list[str], options: Options, sizes: Sizes
) -> Iterator[tuple[str, str, Samples]]:
    """A shared machine's speed drifts from one minute to the next, so all do one row before any does the next."""
    with ExitStack() as stack:
        workloads = {}
        for kind in [kind for kind in kinds if "true" in kind.rows]:
            peer = kind(options, 1, stack)
            workloads[kind.name] = Workloads(peer.open(), options.seconds, sizes.files, sizes.blob_mib)
            peer.settle()
        for row in rows:
            # A transfer takes too long for several turns.
            for _ in range(1 if row in ("upload", "download") else _TURNS):
                for name, work in workloads.items():
                    yield name, row, work.by_row()[row]()


def _measure_fleet(
    kind: type[Peer], rows: list[str], options: Options, sizes: Sizes
) -> Iterator[tuple[str, Samples]]:
    wants_fleet = "fleet" in rows or "memory" in rows
    count = sizes.fleet
    with ExitStack() as stack:
        peer = kind(options, count, stack)
        peer.settle()
        fleet: list[Place] = []

        def start(seconds: float, least: int, most: int) -> Samples:
            def first_result(_: int) -> ExecuteResponse:
                fleet.append(place := peer.open())
                return place.backend.execute("true")

            return sample(first_result, is_silent_success, seconds, least=least, most=most, warm_up=0)

        for row in _STARTS.intersection(rows):
            yield row, start(3 * options.seconds, min(5, count), count)
        missing = (count if wants_fleet else 1) - len(fleet)
        in_parallel(lambda _: start(0, 1, 1), range(missing), 4)
        peer.settle()

        if "memory" in rows:
            yield "memory", in_parallel(engine.memory_mib, peer.containers(), count)
            in_parallel(_nine_commands, fleet, 4)
            yield "used", in_parallel(engine.memory_mib, peer.containers(), count)
        if "fleet" in rows:
            yield "fleet", [_commands_a_second(fleet, 2 * options.seconds)]


def _nine_commands(place: Place) -> None:
    sample(lambda _: place.backend.execute("true"), is_silent_success, 0, least=9, warm_up=0)


def _commands_a_second(fleet: list[Place], seconds: float) -> float:
    def keep_busy(place: Place) -> int:
        return len(sample(lambda _: place.backend.execute("true"), is_silent_success, seconds, warm_up=0))

    began = time.perf_counter()
    return sum(in_parallel(keep_busy, fleet, len(fleet))) / (time.perf_counter() - began)
