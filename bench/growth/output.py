"""A command with more output, streamed to a reader or cut to its head and tail."""

from __future__ import annotations

from subprocess import PIPE

from berth_sandbox.types import RunResult

from ..cleanup import child
from ..options import Options
from ..report import Report
from ..sampling import MIB, Samples, sample
from .bed import Bed, compare

# With its line break it divides a MiB, so every MiB of the output is the same.
_LINE = "0123456789abcde"
_BLOCK = f"{_LINE}\n".encode() * (MIB // 16)


def output(options: Options, report: Report) -> None:
    for work in (_streamed, _buffered):
        compare(options, report, work, options.size(32, 2), "MiB")


def _script(mib: int) -> str:
    return f"yes {_LINE} | head -c {mib * MIB}"


def _streamed(bed: Bed, mib: int) -> dict[str, Samples]:
    def read(_: int) -> tuple[list[bool], int]:
        """Whether each MiB was right, and the exit code."""
        command = bed.berth("exec", bed.sandbox.key, "-c", _script(mib))
        with child(command, env=bed.service.env, stdout=PIPE) as process:
            pipe = process.stdout
            assert pipe
            return [block == _BLOCK for block in iter(lambda: pipe.read(MIB), b"")], process.wait()

    return {"Streamed output": sample(read, lambda _, got: got == ([True] * mib, 0), 0, warm_up=0)}


def _buffered(bed: Bed, mib: int) -> dict[str, Samples]:
    def is_head_and_tail(_: int, result: RunResult) -> bool:
        is_whole = result.exit_code == 0 and sum(piece.size for piece in result.output) == mib * MIB
        return is_whole and result.stdout.startswith(_BLOCK[:1024]) and result.stdout.endswith(_BLOCK[-1024:])

    # As many at each size, since the guest keeps each one's output for a minute.
    return {"Buffered output": sample(lambda _: bed.sandbox.run(_script(mib)), is_head_and_tail, 0, least=7)}
