"""One backend for many users, each in a sandbox of their own."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config

from .._client import AsyncClient, SandboxOptions, acquire_request
from .._connection import Connection
from .._proto import sandboxes_pb2 as pb
from .._sandbox import AsyncSandbox
from .._sync import Client
from .._transport import Blocking
from ..errors import SandboxNotFoundError
from ._backend import DEFAULT_TIMEOUT, NativeBackend
from ._conversation import Conversation, Record
from ._operations import Operations

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
KeySource = str | Callable[[RunnableConfig], str | None]

_log = logging.getLogger("berth_sandbox")
_DELETED = (
    "sandbox_deleted: the sandbox that this conversation worked in was deleted, so its files are gone and "
    "this call did nothing. Tell the user. Your next call works in a new sandbox"
)


class MissingUserError(Exception):
    """The run's config names no user. It is raised, and not returned to the model, so that it ends the run."""


class PerUserSandbox(NativeBackend):
    """Gives each run the sandbox of its user, which is made with `options` on first use.

    `key` names the entry of the config's "configurable" that holds the user, or is a function from
    the config to the sandbox's key.

    If the sandbox that a conversation worked in is deleted, the conversation's next tool calls fail with
    "sandbox_deleted", and those after them work in a new sandbox. Give the agent a `store` if a
    conversation may go on in another process.
    """

    def __init__(
        self,
        client: Client | AsyncClient,
        key: KeySource = "user_id",
        *,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Unpack[SandboxOptions],
    ) -> None:
        # The request is built once here, so that a wrong option fails now and not in some user's run.
        acquire_request("", options)
        async_client = client._inner if isinstance(client, Client) else client
        blocking_connection, async_connection = async_client._connection.both()
        self._inner = _UsersSandbox(blocking_connection, key, options, timeout)
        self._async_inner = _UsersSandbox(async_connection, key, options, timeout)

    @property
    def id(self) -> str:
        return "berth-per-user"


class _UsersSandbox(Operations):
    def __init__(
        self, connection: Connection, key: KeySource, options: SandboxOptions, timeout: float
    ) -> None:
        super().__init__(timeout)
        self._connection = connection
        self._key = key
        self._options = options

    async def in_sandbox(self, work: Callable[[AsyncSandbox], Awaitable[T]]) -> T:
        config = _run_config()
        user = self._user(config)
        is_blocking = isinstance(self._connection.transport, Blocking)
        conversation = Conversation.of_tool_call(config, user, is_blocking=is_blocking)
        if conversation is None:
            return await self._in_any_sandbox(user, work)
        sandbox_id = await self._sandbox_id_for(conversation, user)
        return await work(AsyncSandbox(self._connection, user, sandbox_id))

    async def _sandbox_id_for(self, conversation: Conversation, user: str) -> str:
        """Finds or makes the user's sandbox. Raises if the conversation last worked in another one."""
        record = await conversation.load()
        if record.lost_at_step == conversation.step:
            # The model chose every call of this step before it could know of the loss.
            raise SandboxNotFoundError(_DELETED)

        sandbox_id = await self._current_sandbox_id(user)
        if record.sandbox_id and record.sandbox_id != sandbox_id:
            _log.warning("the sandbox %s was deleted during a conversation that used it", record.sandbox_id)
            await conversation.save(Record(lost_at_step=conversation.step))
            raise SandboxNotFoundError(_DELETED)

        if sandbox_id is None:
            reply = await self._connection.call("Acquire", acquire_request(user, self._options))
            sandbox_id = str(reply.sandbox.id)
        if not record.sandbox_id:
            await conversation.save(Record(sandbox_id=sandbox_id))
        return sandbox_id

    async def _current_sandbox_id(self, user: str) -> str | None:
        try:
            reply = await self._connection.call("Get", pb.GetRequest(sandbox=pb.SandboxRef(key=user)))
        except SandboxNotFoundError:
            return None
        if reply.sandbox.state in (pb.SANDBOX_STATE_CREATING, pb.SANDBOX_STATE_DESTROYING):
            # Neither holds files that a conversation can go on with, and Acquire waits for both.
            return None
        return str(reply.sandbox.id)

    async def _in_any_sandbox(self, user: str, work: Callable[[AsyncSandbox], Awaitable[T]]) -> T:
        """Works in whichever sandbox the user has now, and makes one if there is none."""
        sandbox = AsyncSandbox(self._connection, user, "")
        try:
            return await work(sandbox)
        except SandboxNotFoundError as missing:
            if missing.may_have_run:
                # A sandbox that is now gone may have begun the work, which must not be done twice.
                raise
            await self._connection.call("Acquire", acquire_request(sandbox.key, self._options))
        return await work(sandbox)

    def _user(self, config: RunnableConfig) -> str:
        user = self._key(config) if callable(self._key) else config.get("configurable", {}).get(self._key)
        if isinstance(user, str | int | UUID) and not isinstance(user, bool) and str(user).strip():
            return str(user)
        remedy = (
            "have `key` return one"
            if callable(self._key)
            else f'pass config={{"configurable": {{"{self._key}": USER}}}}'
        )
        raise MissingUserError(f"the run has no user, so it gets no sandbox; {remedy}")


def _run_config() -> RunnableConfig:
    try:
        return get_config()
    except RuntimeError:
        raise MissingUserError(
            "this backend works only inside an agent's run; elsewhere use BerthSandbox"
        ) from None
