"""One backend for many users, each in a sandbox of their own."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from .._client import AsyncClient, SandboxOptions, acquire_request
from .._connection import Connection
from .._sandbox import AsyncSandbox
from .._sync import Client
from ..errors import SandboxNotFoundError
from ._backend import DEFAULT_TIMEOUT, NativeBackend
from ._operations import Operations

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
KeySource = str | Callable[[RunnableConfig], str | None]


class MissingUserError(Exception):
    """The run's config names no user. It is raised, and not returned to the model, so that it ends the run."""


class PerUserSandbox(NativeBackend):
    """Gives each run the sandbox of its user, which is made with `options` on first use.

    `key` names the entry of the config's "configurable" that holds the user, or is a function from
    the config to the sandbox's key.
    """

    def __init__(
        self,
        client: Client | AsyncClient,
        key: KeySource = "user_id",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[SandboxOptions],
    ) -> None:
        # So that a wrong option fails here, and not in some user's run.
        acquire_request("", options)
        connections = (client._inner if isinstance(client, Client) else client)._connection.both()
        self._inner, self._async_inner = (
            _UsersSandbox(connection, key, options, timeout) for connection in connections
        )

    @property
    def id(self) -> str:
        return "berth-per-user"


class _UsersSandbox(Operations):
    def __init__(
        self, connection: Connection, key: KeySource, options: SandboxOptions, timeout: float
    ) -> None:
        super().__init__(timeout)
        self._connection, self._key, self._options = connection, key, options

    async def in_sandbox(self, work: Callable[[AsyncSandbox], Awaitable[T]]) -> T:
        # By key alone, so nothing is kept for any user.
        sandbox = AsyncSandbox(self._connection, self._user(), "")
        try:
            return await work(sandbox)
        except SandboxNotFoundError as missing:
            if missing.may_have_run:
                # A sandbox that is now gone may have begun the work, which must not be done twice.
                raise
            await self._connection.call("Acquire", acquire_request(sandbox.key, self._options))
        return await work(sandbox)

    def _user(self) -> str:
        try:
            config = get_config()
        except RuntimeError:
            raise MissingUserError(
                "this backend works only inside an agent's run; elsewhere use BerthSandbox"
            ) from None
        user = self._key(config) if callable(self._key) else config.get("configurable", {}).get(self._key)
        if isinstance(user, str | int | UUID) and not isinstance(user, bool) and str(user).strip():
            return str(user)
        remedy = (
            "have `key` return one"
            if callable(self._key)
            else f'pass config={{"configurable": {{"{self._key}": USER}}}}'
        )
        raise MissingUserError(f"the run has no user, so it gets no sandbox; {remedy}")
