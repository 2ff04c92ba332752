"""The local ends of uploads and downloads."""

from __future__ import annotations

import os
import tarfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ._connection import Connection, Outage
from ._settings import StrPath
from ._wire import new_id
from .errors import BerthError, ConfigError, InvalidRequestError, UnavailableError

Source = bytes | bytearray | memoryview | os.PathLike[str] | IO[bytes]
Sink = StrPath | IO[bytes]

_CHUNK_BYTES = 512 << 10
# A rate limit refuses an upload before the service reads any data, when much less than this has been sent.
_KEPT_BYTES = 8 << 20


async def send(connection: Connection, name: str, first: Any, source: Source, *, commit: bool) -> Any:
    """Streams `source` after the message `first`. After a failure it starts again, if `source` allows."""
    if isinstance(source, str):
        raise TypeError("a str could be content or a file's name; pass bytes, or a pathlib.Path")
    message = type(first)
    outage = Outage(connection)

    def messages(chunks: Iterator[bytes], failures: list[Exception]) -> Iterator[Any]:
        # gRPC would log an exception and hide it. With no commit, the service changes nothing.
        try:
            yield first
            yield from (message(data=chunk) for chunk in chunks)
            if commit:
                yield message(commit={})
        except Exception as failure:  # noqa: BLE001
            failures.append(failure)

    with _opened(source) as reader:
        while True:
            failures: list[Exception] = []
            try:
                return await connection.once(name, messages(reader.from_the_start(), failures))
            except BerthError as error:
                if failures:
                    raise failures[0] from None
                if not reader.can_start_again():
                    # An earlier attempt that was cut may have had all of the data.
                    outage.note(error)
                    raise
                await outage.wait_or_raise(error)


@contextmanager
def _opened(source: Source) -> Iterator[_Bytes | _File]:
    if isinstance(source, bytes | bytearray | memoryview):
        yield _Bytes(memoryview(source).cast("B"))
    elif isinstance(source, os.PathLike):
        with open(source, "rb") as file:
            yield _File(file)
    else:
        yield _File(source)


class _Bytes:
    def __init__(self, view: memoryview) -> None:
        self._view = view

    def can_start_again(self) -> bool:
        return True

    def from_the_start(self) -> Iterator[bytes]:
        return (bytes(self._view[at : at + _CHUNK_BYTES]) for at in range(0, len(self._view), _CHUNK_BYTES))


class _File:
    """Gives each attempt the same bytes. It keeps the start of a file that cannot seek, such as a pipe."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._start = file.tell() if file.seekable() else None
        self._kept = bytearray()
        self._read_bytes = 0
        # gRPC reads in a thread of its own, which can outlive its attempt.
        self._lock = threading.Lock()

    def can_start_again(self) -> bool:
        return self._start is not None or self._read_bytes == len(self._kept)

    def from_the_start(self) -> Iterator[bytes]:
        offset = 0
        while chunk := self._read_at(offset):
            offset += len(chunk)
            yield chunk

    def _read_at(self, offset: int) -> bytes:
        with self._lock:
            if self._start is not None:
                self._file.seek(self._start + offset)
                return self._file.read(_CHUNK_BYTES)
            if offset < len(self._kept):
                return bytes(self._kept[offset : offset + _CHUNK_BYTES])
            if offset != self._read_bytes:
                raise UnavailableError("the upload was cut, and its source cannot be read again; repeat it")
            chunk = self._file.read(_CHUNK_BYTES)
            self._read_bytes += len(chunk)
            if self._read_bytes <= _KEPT_BYTES:
                self._kept += chunk
            return chunk


@contextmanager
def writer(sink: Sink) -> Iterator[Callable[[bytes], object]]:
    """Yields a function that writes to `sink`. A named file is replaced only once all has been written."""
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
    """Unpacks a tar. It comes from a sandbox, so no member may reach outside `folder`."""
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
