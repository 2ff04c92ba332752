"""Checked commands, in a sandbox and on this machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import PIPE

from berth_sandbox import Sandbox

from .cleanup import child
from .sampling import Samples, check, sample

Command = Sequence[str | Path]
Env = Mapping[str, str]

_PATIENCE = 600


def in_sandbox(sandbox: Sandbox, command: str | Sequence[str]) -> str:
    result = sandbox.run(command, timeout=_PATIENCE)
    check(result.exit_code == 0, result)
    return result.text


def latency(sandboxes: Sequence[Sandbox], seconds: float) -> Samples:
    """Of `true` in a shell, in each sandbox in turn."""
    return sample(
        lambda number: sandboxes[number % len(sandboxes)].run("true"),
        lambda _, result: result.exit_code == 0 and not result.output,
        seconds,
        least=max(len(sandboxes), 20),
    )


def on_host(command: Command, env: Env | None = None) -> bytes:
    with child(command, env=env, stdout=PIPE, stderr=PIPE) as process:
        output, errors = process.communicate(timeout=_PATIENCE)
    check(process.returncode == 0, f"exit code {process.returncode}: {errors[-300:]!r} from {command}")
    return output


class PeakMeter:
    """The most memory that any one command has held.

    It asks GNU time, since the peak of a direct child would start from this program's own size.
    """

    def __init__(self, file: Path) -> None:
        self._file = file

    def around(self, command: Command) -> Command:
        return ["/usr/bin/time", "--format=%M", "--append", "--output", self._file, *command]

    def mib(self) -> float:
        return max(map(int, self._file.read_text().split())) / 1024
