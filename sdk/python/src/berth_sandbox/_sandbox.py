"""A handle to one sandbox."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from ._cells import CellOptions, cell_fields, shown
from ._connection import Connection
from ._network import Network
from ._process import AsyncProcess, CommandOptions, piece, request_fields
from ._proto import monitor_pb2, processes_pb2, snapshots_pb2
from ._proto import sandboxes_pb2 as pb
from ._wire import Seconds, convert, duration, new_id
from .errors import BerthError, SandboxNotFoundError
from .types import (
    Cell,
    CellError,
    CellResult,
    Context,
    End,
    ProcessInfo,
    RunResult,
    SandboxInfo,
    SandboxUsage,
    Snapshot,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

Mode = Literal["streamed", "detached", "buffered"]


class AsyncSandbox(Network):
    """One user's sandbox. Process and file calls wake it if it is paused or stopped.

    Once it is destroyed its calls fail, even if the key has been acquired again.
    """

    def __init__(self, connection: Connection, key: str, id: str) -> None:
        self._connection = connection
        self._ref = pb.SandboxRef(key=key, id=id)
        self.key = key
        self.id = id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key!r}>"

    async def run(
        self, command: str | Sequence[str], *, input: bytes | str = b"", **options: Unpack[CommandOptions]
    ) -> RunResult:
        """Runs shell text, or a program and its arguments, to its end.

        Cancelling or interrupting the call kills the command, unless it has an `id` of the caller's:
        then it runs on, and the same call again attaches to it.
        """
        stdin = input.encode() if isinstance(input, str) else input
        request = processes_pb2.RunRequest(**request_fields(self._ref, command, options), stdin=stdin)
        reply = await self._launch("Run", request, options)
        return RunResult(
            id=request.process_id, end=convert(End, reply.process.end), output=[*map(piece, reply.output)]
        )

    async def start(
        self,
        command: str | Sequence[str],
        *,
        mode: Mode = "streamed",
        stdin: bool = False,
        **options: Unpack[CommandOptions],
    ) -> AsyncProcess:
        """Starts a command and returns at once.

        With more output than room, a "streamed" command waits for its reader, a "detached" one keeps
        the newest, and a "buffered" one the head and tail.
        """
        fields = request_fields(self._ref, command, options)
        request = processes_pb2.StartRequest(
            **fields, open_stdin=stdin, output_mode=f"OUTPUT_MODE_{mode.upper()}"
        )
        await self._launch("Start", request, options)
        return self.process(request.process_id)

    async def run_code(self, code: str, **options: Unpack[CellOptions]) -> Cell:
        """Runs Python with the variables of earlier cells. An exception or a timeout is a result.

        Cancelling or interrupting the call interrupts the cell, unless it has an `id` of the caller's.
        """
        request = processes_pb2.RunRequest(**cell_fields(self._ref, code, options))
        reply = await self._launch("Run", request, options)
        outputs = [*map(shown, reply.cell_output)]
        return Cell(
            id=request.process_id,
            end=convert(End, reply.process.end),
            output=[*map(piece, reply.output)],
            results=[output for output in outputs if isinstance(output, CellResult)],
            error=next((output for output in outputs if isinstance(output, CellError)), None),
        )

    async def start_code(self, code: str, **options: Unpack[CellOptions]) -> AsyncProcess:
        """Starts a cell and returns at once. Read its `events` to get its output and results as they come."""
        fields = cell_fields(self._ref, code, options)
        request = processes_pb2.StartRequest(**fields, output_mode=processes_pb2.OUTPUT_MODE_STREAMED)
        await self._launch("Start", request, options)
        return self.process(request.process_id)

    async def create_context(self, name: str, *, cwd: str = "", user: str | None = None) -> Context:
        """Makes a context of the interpreter that starts in `cwd` and runs as `user`, unless it exists."""
        context = processes_pb2.Context(name=name, working_dir=cwd, user=user)
        reply = await self._call("CreateContext", processes_pb2.CreateContextRequest, context=context)
        return convert(Context, reply.context)

    async def contexts(self) -> list[Context]:
        """Returns the interpreter's contexts, oldest first."""
        reply = await self._call("ListContexts", processes_pb2.ListContextsRequest)
        return [convert(Context, context) for context in reply.contexts]

    async def restart_context(self, name: str = "default") -> bool:
        """Ends a context's running cell and drops its variables. It returns False if there is no such context."""
        reply = await self._call("RestartContext", processes_pb2.RestartContextRequest, name=name)
        return bool(reply.existed)

    async def delete_context(self, name: str) -> bool:
        """Works like `restart_context`, and also removes the context."""
        reply = await self._call("DeleteContext", processes_pb2.DeleteContextRequest, name=name)
        return bool(reply.existed)

    async def _launch(self, name: str, request: Any, options: Mapping[str, object]) -> Any:
        try:
            return await self._connection.call(name, request)
        except (BerthError, GeneratorExit):
            raise
        except BaseException:
            if not options.get("id"):
                await self.process(request.process_id)._abandon()
            raise

    def process(self, id: str) -> AsyncProcess:
        """Returns a handle to a command that was started under `id`."""
        return AsyncProcess(self._connection, self._ref, id)

    async def processes(self) -> list[ProcessInfo]:
        """Returns running and recently ended commands, oldest first."""
        reply = await self._call("ListProcesses", processes_pb2.ListProcessesRequest)
        return [convert(ProcessInfo, process) for process in reply.processes]

    async def info(self) -> SandboxInfo:
        """Describes it without waking it."""
        return convert(SandboxInfo, (await self._call("Get", pb.GetRequest)).sandbox)

    async def usage(self) -> SandboxUsage:
        """Returns what it uses, without waking it."""
        return convert(SandboxUsage, await self._call("GetSandboxUsage", monitor_pb2.GetSandboxUsageRequest))

    async def pause(self) -> SandboxInfo:
        """Freezes every process until the next process or file call. On Kubernetes it stops the sandbox."""
        return convert(SandboxInfo, (await self._call("Pause", pb.PauseRequest)).sandbox)

    async def stop(self) -> None:
        """Ends every process and keeps the files."""
        await self._call("Stop", pb.StopRequest)

    async def reset(self) -> bool:
        """After `StorageLostError`, gives it a fresh start with no files.

        If it has lost nothing, this returns False and leaves its files as they are.
        """
        return bool((await self._call("Reset", pb.ResetRequest)).was_lost)

    async def destroy(self) -> None:
        """Removes it and its files for good. It succeeds if that has happened already."""
        with suppress(SandboxNotFoundError):
            await self._call("Destroy", pb.DestroyRequest)

    async def renew(self, lifetime: Seconds | None = None) -> SandboxInfo:
        """Schedules its destruction for `lifetime` from now. None means the template's lifetime, if any."""
        reply = await self._call("Renew", pb.RenewRequest, lifetime=duration(lifetime))
        return convert(SandboxInfo, reply.sandbox)

    async def keep_awake(self, time: Seconds) -> None:
        """Keeps it from pausing or stopping for up to 24 hours. Zero ends an earlier request."""
        await self._call("KeepAwake", pb.KeepAwakeRequest, duration=duration(time))

    async def set_labels(self, labels: Mapping[str, str | None]) -> SandboxInfo:
        """Sets each label that has a value, and removes each that has None."""
        kept = {name: value for name, value in labels.items() if value is not None}
        reply = await self._call(
            "SetLabels", pb.SetLabelsRequest, labels=kept, remove=labels.keys() - kept.keys()
        )
        return convert(SandboxInfo, reply.sandbox)

    async def snapshot(self, name: str = "") -> Snapshot:
        """Saves its files."""
        reply = await self._call(
            "CreateSnapshot", snapshots_pb2.CreateSnapshotRequest, name=name, request_id=new_id()
        )
        return convert(Snapshot, reply.snapshot)

    async def restore(self, snapshot_id: str) -> None:
        """Ends its processes and replaces its files. After a failure the files are as they were."""
        await self._call(
            "Restore", snapshots_pb2.RestoreRequest, snapshot_id=snapshot_id, request_id=new_id()
        )

    async def fork(self, new_key: str) -> AsyncSandbox:
        """Copies it to a key that has no sandbox."""
        reply = await self._call("Fork", snapshots_pb2.ForkRequest, new_key=new_key, request_id=new_id())
        return AsyncSandbox(self._connection, new_key, reply.sandbox.id)

    async def fork_many(self, new_keys: Sequence[str]) -> list[AsyncSandbox]:
        """Copies it to each of up to 256 keys that have no sandbox. It makes all of the copies or none."""
        if isinstance(new_keys, str):
            raise TypeError("fork_many takes a list of keys; for one key, use fork")
        if not new_keys:
            return []
        first, *further = new_keys
        reply = await self._call(
            "Fork", snapshots_pb2.ForkRequest, new_key=first, further_keys=further, request_id=new_id()
        )
        copies = zip(new_keys, [reply.sandbox, *reply.further_sandboxes], strict=True)
        return [AsyncSandbox(self._connection, key, copy.id) for key, copy in copies]
