"""Searching more files, and reading and editing longer ones."""

from __future__ import annotations

from berth_sandbox.types import Page

from ..commands import in_sandbox
from ..options import Options
from ..report import Report
from ..sampling import MIB, Samples, sample
from ..tree import NEEDLE, PATTERN, Tree
from .bed import Bed, compare

_LINE_BYTES = 64


def search(options: Options, report: Report) -> None:
    def work(bed: Bed, count: int) -> dict[str, Samples]:
        tree = Tree("/workspace/tree", count)
        in_sandbox(bed.sandbox, tree.command())
        grep = sample(
            lambda _: bed.sandbox.grep(NEEDLE, tree.root),
            lambda _, found: tree.are_needles((each.path, each.line, each.text) for each in found.matches),
            options.seconds / 2,
        )
        glob = sample(
            lambda _: bed.sandbox.glob(PATTERN, tree.root),
            lambda _, found: tree.are_markdown(each.path for each in found.entries),
            options.seconds / 2,
        )
        return {"Grep": grep, "Glob": glob}

    compare(options, report, work, options.size(2000, 100), "files")


def text(options: Options, report: Report) -> None:
    def read(bed: Bed, mib: int) -> dict[str, Samples]:
        lines = _make_text(bed, mib)
        wanted = "\n".join(f"{number + 1:0{_LINE_BYTES - 1}}" for number in range(lines - 100, lines))
        samples = sample(
            lambda _: bed.sandbox.read("text", lines - 100, 100),
            lambda _, page: isinstance(page, Page) and page.text == wanted,
            options.seconds / 2,
        )
        return {"Read the last 100 lines": samples}

    def edit(bed: Bed, mib: int) -> dict[str, Samples]:
        _make_text(bed, mib)
        # Each edit finds its text only if the one before it was made.
        samples = sample(
            lambda number: bed.sandbox.edit("text", f"<{number}>", f"<{number + 1}>"),
            lambda _, places: places == 1,
            options.seconds / 2,
        )
        return {"Edit": samples}

    compare(options, report, read, options.size(10, 1), "MiB")
    # An edit holds the whole file, which is why it is limited to 16 MiB.
    compare(options, report, edit, 1, "MiB", streams=False)


def _make_text(bed: Bed, mib: int) -> int:
    """Numbered lines, and then a mark. Returns how many are numbered."""
    lines = mib * MIB // _LINE_BYTES
    in_sandbox(bed.sandbox, f"seq -f %0{_LINE_BYTES - 1}.0f {lines} > text && echo '<0>' >> text")
    return lines
