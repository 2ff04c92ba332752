"""Figures, their targets, and the Markdown that shows them."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from .cleanup import raise_if_interrupted


@dataclass(frozen=True)
class Target:
    bound: float
    is_ceiling: bool

    def is_met(self, value: float) -> bool:
        return value <= self.bound if self.is_ceiling else value >= self.bound


def at_most(bound: float) -> Target:
    return Target(bound, is_ceiling=True)


def at_least(bound: float) -> Target:
    return Target(bound, is_ceiling=False)


def progress(text: str) -> None:
    print(f"bench: {text}", file=sys.stderr, flush=True)


def amount(value: float, unit: str = "") -> str:
    """Three significant digits, or a whole number."""
    number = f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"
    return number + unit if unit in ("", "×", "%") else f"{number} {unit}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in [head, ["---"] * len(head), *rows])


class Report:
    def __init__(self) -> None:
        self._rows: list[list[str]] = []
        self._notes: list[str] = []
        self.failures: list[str] = []

    def figure(
        self, name: str, value: float, unit: str, target: Target | None = None, basis: str = ""
    ) -> None:
        wanted = verdict = ""
        if target:
            wanted = f"{'≤' if target.is_ceiling else '≥'} {amount(target.bound, unit)}"
            verdict = "met" if target.is_met(value) else "**missed**"
        self._rows.append([name, amount(value, unit), wanted, verdict, basis])

    def ratio(self, name: str, over: float, under: float, unit: str, target: Target | None = None) -> None:
        self.figure(name, over / under, "×", target, f"{amount(over, unit)} / {amount(under, unit)}")

    def rise(self, name: str, before: float, after: float, unit: str, target: Target | None = None) -> None:
        self.figure(name, after - before, unit, target, f"{amount(before, unit)} → {amount(after, unit)}")

    def note(self, text: str) -> None:
        self._notes.append(text)

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """An error or a wrong result fails the run, but lets the other measurements go on."""
        progress(what)
        try:
            yield
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            self.failures.append(f"**Failed**, {what}: {error!r:.400}")
        raise_if_interrupted()

    def render(self) -> str:
        figures = (
            [table(["Figure", "Measured", "Target", "Result", "From"], self._rows)] if self._rows else []
        )
        return "\n\n".join([*figures, *self._notes, *self.failures])
