"""The asyncio client, on which the synchronous one is built."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any, TypedDict

from . import _settings, _streams
from ._admin import Admin
from ._connection import Connection
from ._network import Secrets
from ._proto import sandboxes_pb2 as pb
from ._proto import snapshots_pb2
from ._sandbox import AsyncSandbox
from ._settings import StrPath
from ._streams import Sink, Source
from ._wire import Seconds, allow_list, check_options, convert, duration, new_id
from .types import Limits, SandboxInfo, Snapshot, Template

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_THROWAWAY_ABANDON_SECONDS = 3600


class SandboxOptions(TypedDict, total=False):
    """How to make a sandbox. Only `template` and `image` are checked against one that exists."""

    template: str
    image: str
    """An image that matches the template's `images`, in place of its own. It is pulled if need be."""
    env: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    limits: Limits | None
    """Limits that are lower than the template's."""
    lifetime: Seconds | None
    """Destroys it after this long, unless it is renewed."""
    abandon_after: Seconds | None
    """Destroys it once no call to it has been open for this long."""
    snapshot_id: str
    """A snapshot whose files it starts with."""
    allow: Iterable[str] | None
    """Fewer hosts than the template allows."""


class ClientOptions(TypedDict, total=False):
    """The settings of a client. Each defaults to the variable that the `berth` command reads."""

    tenant: str | None
    """The tenant in which an admin acts."""
    ca_file: StrPath | None
    cert_file: StrPath | None
    key_file: StrPath | None
    traceparent: Callable[[], str | None] | None
    """A function that is asked at each call for a W3C trace context."""
    retry_for: float
    """Seconds for which an outage or a rate limit is waited out: 30 by default."""


def connect(
    url: str | None, token: str | None, options: ClientOptions, local_url: str | None = None
) -> Connection:
    check_options(options, ClientOptions)
    tls_files = (options.get("ca_file"), options.get("cert_file"), options.get("key_file"))
    settings = _settings.resolve(
        url,
        token,
        tenant=options.get("tenant"),
        tls_files=tls_files,
        traceparent=options.get("traceparent"),
        retry_for=options.get("retry_for", 30),
        local_url=local_url,
    )
    return Connection(settings)


def acquire_request(key: str, options: SandboxOptions) -> pb.AcquireRequest:
    fields: dict[str, Any] = {**options}
    check_options(fields, SandboxOptions)
    for name in ("lifetime", "abandon_after"):
        fields[name] = duration(fields.get(name))
    fields["allow"] = allow_list(options.get("allow"))
    fields["limits"] = vars(options.get("limits") or Limits())
    return pb.AcquireRequest(key=key, **fields)


class AsyncClient(Admin, Secrets):
    """A connection to a Berth service. It connects on its first call.

    `url` and `token` default to BERTH_URL and BERTH_TOKEN, and then to the service on this machine.
    If this package came from the platform wheel, making a client with no URL starts that service and builds
    the default image, where either is missing. That blocks, so in a running event loop prefer
    `await asyncio.to_thread(AsyncClient)`.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._connection = connect(url, token, options)

    async def sandbox(self, key: str, **options: Unpack[SandboxOptions]) -> AsyncSandbox:
        """Returns the key's sandbox, running. It is made if there is none.

        One that has lost its storage is returned stopped, and its calls raise `StorageLostError`.
        """
        reply = await self._connection.call("Acquire", acquire_request(key, options))
        return AsyncSandbox(self._connection, key, reply.sandbox.id)

    async def get(self, key: str) -> AsyncSandbox:
        """Returns the key's sandbox, neither made nor woken."""
        reply = await self._connection.call("Get", pb.GetRequest(sandbox=pb.SandboxRef(key=key)))
        return AsyncSandbox(self._connection, key, reply.sandbox.id)

    @asynccontextmanager
    async def throwaway(self, **options: Unpack[SandboxOptions]) -> AsyncIterator[AsyncSandbox]:
        """Makes a sandbox that is destroyed on leaving the block.

        If this program dies first, the service destroys it after an hour with no call.
        """
        key = f"throwaway-{new_id()}"
        options.setdefault("abandon_after", _THROWAWAY_ABANDON_SECONDS)
        try:
            yield await self.sandbox(key, **options)
        finally:
            # The sandbox is destroyed by its key, since an interrupted Acquire may have made it all the same.
            if self._connection.answered:
                await self._connection.transport.protect(AsyncSandbox(self._connection, key, "").destroy())

    async def sandboxes(self, labels: Mapping[str, str] | None = None) -> list[SandboxInfo]:
        """Returns every sandbox that has all of `labels`, in the order of their keys."""
        pages = self._connection.pages("List", pb.ListRequest(labels=labels), "sandboxes")
        return [convert(SandboxInfo, sandbox) async for sandbox in pages]

    async def templates(self) -> list[Template]:
        """Returns the templates that the operator offers."""
        reply = await self._connection.call("ListTemplates", pb.ListTemplatesRequest())
        return [convert(Template, template) for template in reply.templates]

    async def pull_image(
        self, image: str, *, template: str = "", progress: Callable[[int, int], None] | None = None
    ) -> None:
        """Pulls an image ahead of its first sandbox. `progress` gets the bytes done and the total so far."""
        request = pb.PullImageRequest(template=template, image=image)
        async with aclosing(self._connection.replies("PullImage", lambda: request)) as replies:
            async for reply in replies:
                if progress:
                    progress(reply.done_bytes, reply.total_bytes)

    async def snapshot(self, id: str) -> Snapshot:
        """Describes one snapshot."""
        reply = await self._connection.call("GetSnapshot", snapshots_pb2.GetSnapshotRequest(snapshot_id=id))
        return convert(Snapshot, reply.snapshot)

    async def snapshots(self, key: str = "") -> list[Snapshot]:
        """Returns one key's snapshots, or all, oldest first."""
        pages = self._connection.pages(
            "ListSnapshots", snapshots_pb2.ListSnapshotsRequest(key=key), "snapshots"
        )
        return [convert(Snapshot, snapshot) async for snapshot in pages]

    async def delete_snapshot(self, id: str) -> None:
        """Removes a snapshot for good."""
        await self._connection.call("DeleteSnapshot", snapshots_pb2.DeleteSnapshotRequest(snapshot_id=id))

    async def export_snapshot(self, id: str, sink: Sink) -> None:
        """Streams a snapshot's tar to a local path or an open binary file. Treat that tar as untrusted."""
        request = snapshots_pb2.ExportSnapshotRequest(snapshot_id=id)
        with _streams.writer(sink) as write:
            async with aclosing(self._connection.replies("ExportSnapshot", lambda: request)) as replies:
                async for reply in replies:
                    data = reply.data
                    request.offset += len(data)
                    write(data)

    async def import_snapshot(self, source: Source, *, key: str = "", name: str = "") -> Snapshot:
        """Stores an export, or any other uncompressed tar, which then stands for /workspace."""
        first = snapshots_pb2.ImportSnapshotRequest(header={"key": key, "name": name})
        reply = await _streams.send(self._connection, "ImportSnapshot", first, source, commit=True)
        return convert(Snapshot, reply.snapshot)

    async def close(self) -> None:
        """Closes the connection. Sandboxes stay as they are."""
        await self._connection.transport.close()
        self._connection.sibling.transport.take_channels()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
