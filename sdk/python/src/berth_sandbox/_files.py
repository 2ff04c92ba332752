"""A sandbox's file operations. A relative path starts at its working folder.

Each takes a `user` to act as, which is a name or a uid. That needs a template with `sudo` or `root`.
"""

from __future__ import annotations

import io
import tempfile
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from . import _streams
from ._connection import Connection
from ._proto import files_pb2 as pb
from ._proto.sandboxes_pb2 import GetRequest, SandboxRef
from ._settings import StrPath
from ._streams import Sink, Source
from ._watch import AsyncWatch
from ._wire import convert, new_id
from .errors import InvalidRequestError
from .types import Entry, FoundFiles, FoundLines, Listing, Page

# Larger content is streamed, which needs less of the sandbox's memory.
_ONE_CALL_BYTES = 1 << 20
_IN_MEMORY_BYTES = 1 << 30
_ALWAYS_ALLOWED_BYTES = 1 << 30


class Files:
    _connection: Connection
    _ref: SandboxRef

    async def _call(self, name: str, request: Any, /, **fields: Any) -> Any:
        return await self._connection.call(name, request(sandbox=self._ref, **fields))

    async def stat(self, path: str, *, follow_links: bool = True, user: str | None = None) -> Entry:
        """Describes a path."""
        reply = await self._call("Stat", pb.StatRequest, path=path, user=user, no_follow=not follow_links)
        return convert(Entry, reply.entry)

    async def ls(self, path: str = "", *, user: str | None = None) -> Listing:
        """Lists one directory."""
        return convert(Listing, await self._call("Ls", pb.LsRequest, path=path, user=user))

    async def read(
        self, path: str, offset: int = 0, limit: int = 2000, *, user: str | None = None
    ) -> Page | bytes:
        """Reads `limit` lines after skipping `offset`, or the whole of a small binary file."""
        reply = await self._call("Read", pb.ReadRequest, path=path, user=user, offset=offset, limit=limit)
        return convert(Page, reply.page) if reply.HasField("page") else bytes(reply.binary)

    async def write(self, path: str, content: str | bytes, *, user: str | None = None) -> None:
        """Makes or replaces a file, and its parents. A failure leaves the old file whole."""
        data = content.encode() if isinstance(content, str) else content
        if len(data) > _ONE_CALL_BYTES:
            await self.upload(path, data, user=user)
        else:
            await self._call(
                "Write", pb.WriteRequest, path=path, user=user, content=bytes(data), request_id=new_id()
            )

    async def edit(
        self, path: str, old: str, new: str, *, replace_all: bool = False, user: str | None = None
    ) -> int:
        """Replaces literal text, and returns in how many places."""
        fields = {"path": path, "user": user, "old_text": old, "new_text": new, "replace_all": replace_all}
        reply = await self._call("Edit", pb.EditRequest, **fields, request_id=new_id())
        return int(reply.occurrences)

    async def delete(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, a link or a whole tree."""
        await self._call("Delete", pb.DeleteRequest, path=path, user=user, request_id=new_id())

    async def mkdir(self, path: str, *, user: str | None = None) -> bool:
        """Makes a directory and its parents. It returns False if the directory was there already."""
        reply = await self._call(
            "MakeDirectory", pb.MakeDirectoryRequest, path=path, user=user, request_id=new_id()
        )
        return bool(reply.created)

    async def move(self, source: str, destination: str, *, user: str | None = None) -> None:
        """Moves a file, a link or a whole tree. It makes parents, and replaces a file or an empty directory."""
        await self._call(
            "Move", pb.MoveRequest, source=source, destination=destination, user=user, request_id=new_id()
        )

    async def watch(self, path: str = "", *, recursive: bool = False, user: str | None = None) -> AsyncWatch:
        """Begins to note the changes in a directory, until the watch or the sandbox is stopped."""
        id = new_id()
        await self._call(
            "StartWatch", pb.StartWatchRequest, path=path, user=user, recursive=recursive, watch_id=id
        )
        return AsyncWatch(self._connection, self._ref, id)

    async def glob(self, pattern: str, path: str = "", *, user: str | None = None) -> FoundFiles:
        """Finds files by name."""
        return convert(
            FoundFiles, await self._call("Glob", pb.GlobRequest, pattern=pattern, path=path, user=user)
        )

    async def grep(
        self, pattern: str, path: str = "", *, glob: str = "", max_count: int = 0, user: str | None = None
    ) -> FoundLines:
        """Finds the lines that hold a literal text."""
        reply = await self._call(
            "Grep", pb.GrepRequest, pattern=pattern, path=path, user=user, glob=glob, max_count=max_count
        )
        return convert(FoundLines, reply)

    async def upload(
        self, path: str, source: Source, *, mode: int | None = None, user: str | None = None
    ) -> int:
        """Streams bytes, an open binary file or a `pathlib.Path` to a file, and returns its size."""
        first = pb.UploadRequest(header=pb.UploadHeader(sandbox=self._ref, path=path, user=user, mode=mode))
        reply = await _streams.send(self._connection, "Upload", first, source, commit=True)
        return int(reply.size_bytes)

    async def chunks(self, path: str, *, user: str | None = None) -> AsyncGenerator[bytes, None]:
        """Yields a file's bytes, and resumes if its connection drops."""
        async with aclosing(self._download(path, None, user)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _download(
        self, path: str, limit: _SizeLimit | None, user: str | None
    ) -> AsyncGenerator[bytes, None]:
        request = pb.DownloadRequest(sandbox=self._ref, path=path, user=user)
        async with aclosing(self._connection.replies("Download", lambda: request)) as replies:
            async for reply in replies:
                data = reply.data
                request.offset += len(data)
                if limit:
                    # The header's size refuses a large file at once. The count stops a guest that lied.
                    await limit.check(max(reply.header.entry.size_bytes, request.offset))
                if data:
                    yield data
                else:
                    request.version = reply.header.version

    async def download(
        self, path: str, *, max_bytes: int = _IN_MEMORY_BYTES, user: str | None = None
    ) -> bytes:
        """Returns a whole file of up to `max_bytes`, in memory."""
        content = io.BytesIO()
        await self.download_to(path, content, max_bytes=max_bytes, user=user)
        return content.getvalue()

    async def download_to(
        self, path: str, sink: Sink, *, max_bytes: int | None = None, user: str | None = None
    ) -> None:
        """Streams a file to a local path or an open binary file.

        `max_bytes` defaults to twice the sandbox's limits on disk and memory, and 1 GiB more.
        """
        limit = _SizeLimit(self, path, max_bytes)
        with _streams.writer(sink) as write:
            async with aclosing(self._download(path, limit, user)) as chunks:
                async for chunk in chunks:
                    write(chunk)

    async def upload_tree(self, path: str, folder: StrPath, *, user: str | None = None) -> None:
        """Copies a local folder's contents over the directory `path`, by way of a temporary tar."""
        with tempfile.TemporaryFile() as tar:
            await self._connection.transport.offload(lambda: _streams.pack(folder, tar))
            first = pb.UploadTreeRequest(header=pb.UploadTreeHeader(sandbox=self._ref, path=path, user=user))
            await _streams.send(self._connection, "UploadTree", first, tar, commit=False)

    async def download_tree(
        self, path: str, folder: StrPath, *, max_bytes: int | None = None, user: str | None = None
    ) -> None:
        """Copies a directory's contents into a local folder, by way of a temporary tar.

        `max_bytes` bounds that tar, and has the default of `download_to`.
        """
        limit = _SizeLimit(self, path, max_bytes)
        with tempfile.TemporaryFile() as tar:

            def from_the_start() -> pb.DownloadTreeRequest:
                tar.truncate(tar.seek(0))
                return pb.DownloadTreeRequest(sandbox=self._ref, path=path, user=user)

            async with aclosing(self._connection.replies("DownloadTree", from_the_start)) as replies:
                async for reply in replies:
                    tar.write(reply.data)
                    await limit.check(tar.tell())
            await self._connection.transport.offload(lambda: _streams.unpack(tar, folder))


class _SizeLimit:
    """Bounds a download, since a sandbox can make a sparse file that would fill the caller's disk."""

    def __init__(self, files: Files, path: str, max_bytes: int | None) -> None:
        self._files = files
        self._path = path
        self._max_bytes = max_bytes

    async def check(self, size: int) -> None:
        if self._max_bytes is None:
            # Nearly every download is smaller than this, and so needs no further call.
            if size <= _ALWAYS_ALLOWED_BYTES:
                return
            limits = (await self._files._call("Get", GetRequest)).sandbox.limits
            self._max_bytes = 2 * (limits.disk_bytes + limits.memory_bytes) + _ALWAYS_ALLOWED_BYTES
        if size > self._max_bytes:
            raise InvalidRequestError(
                f"{self._path!r} is over the limit of {self._max_bytes} bytes; pass a larger `max_bytes`",
                "too_large",
            )
