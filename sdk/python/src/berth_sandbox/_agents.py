"""The clients of an agent service."""

from __future__ import annotations

import json
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ._application import ApplicationCalls
from ._blocking import blocking, iterating
from ._client import ClientOptions, connect
from ._proto import agents_pb2 as pb
from ._wire import convert, new_id
from .errors import InvalidRequestError
from .types import AgentRun, Thread, ThreadEvent

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_DEFAULT_URL = "http://127.0.0.1:7422"
_ATTACHMENT_BYTES = 32 << 20

Decision = (
    Literal["approve", "reject"]
    | tuple[Literal["edit"], Mapping[str, Any]]
    | tuple[Literal["reject", "respond"], str]
)
JsonObject = Mapping[str, Any]
Attachments = Sequence[str | os.PathLike[str]] | Mapping[str, bytes]


def _json(fields: JsonObject | None) -> str:
    return "" if fields is None else json.dumps(dict(fields), ensure_ascii=False, separators=(",", ":"))


def _attachments(given: Attachments) -> list[pb.Attachment]:
    if isinstance(given, (str, os.PathLike)):
        raise TypeError(f"give a list of files, such as [{given!r}]")
    sizes = map(len, given.values()) if isinstance(given, Mapping) else map(os.path.getsize, given)
    if sum(sizes) > _ATTACHMENT_BYTES:
        message = "a prompt's attachments have at most 32 MiB; upload larger files to the sandbox"
        raise InvalidRequestError(message, "too_large")
    if isinstance(given, Mapping):
        return [pb.Attachment(name=name, content=content) for name, content in given.items()]
    return [pb.Attachment(name=Path(path).name, content=Path(path).read_bytes()) for path in given]


def _decision(approval_id: str, decision: Decision) -> pb.Decision:
    match decision:
        case "approve":
            return pb.Decision(approval_id=approval_id, approve=True)
        case "reject":
            return pb.Decision(approval_id=approval_id, reject="")
        case ("edit", arguments):
            return pb.Decision(approval_id=approval_id, edit=json.dumps(arguments))
        case ("reject", str(reason)):
            return pb.Decision(approval_id=approval_id, reject=reason)
        case ("respond", str(result)):
            return pb.Decision(approval_id=approval_id, respond=result)
    raise TypeError(
        'a decision is "approve", "reject", ("reject", why), ("edit", arguments) or ("respond", text)'
    )


class AsyncAgentClient(ApplicationCalls):
    """A connection to `berth agent serve`. `url` defaults to BERTH_AGENT_URL, and the rest as for `Client`."""

    def __init__(
        self, url: str | None = None, token: str | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._connection = connect(url or os.environ.get("BERTH_AGENT_URL"), token, options, _DEFAULT_URL)

    async def _thread(self, name: str, request: Any) -> Thread:
        return convert(Thread, (await self._connection.call(name, request)).thread)

    async def create_thread(
        self,
        user: str = "",
        *,
        agent: str = "",
        history: Sequence[JsonObject] = (),
        external_id: str = "",
        metadata: JsonObject | None = None,
        context: JsonObject | None = None,
    ) -> Thread:
        """Makes a thread. `user` is required unless the token is narrowed to one key.

        `metadata` is for finding the thread again, and `context` is what its tools get from the application.
        """
        request = pb.CreateThreadRequest(
            user=user,
            agent=agent,
            history=map(json.dumps, history),
            external_id=external_id,
            metadata=_json(metadata),
            context=_json(context),
            request_id=new_id(),
        )
        return await self._thread("CreateThread", request)

    async def update_thread(
        self, id: str, *, metadata: JsonObject | None = None, context: JsonObject | None = None
    ) -> Thread:
        """Adds fields to a thread's metadata, where None removes one, or replaces the application's context."""
        request = pb.UpdateThreadRequest(thread_id=id, metadata=_json(metadata), context=_json(context))
        return await self._thread("UpdateThread", request)

    async def agents(self) -> list[str]:
        """Returns the names of the agents that the token may choose."""
        return list((await self._connection.call("ListAgents", pb.ListAgentsRequest())).agents)

    async def run(self, id: str, run_id: str) -> AgentRun:
        """Describes one of a thread's runs."""
        reply = await self._connection.call("GetRun", pb.GetRunRequest(thread_id=id, run_id=run_id))
        return convert(AgentRun, reply.run)

    async def runs(self, id: str) -> list[AgentRun]:
        """Returns a thread's runs, newest first."""
        pages = self._connection.pages("ListRuns", pb.ListRunsRequest(thread_id=id), "runs")
        return [convert(AgentRun, run) async for run in pages]

    async def thread(self, id: str) -> Thread:
        """Describes a thread."""
        return await self._thread("GetThread", pb.GetThreadRequest(thread_id=id))

    async def messages(self, id: str) -> list[dict[str, Any]]:
        """Returns the thread's conversation. Each message has a "role" and "blocks"."""
        found: list[dict[str, Any]] = []
        while True:
            page = await self._connection.call(
                "GetThread", pb.GetThreadRequest(thread_id=id, first_message=len(found))
            )
            found.extend(map(json.loads, page.messages))
            if len(found) >= page.thread.messages:
                return found

    async def threads(
        self, user: str = "", *, status: str = "", metadata: JsonObject | None = None
    ) -> list[Thread]:
        """Returns the threads that the token may see, newest first, without their answers and points."""
        request = pb.ListThreadsRequest(
            user=user, status=f"THREAD_STATUS_{status.upper() or 'UNSPECIFIED'}", metadata=_json(metadata)
        )
        pages = self._connection.pages("ListThreads", request, "threads")
        return [convert(Thread, thread) async for thread in pages]

    async def delete_thread(self, id: str) -> None:
        """Removes a thread that is not running, with its snapshots."""
        await self._connection.call("DeleteThread", pb.DeleteThreadRequest(thread_id=id))

    async def start(
        self,
        id: str,
        prompt: str,
        *,
        attachments: Attachments = (),
        context: JsonObject | None = None,
        when_busy: Literal["interrupt", "enqueue"] | None = None,
    ) -> Thread:
        """Begins a run, and returns at once. A running thread refuses it unless `when_busy` is given.

        `attachments` are local paths, or contents by name. `context` goes to the tools, and not to the model.
        """
        busy = f"WHEN_BUSY_{(when_busy or 'unspecified').upper()}"
        request = pb.StartRunRequest(
            thread_id=id,
            prompt=prompt,
            attachments=_attachments(attachments),
            context=_json(context),
            when_busy=busy,
            request_id=new_id(),
        )
        return await self._thread("StartRun", request)

    async def resume(
        self, id: str, decisions: Mapping[str, Decision] | None = None, *, reviewer: str = ""
    ) -> Thread:
        """Answers the tool calls that wait, by their approvals' ids.

        With no decisions, it continues a run that failed or was cancelled. `reviewer` names the person for
        whom the application decides, for the audit record.
        """
        decided = [_decision(*pair) for pair in (decisions or {}).items()]
        return await self._thread(
            "ResumeRun",
            pb.ResumeRunRequest(thread_id=id, decisions=decided, reviewer=reviewer, request_id=new_id()),
        )

    async def cancel(self, id: str) -> Thread:
        """Ends the run and its commands."""
        return await self._thread("CancelRun", pb.CancelRunRequest(thread_id=id))

    async def events(
        self, id: str, offset: int = 0, *, follow: bool = False
    ) -> AsyncGenerator[ThreadEvent, None]:
        """Yields events until the thread is not running or, with `follow`, for ever.

        It resumes if its connection drops.
        """
        request = pb.WatchThreadRequest(thread_id=id, offset=offset, until_idle=not follow)
        async with aclosing(self._connection.replies("WatchThread", lambda: request)) as replies:
            async for reply in replies:
                request.offset = reply.offset + 1
                yield ThreadEvent(offset=reply.offset, type=reply.type, data=json.loads(reply.data))

    async def wait(self, id: str) -> Thread:
        """Waits until the thread is not running."""
        while (thread := await self.thread(id)).status == "running":
            async for _ in self.events(id, thread.run_offset):
                pass
        return thread

    async def file(self, id: str, path: str) -> bytes:
        """Returns a file of up to 16 MiB, from where the thread's agent works."""
        reply = await self._connection.call("GetThreadFile", pb.GetThreadFileRequest(thread_id=id, path=path))
        return bytes(reply.content)

    async def rewind(self, id: str, point: int, *, keep_files: bool = False) -> Thread:
        """Takes a thread and its files back to a point. The state that this replaces becomes its last point."""
        request = pb.RewindThreadRequest(
            thread_id=id, point=point, keep_files=keep_files, request_id=new_id()
        )
        return await self._thread("RewindThread", request)

    async def branch(self, id: str, point: int | None = None, *, keep_files: bool = False) -> Thread:
        """Copies a thread and its sandbox, as they are now or were at a point."""
        request = pb.BranchThreadRequest(
            thread_id=id, point=point, keep_files=keep_files, request_id=new_id()
        )
        return await self._thread("BranchThread", request)

    async def close(self) -> None:
        """Closes the connection. Runs go on."""
        await self._connection.transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AgentClient:
    """The synchronous form of `AsyncAgentClient`. It is safe across threads."""

    def __init__(
        self, url: str | None = None, token: str | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._inner = AsyncAgentClient(url, token, **options)
        self._inner._connection = self._inner._connection.sibling

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    create_thread = blocking(AsyncAgentClient.create_thread)
    thread = blocking(AsyncAgentClient.thread)
    messages = blocking(AsyncAgentClient.messages)
    threads = blocking(AsyncAgentClient.threads)
    delete_thread = blocking(AsyncAgentClient.delete_thread)
    start = blocking(AsyncAgentClient.start)
    resume = blocking(AsyncAgentClient.resume)
    cancel = blocking(AsyncAgentClient.cancel)
    wait = blocking(AsyncAgentClient.wait)
    file = blocking(AsyncAgentClient.file)
    rewind = blocking(AsyncAgentClient.rewind)
    branch = blocking(AsyncAgentClient.branch)
    update_thread = blocking(AsyncAgentClient.update_thread)
    agents = blocking(AsyncAgentClient.agents)
    run = blocking(AsyncAgentClient.run)
    runs = blocking(AsyncAgentClient.runs)
    list_memory = blocking(AsyncAgentClient.list_memory)
    read_memory = blocking(AsyncAgentClient.read_memory)
    write_memory = blocking(AsyncAgentClient.write_memory)
    delete_memory = blocking(AsyncAgentClient.delete_memory)
    search_memory = blocking(AsyncAgentClient.search_memory)
    audit = blocking(AsyncAgentClient.audit)
    spending = blocking(AsyncAgentClient.spending)
    budget = blocking(AsyncAgentClient.budget)
    set_budget = blocking(AsyncAgentClient.set_budget)
    close = blocking(AsyncAgentClient.close)
    events = iterating(AsyncAgentClient.events)
