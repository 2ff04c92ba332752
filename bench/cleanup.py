"""Makes sure that whatever is started is also removed, however the run ends."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_interrupted = threading.Event()


def handle_signals() -> None:
    """The first signal unwinds the program. Later ones would only cut the clean-up short."""

    def interrupt(*_: object) -> None:
        _handle_with(lambda *_: None)
        _interrupted.set()
        with suppress(OSError):  # After SIGHUP there is no terminal.
            print("bench: interrupted; cleaning up", file=sys.stderr)
        raise KeyboardInterrupt

    _handle_with(interrupt)


def raise_if_interrupted() -> None:
    """A library may have swallowed the interruption, or an error in a clean-up taken its place."""
    if _interrupted.is_set():
        raise KeyboardInterrupt


def _handle_with(handler: Any) -> Any:
    """Returns the handler that it replaces."""
    return [signal.signal(number, handler) for number in _SIGNALS].pop()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds a signal back until the block ends. For the main thread only."""
    held: list[int] = []
    handler = _handle_with(lambda number, _: held.append(number))
    try:
        yield
    finally:
        _handle_with(handler)
        if held:
            signal.raise_signal(held[0])


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    folder = tempfile.TemporaryDirectory(prefix="run-", dir=parent)
    try:
        yield Path(folder.name)
    finally:
        with uninterrupted():
            folder.cleanup()


@contextmanager
def child(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """A process in a group of its own, which is killed on leaving unless it has been waited for."""
    options.setdefault("stdin", subprocess.DEVNULL)
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
