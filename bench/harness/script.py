"""What the model says: write a file, list its directory again and again, and answer."""

from __future__ import annotations

from collections.abc import Sequence

PROMPT = "Write a note, and keep an eye on it."
ANSWER = "The note is still there."
NOTE = "/note.txt"


def calls(steps: int) -> list[tuple[str, dict[str, str]]]:
    """Each is a tool's name and its arguments. With no steps the model answers at once."""
    if not steps:
        return []
    return [("write_file", {"file_path": NOTE, "content": "Hello.\n"}), *[("ls", {"path": "/"})] * steps]


def are_right(results: Sequence[str], steps: int) -> bool:
    """The tools' results. A listing has the note only if the write took effect."""
    return len(results) == len(calls(steps)) and all(NOTE in result for result in results)
