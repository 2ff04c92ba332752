"""Takes workspaces of three sizes through every job, where disks share blocks and where they do not."""

from __future__ import annotations

from statistics import median

from ..options import COPIES_ROWS, Options
from ..report import Report, amount, at_least, at_most, table
from ..service import serve
from .jobs import Cost, Jobs

Costs = dict[str, Cost]

_DISK = "4GiB"


def run(options: Options, report: Report) -> None:
    sizes = options.size([0, 2000, 20_000], [0, 20, 200])
    rounds = options.size(5, 1)
    shared, warm, chunks = {}, {}, {}
    if "shared" in options.chosen(COPIES_ROWS):
        shared = {files: _without_pool(options, "hard", files, rounds) for files in sizes}
        warm = {files: _with_pool(options, files, rounds) for files in sizes}
        _add_targets(report, empty=shared[0], full=shared[sizes[-1]], warm=warm[sizes[-1]])
        _add_table(report, "Shared blocks", shared)
        _add_table(report, "Shared blocks, warm pool", warm)
    if "chunks" in options.chosen(COPIES_ROWS):
        chunks = {files: _without_pool(options, "watched", files, 1) for files in sizes}
        _add_table(report, "Chunks", chunks)

    every_cost = [
        cost for kind in (shared, warm, chunks) for costs in kind.values() for cost in costs.values()
    ]
    report.figure(
        "The service's peak memory", max(cost.service_mib for cost in every_cost), "MiB", at_most(100)
    )


def _without_pool(options: Options, disk_limit: str, files: int, rounds: int) -> Costs:
    with serve(options, cpus=2, disk=_DISK, disk_limit=disk_limit) as (service, client):
        jobs = Jobs(service, client, files)
        # These come first, so that a backup holds the workspace alone.
        jobs.backup()
        jobs.backup()
        jobs.snapshot_and_restore()
        for _ in range(rounds):
            jobs.start()
            jobs.fork()
            jobs.wake()
            jobs.snapshot_and_restore()
        return jobs.costs


def _with_pool(options: Options, files: int, rounds: int) -> Costs:
    with serve(options, cpus=2, disk=_DISK, disk_limit="hard", warm=2) as (service, client):
        jobs = Jobs(service, client, files)
        for _ in range(rounds):
            jobs.fork()
            jobs.wake()
        return jobs.costs


def _add_targets(report: Report, *, empty: Costs, full: Costs, warm: Costs) -> None:
    for job in ("fork", "restore"):
        name = f"{job.capitalize()} of the largest workspace"
        times = median(full[job].ms), median(empty[job].ms)
        report.ratio(f"{name}: times as long as of an empty one", *times, "ms", at_most(1.5))
        report.figure(f"{name}: disk", median(full[job].disk_mib), "MiB", at_most(50))
    for job in ("fork", "wake"):
        name = f"Its {job} with a warm pool: times as fast as a cold start"
        report.ratio(name, median(full["start"].ms), median(warm[job].ms), "ms", at_least(3))
    further = full["further snapshot"]
    # The target is a twentieth of the six seconds that it takes to copy every byte.
    report.figure("A further snapshot of it", median(further.ms), "ms", at_most(300))
    report.figure("A further snapshot of it: disk", median(further.disk_mib), "MiB", at_most(25))


def _add_table(report: Report, title: str, by_size: dict[int, Costs]) -> None:
    def cell(cost: Cost) -> str:
        return f"{amount(median(cost.ms))}; {median(cost.disk_mib):,.1f}; {cost.service_mib:.0f}"

    head = [f"{title}: ms; disk, MiB; the service's memory, MiB", *(f"{files:,} files" for files in by_size)]
    report.note(table(head, [[job, *(cell(costs[job]) for costs in by_size.values())] for job in by_size[0]]))
