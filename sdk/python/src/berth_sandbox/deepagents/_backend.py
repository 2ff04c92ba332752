"""A Berth sandbox as a Deep Agents backend."""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from deepagents.backends.sandbox import BaseSandbox

from .._blocking import blocking
from .._sandbox import AsyncSandbox
from .._sync import Sandbox
from ._operations import Operations

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_TIMEOUT = 120


def _awaitable(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    async def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await method(self._async_inner, *args, **kwargs)

    functools.update_wrapper(call, method)
    return call


class NativeBackend(BaseSandbox):
    """Replaces every method of `BaseSandbox`, which is the base only because the offload hook requires it."""

    _inner: Operations
    _async_inner: Operations

    execute = blocking(Operations.execute)
    aexecute = _awaitable(Operations.execute)
    execute_with_offload = blocking(Operations.execute_with_offload)
    aexecute_with_offload = _awaitable(Operations.execute_with_offload)
    ls = blocking(Operations.ls)
    als = _awaitable(Operations.ls)
    read = blocking(Operations.read)
    aread = _awaitable(Operations.read)
    write = blocking(Operations.write)
    awrite = _awaitable(Operations.write)
    edit = blocking(Operations.edit)
    aedit = _awaitable(Operations.edit)
    delete = blocking(Operations.delete)
    adelete = _awaitable(Operations.delete)
    glob = blocking(Operations.glob)
    aglob = _awaitable(Operations.glob)
    grep = blocking(Operations.grep)
    agrep = _awaitable(Operations.grep)
    upload_files = blocking(Operations.upload_files)
    aupload_files = _awaitable(Operations.upload_files)
    download_files = blocking(Operations.download_files)
    adownload_files = _awaitable(Operations.download_files)


class BerthSandbox(NativeBackend):
    """One sandbox, for `create_deep_agent(backend=...)`.

    `timeout` is in seconds, for a command that the model gives none.
    """

    def __init__(self, sandbox: Sandbox | AsyncSandbox, *, timeout: float = DEFAULT_TIMEOUT) -> None:
        if not isinstance(sandbox, Sandbox | AsyncSandbox):
            raise TypeError('this needs a sandbox; pass Client().sandbox("key")')
        handle = sandbox._inner if isinstance(sandbox, Sandbox) else sandbox
        self._id = handle.id
        blocking_connection, async_connection = handle._connection.both()
        self._inner = _OneSandbox(AsyncSandbox(blocking_connection, handle.key, handle.id), timeout)
        self._async_inner = _OneSandbox(AsyncSandbox(async_connection, handle.key, handle.id), timeout)

    @property
    def id(self) -> str:
        return self._id


class _OneSandbox(Operations):
    def __init__(self, sandbox: AsyncSandbox, timeout: float) -> None:
        super().__init__(timeout)
        self._sandbox = sandbox

    async def in_sandbox(self, work: Callable[[AsyncSandbox], Awaitable[T]]) -> T:
        return await work(self._sandbox)
