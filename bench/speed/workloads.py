"""The rows that are timed in one sandbox. Each makes its own files, so any can run alone."""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Callable
from functools import cached_property

from deepagents.backends.protocol import ExecuteResponse

from ..sampling import MIB, Samples, check, sample
from ..tree import NEEDLE, PATTERN, Tree
from .peers import Place

# Enough for a steady median, and few enough files for one directory.
_MOST_WRITES = 200


def is_silent_success(_: int, result: ExecuteResponse) -> bool:
    return result.exit_code == 0 and not result.output


class Workloads:
    def __init__(self, place: Place, seconds: float, files: int, blob_mib: int) -> None:
        self._backend, self._root = place.backend, place.root
        self._files, self._blob_mib = files, blob_mib
        # These are the lengths of one turn.
        self._seconds, self._transfer_seconds = seconds / 4, 2 * seconds
        self._turns_of_writing = 0

    def by_row(self) -> dict[str, Callable[[], Samples]]:
        rows = (
            self.true,
            self.script,
            self.write,
            self.read,
            self.edit,
            self.grep,
            self.glob,
            self.upload,
            self.download,
        )
        return {row.__name__: row for row in rows}

    def _shell(self, command: str) -> str:
        root = shlex.quote(self._root)
        result = self._backend.execute(f"mkdir -p {root} && cd {root} && {command}")
        check(result.exit_code == 0, result)
        return result.output

    def _has_digest(self, command: str, content: bytes) -> bool:
        return self._shell(f"{command} | sha256sum").startswith(hashlib.sha256(content).hexdigest())

    def _lines(self, name: str) -> str:
        self._shell(f"seq -f 'line %g' 0 999 > {name} && echo '<0>' >> {name}")
        return f"{self._root}/{name}"

    @cached_property
    def _tree(self) -> Tree:
        tree = Tree(f"{self._root}/tree", self._files)
        self._shell(tree.command())
        return tree

    def true(self) -> Samples:
        return sample(lambda _: self._backend.execute("true"), is_silent_success, self._seconds)

    def script(self) -> Samples:
        return sample(lambda _: self._backend.execute("true && true"), is_silent_success, self._seconds)

    def write(self) -> Samples:
        self._turns_of_writing += 1
        folder = f"new-{self._turns_of_writing}"
        self._shell(f"mkdir {folder}")
        text = ("x" * 63 + "\n") * 64
        samples = sample(
            lambda number: self._backend.write(f"{self._root}/{folder}/{number}.txt", text),
            lambda _, result: result.error is None,
            self._seconds,
            most=_MOST_WRITES,
        )
        check(
            self._has_digest(f"cat {folder}/*", text.encode() * (len(samples) + 1)),
            "the written files differ",
        )
        return samples

    def read(self) -> Samples:
        path, window = self._lines("read.txt"), [f"line {number}" for number in range(400, 500)]
        return sample(
            lambda _: self._backend.read(path, offset=400, limit=100),
            lambda _, result: result.file_data and result.file_data["content"].splitlines() == window,
            self._seconds,
        )

    def edit(self) -> Samples:
        path = self._lines("edit.txt")
        # Each edit finds its text only if the one before it was made.
        samples = sample(
            lambda number: self._backend.edit(path, f"<{number}>", f"<{number + 1}>"),
            lambda _, result: result.occurrences == 1,
            self._seconds,
        )
        wanted = "".join(f"line {number}\n" for number in range(1000)) + f"<{len(samples) + 1}>\n"
        check(self._has_digest("cat edit.txt", wanted.encode()), "the edited file differs")
        return samples

    def grep(self) -> Samples:
        tree = self._tree
        return sample(
            lambda _: self._backend.grep(NEEDLE, tree.root),
            lambda _, result: tree.are_needles(
                (match["path"], match["line"], match["text"]) for match in result.matches or ()
            ),
            self._seconds,
        )

    def glob(self) -> Samples:
        tree = self._tree
        return sample(
            lambda _: self._backend.glob(PATTERN, tree.root),
            lambda _, result: tree.are_markdown(match["path"] for match in result.matches or ()),
            self._seconds,
        )

    def upload(self) -> Samples:
        self._shell("true")
        # Two take turns, so that an upload which did nothing shows.
        blobs = [os.urandom(self._blob_mib * MIB) for _ in range(2)]
        return sample(
            lambda number: self._backend.upload_files([(f"{self._root}/up", blobs[number % 2])]),
            lambda number, _: self._has_digest("cat up", blobs[number % 2]),
            self._transfer_seconds,
        )

    def download(self) -> Samples:
        digest = self._shell(f"head -c {self._blob_mib * MIB} /dev/urandom | tee down | sha256sum")[:64]
        return sample(
            lambda _: self._backend.download_files([f"{self._root}/down"])[0],
            lambda _, result: hashlib.sha256(result.content or b"").hexdigest() == digest,
            self._transfer_seconds,
        )
