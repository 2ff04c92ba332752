"""The files that are searched: 40 lines each, 40 to a directory. A tenth are Markdown, and a hundredth hold the needle."""

from __future__ import annotations

import shlex
from collections.abc import Iterable

NEEDLE = "needle(42)"
PATTERN = "**/*.md"

_MAKE = """
import pathlib
for n in range({count}):
    path = pathlib.Path({root!r}, f"d{{n // 40}}/f{{n}}.{{'py' if n % 10 else 'md'}}")
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = "".join(f"value_{{n}}_{{i}} = compute({{i}}, 'some text')\\n" for i in range(40))
    path.write_text(lines + ("" if n % 100 else "{needle}\\n"))
"""


class Tree:
    def __init__(self, root: str, count: int) -> None:
        self.root, self._count = root, count

    def command(self) -> str:
        """Makes it."""
        return shlex.join(["python3", "-c", _MAKE.format(root=self.root, count=self._count, needle=NEEDLE)])

    def are_markdown(self, paths: Iterable[str]) -> bool:
        return self._relative(paths) == self._every(10)

    def are_needles(self, matches: Iterable[tuple[str, int, str]]) -> bool:
        """Each match is a path, a line's number and its text."""
        matches = list(matches)
        paths = self._relative(path for path, _, _ in matches)
        return paths == self._every(100) and all(match[1:] == (41, NEEDLE) for match in matches)

    def _every(self, step: int) -> list[str]:
        return sorted(f"d{n // 40}/f{n}.md" for n in range(0, self._count, step))

    def _relative(self, paths: Iterable[str]) -> list[str]:
        return sorted(path.removeprefix(f"{self.root}/") for path in paths)
