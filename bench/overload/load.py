"""The load, as a program of its own, so that it does not slow the process that measures.

It prints `ready` once every call has been made, and the number of finished writes when its input ends.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from berth_sandbox._proto import files_pb2, sandboxes_pb2

KEY = "noisy"
FILE = "large"
WRITE_BYTES = 16 << 20
_RETRY_HINT_SECONDS = 1


class Load:
    """Makes its calls with grpcio itself, since Berth's client would not leave a download unread."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel
        self._metadata = (("authorization", f"Bearer {os.environ['BERTH_TOKEN']}"),)
        sandbox = sandboxes_pb2.SandboxRef(key=KEY)
        write = files_pb2.WriteRequest(sandbox=sandbox, path="written", content=bytes(WRITE_BYTES))
        self._write = write.SerializeToString()
        self._download = files_pb2.DownloadRequest(sandbox=sandbox, path=FILE).SerializeToString()
        self.writes = 0

    async def write(self) -> None:
        write: Any = self._channel.unary_unary("/berth.v1.FileService/Write")
        await write(self._write, metadata=self._metadata)
        self.writes += 1

    async def stall(self) -> None:
        download: Any = self._channel.unary_stream("/berth.v1.FileService/Download")
        call = download(self._download, metadata=self._metadata)
        await call.read()
        await call.code()


async def _repeat(call: Callable[[], Awaitable[None]]) -> None:
    """A refused call is made again when the service says, as Berth's clients do."""
    while True:
        try:
            await call()
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise
            await asyncio.sleep(_RETRY_HINT_SECONDS)


async def _main(writes: int, downloads: int) -> None:
    address = os.environ["BERTH_URL"].removeprefix("http://")
    async with grpc.aio.insecure_channel(address, options=[("grpc.enable_retries", 0)]) as channel:
        load = Load(channel)
        calls = [load.write] * writes + [load.stall] * downloads
        tasks = [asyncio.create_task(_repeat(call)) for call in calls]
        await asyncio.sleep(2 * _RETRY_HINT_SECONDS)
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        for task in tasks:
            if task.done():
                task.result()
            task.cancel()
        print(load.writes, flush=True)


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1]), int(sys.argv[2])))
