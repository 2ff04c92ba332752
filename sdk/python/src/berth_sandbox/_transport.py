"""Two ways to make a gRPC call behind one asynchronous interface.

Every operation is written once, as a coroutine. On `Blocking` it never suspends, so the
synchronous client can run it with no event loop.
"""

from __future__ import annotations

import asyncio
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import grpc
import grpc.aio

from ._proto import (
    admin_pb2,
    agents_pb2,
    files_pb2,
    monitor_pb2,
    network_pb2,
    processes_pb2,
    sandboxes_pb2,
    snapshots_pb2,
)
from ._settings import Settings
from .errors import ConfigError

T = TypeVar("T")

# No two services have a method of the same name.
METHODS: dict[str, tuple[Any, Any]] = {
    method.name: (method, getattr(module, method.output_type.name))
    for module in (
        admin_pb2,
        agents_pb2,
        files_pb2,
        monitor_pb2,
        network_pb2,
        processes_pb2,
        sandboxes_pb2,
        snapshots_pb2,
    )
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

_OPTIONS = [
    # The service bounds what it stores and what a guest sends. A limit here would only make data unreadable.
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    # This package decides what is safe to repeat.
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]


class _Channel:
    def __init__(self, api: Any, settings: Settings) -> None:
        if settings.credentials:
            self.channel = api.secure_channel(settings.target, settings.credentials, _OPTIONS)
        else:
            self.channel = api.insecure_channel(settings.target, _OPTIONS)
        self._stubs: dict[str, Any] = {}

    def stub(self, name: str) -> Any:
        if name not in self._stubs:
            method, reply = METHODS[name]
            shape = "_".join(
                "stream" if streams else "unary"
                for streams in (method.client_streaming, method.server_streaming)
            )
            path = f"/{method.containing_service.full_name}/{name}"
            self._stubs[name] = getattr(self.channel, shape)(
                path, lambda request: request.SerializeToString(), reply.FromString
            )
        return self._stubs[name]


class Transport(ABC):
    """Channels are made on first use, so a client can be made before a fork or an event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._channels: dict[Any, _Channel] = {}
        self._lock = threading.Lock()
        self.closed = False

    def _stub(self, api: Any, owner: Any, name: str) -> Any:
        with self._lock:
            if self.closed:
                raise ConfigError("the client has been closed; make a new one")
            if owner not in self._channels:
                self._forget_dead()
                self._channels[owner] = _Channel(api, self._settings)
            return self._channels[owner].stub(name)

    def _forget_dead(self) -> None:
        for owner in list(self._channels):
            if isinstance(owner, asyncio.AbstractEventLoop) and owner.is_closed():
                del self._channels[owner]

    def take_channels(self) -> dict[Any, Any]:
        """Refuses further calls. A channel that is dropped closes itself."""
        with self._lock:
            self.closed = True
            channels = self._channels
            self._channels = {}
        return {owner: channel.channel for owner, channel in channels.items()}

    @abstractmethod
    async def call(self, name: str, request: Any | Iterator[Any], timeout: float | None = None) -> Any: ...

    @abstractmethod
    def replies(self, name: str, request: Any) -> AsyncGenerator[Any, None]: ...

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def offload(self, work: Callable[[], T]) -> T:
        """Does slow local work."""

    @abstractmethod
    async def protect(self, cleanup: Coroutine[Any, Any, None]) -> None:
        """Runs clean-up that a further cancellation must not stop."""

    @abstractmethod
    async def close(self) -> None: ...


class Blocking(Transport):
    async def call(self, name: str, request: Any | Iterator[Any], timeout: float | None = None) -> Any:
        return self._stub(grpc, os.getpid(), name)(request, timeout, self._settings.metadata())

    def open(self, name: str, request: Any | Iterator[Any]) -> Any:
        """Begins a call with streamed replies, which another thread can cancel."""
        return self._stub(grpc, os.getpid(), name)(request, None, self._settings.metadata())

    async def replies(self, name: str, request: Any) -> AsyncGenerator[Any, None]:
        call = self.open(name, request)
        try:
            for reply in call:
                yield reply
        finally:
            call.cancel()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def protect(self, cleanup: Coroutine[Any, Any, None]) -> None:
        await cleanup

    async def close(self) -> None:
        if channel := self.take_channels().get(os.getpid()):
            channel.close()


class Asyncio(Transport):
    """The transport for asyncio. It has a channel for each event loop that uses it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._cleanups: set[asyncio.Task[None]] = set()

    async def call(self, name: str, request: Any | Iterator[Any], timeout: float | None = None) -> Any:
        stub = self._stub(grpc.aio, asyncio.get_running_loop(), name)
        return await stub(request, timeout=timeout, metadata=self._settings.metadata())

    async def replies(self, name: str, request: Any) -> AsyncGenerator[Any, None]:
        call = self._stub(grpc.aio, asyncio.get_running_loop(), name)(
            request, metadata=self._settings.metadata()
        )
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:  # type: ignore[attr-defined, unused-ignore]
                yield reply
        finally:
            call.cancel()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def protect(self, cleanup: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(cleanup)
        # The loop holds a task only weakly.
        self._cleanups.add(task)
        task.add_done_callback(self._cleanups.discard)
        await asyncio.shield(task)

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        for task in [task for task in list(self._cleanups) if task.get_loop() is loop]:
            with suppress(Exception):
                await task
        if channel := self.take_channels().get(loop):
            await channel.close()
