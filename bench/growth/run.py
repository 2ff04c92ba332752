"""Runs the chosen rows."""

from __future__ import annotations

from ..options import GROWTH_ROWS, Options
from ..report import Report
from .endurance import commands
from .files import search, text
from .output import output
from .threads import thread
from .transfers import huge, transfer

_ROWS = {row.__name__: row for row in (search, text, transfer, output, thread, huge, commands)}


def run(options: Options, report: Report) -> None:
    for row in options.chosen(GROWTH_ROWS):
        with report.attempt(row):
            _ROWS[row](options, report)
