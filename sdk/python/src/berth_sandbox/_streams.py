"""The local ends of uploads and downloads."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ._connection import Connection, Outage
from ._settings import StrPath
from ._wire import new_id
from .errors import BerthError, ConfigError, InvalidRequestError

Source = bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes]
Sink = StrPath | IO[bytes]

_CHUNK_BYTES = 512 << 10


async def send(connection: Connection, name: str, first: Any, source: Source, *, commit: bool) -> Any:
    """Streams `source` after the message `first`. After a cut it starts again, if `source` can be read again."""
    if isinstance(source, str):
        raise TypeError("a str could be content or a file's name; pass bytes, or a pathlib.Path")
    message, outage = type(first), Outage(connection)
    start = (
        source.tell()
        if not isinstance(source, bytes | bytearray | memoryview | os.PathLike) and source.seekable()
        else None
    )
    may_repeat = start is not None or isinstance(source, bytes | bytearray | memoryview | os.PathLike)

    def messages(failures: list[Exception]) -> Iterator[Any]:
        # gRPC would log an exception and hide it. With no commit, the service changes nothing.
        try:
            yield first
            yield from (message(data=chunk) for chunk in _chunks(source, start))
            if commit:
                yield message(commit={})
        except Exception as failure:  # noqa: BLE001
            failures.append(failure)

    while True:
        failures: list[Exception] = []
        try:
            return await connection.once(name, messages(failures))
        except BerthError as error:
            if failures:
                raise failures[0] from None
            if not may_repeat:
                raise
            await outage.wait_or_raise(error)


def _chunks(source: Source, start: int | None) -> Iterator[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        view = memoryview(source).cast("B")
        yield from (bytes(view[at : at + _CHUNK_BYTES]) for at in range(0, len(view), _CHUNK_BYTES))
    elif isinstance(source, os.PathLike):
        with open(source, "rb") as file:
            yield from _chunks(file, None)
    else:
        if start is not None:
            source.seek(start)
        while chunk := source.read(_CHUNK_BYTES):
            yield chunk


@contextmanager
def writer(sink: Sink) -> Iterator[Callable[[bytes], object]]:
    """A file that is given by name is replaced only once all has been written."""
    if not isinstance(sink, str | os.PathLike):
        yield sink.write
        return
    path = Path(sink).resolve()
    draft = path if path.exists() and not path.is_file() else path.with_name(f".berth-{new_id()}")
    try:
        with draft.open("wb") as file:
            yield file.write
        if draft != path:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            draft.replace(path)
    finally:
        if draft != path:
            draft.unlink(missing_ok=True)


def pack(folder: StrPath, file: IO[bytes]) -> None:
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name in sorted(os.listdir(folder)):
            tar.add(Path(folder, name), name)
    file.seek(0)


def unpack(file: IO[bytes], folder: StrPath) -> None:
    """The tar is a sandbox's, so no member may reach outside `folder`."""
    if not hasattr(tarfile, "data_filter"):
        raise ConfigError("this Python cannot unpack a tar safely; upgrade to 3.10.12, 3.11.4 or later")
    Path(folder).mkdir(parents=True, exist_ok=True)
    root = Path(folder).resolve()
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            # Links may point anywhere, as those of a virtual environment do, so they are made last.
            tar.extractall(root, [member for member in tar if not member.issym()], filter="data")
            for link in filter(tarfile.TarInfo.issym, tar):
                path = root / link.name
                if (
                    path.name == ".."
                    or root not in path.parents
                    or path.parent.resolve(strict=True) != path.parent
                ):
                    raise tarfile.OutsideDestinationError(link, str(path))
                path.unlink(missing_ok=True)
                path.symlink_to(link.linkname)
    except tarfile.TarError as cause:
        raise InvalidRequestError(
            f"the sandbox's tar is not safe to unpack: {cause}", "invalid_archive"
        ) from None
