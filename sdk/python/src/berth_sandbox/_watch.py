"""A watched directory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ._connection import Connection
from ._proto import files_pb2 as pb
from ._proto.sandboxes_pb2 import SandboxRef
from ._wire import Seconds, convert, duration
from .types import Changes

if TYPE_CHECKING:
    from typing_extensions import Self


class AsyncWatch:
    """A directory whose changes the sandbox is noting. As a context manager, it is stopped on leaving."""

    def __init__(self, connection: Connection, sandbox: SandboxRef, id: str) -> None:
        self._connection = connection
        self._names: dict[str, Any] = {"sandbox": sandbox, "watch_id": id}
        self._position = 0

    async def read(self, wait: Seconds = 0) -> Changes:
        """Returns the changes since the last read. If there are none, it waits for up to `wait`, or 50 seconds."""
        request = pb.ReadWatchRequest(**self._names, after=self._position, wait=duration(wait))
        reply = await self._connection.call("ReadWatch", request)
        self._position = reply.position
        return convert(Changes, reply)

    async def stop(self) -> None:
        """Ends the watch."""
        await self._connection.call("StopWatch", pb.StopWatchRequest(**self._names))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()
