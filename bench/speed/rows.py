"""What each row is called, what Berth must reach in it, and the tables of them."""

from __future__ import annotations

from dataclasses import dataclass
from statistics import median

from ..report import Report, amount, at_least, at_most, table
from ..sampling import Samples, p99

Results = dict[str, dict[str, Samples]]
"""By contestant, then by row."""


@dataclass(frozen=True)
class Sizes:
    fleet: int
    files: int
    blob_mib: int


_TITLES = {
    "warm": "New sandbox to first result, warm pool",
    "cold": "New sandbox to first result, no pool",
    "true": "`true`",
    "script": "`true && true`, which needs a shell",
    "write": "Write 4 KiB",
    "read": "Read 100 lines",
    "edit": "Edit",
    "grep": "Grep {files:,} files",
    "glob": "Glob {files:,} files",
    "upload": "Upload {blob_mib} MiB",
    "download": "Download {blob_mib} MiB",
    "fleet": "Commands a second, {fleet} sandboxes",
    "memory": "Idle memory in the container",
    "used": "The same after ten commands",
}
_UNITS = {"fleet": "", "memory": "MiB", "used": "MiB"}

# The row, the peer, and how many times as fast as that peer Berth must be.
_TIMES_AS_FAST = [
    ("warm", "llm-sandbox", 5),
    ("true", "swe-rex", 2),
    ("true", "docker-exec", 20),
    ("write", "swe-rex", 4),
    ("read", "swe-rex", 4),
    ("edit", "swe-rex", 4),
    ("grep", "swe-rex", 1.5),
    ("glob", "swe-rex", 8),
    ("upload", "docker-exec", 1),
    ("download", "docker-exec", 1),
    ("fleet", "swe-rex", 2.5),
]
_TIMES_AS_FAST_UNDER_GVISOR = 3
_COLD_START_RATIO = 1.25
_SUDO_START_RATIO = 1.5
_IDLE_MIB = 3


def _cell(samples: Samples | None) -> str:
    if not samples:
        return ""
    spread = f" ({amount(p99(samples))}; {len(samples)})" if len(samples) > 1 else ""
    return amount(median(samples)) + spread


def add_tables(report: Report, results: Results, sizes: Sizes) -> None:
    titles = {row: title.format(**vars(sizes)) for row, title in _TITLES.items()}
    medians = {(row, name): median(samples) for name in results for row, samples in results[name].items()}

    for row, peer, times in _TIMES_AS_FAST:
        if (ours := medians.get((row, "berth"))) and (theirs := medians.get((row, peer))):
            over, under = (ours, theirs) if row == "fleet" else (theirs, ours)
            name = f"{titles[row]}: times as fast as {peer}"
            report.ratio(name, over, under, _UNITS.get(row, "ms"), at_least(times))
    if (ours := medians.get(("true", "berth-gvisor"))) and (
        theirs := medians.get(("true", "docker-exec-gvisor"))
    ):
        name = f"{titles['true']} under gVisor: times as fast as docker-exec"
        report.ratio(name, theirs, ours, "ms", at_least(_TIMES_AS_FAST_UNDER_GVISOR))
    if (ours := medians.get(("cold", "berth"))) and (theirs := medians.get(("cold", "docker-exec"))):
        name = f"{titles['cold']}: times as long as docker-exec"
        report.ratio(name, ours, theirs, "ms", at_most(_COLD_START_RATIO))
    if (ours := medians.get(("cold", "berth-sudo"))) and (default := medians.get(("cold", "berth"))):
        name = f"{titles['cold']}, with sudo: times as long as without"
        report.ratio(name, ours, default, "ms", at_most(_SUDO_START_RATIO))
    if idle := medians.get(("memory", "berth")):
        report.figure(titles["memory"], idle, "MiB", at_most(_IDLE_MIB))

    lines = [
        [", ".join(filter(None, [title, _UNITS.get(row, "ms")])), *cells]
        for row, title in titles.items()
        if any(cells := [_cell(by_row.get(row)) for by_row in results.values()])
    ]
    report.note(table(["Median (p99; samples)", *results], lines))
