"""A started command."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, Any, TypedDict

from ._cells import shown
from ._connection import Connection
from ._proto import processes_pb2 as pb
from ._proto.sandboxes_pb2 import SandboxRef
from ._wire import Seconds, check_options, convert, duration, new_id
from .errors import BerthError, UnavailableError
from .types import Capture, CellError, CellResult, End, Output

if TYPE_CHECKING:
    from typing_extensions import Self

_INPUT_BYTES = 1 << 20
# How long a cancelled call waits for its command to be killed.
_CANCEL_SECONDS = 5


class CommandOptions(TypedDict, total=False):
    """The keyword arguments of `run` and `start`."""

    id: str | None
    """Runs at most once under this id; a second use attaches to the first run."""
    cwd: str
    user: str | None
    """A name or a uid. Any but the sandbox's own user needs a template with `sudo` or `root`."""
    env: Mapping[str, str] | None
    timeout: Seconds | None
    """Kills it and its descendants after this long."""
    merge_stderr: bool
    """Gives both streams one pipe, which keeps their exact order."""
    max_output_bytes: int
    """The room for output: 1 MiB by default, and at most 8 MiB."""
    capture: Capture | None
    terminal: tuple[int, int] | None
    """Gives it a terminal of this many rows and columns. All its output then counts as stdout."""


def request_fields(
    sandbox: SandboxRef, command: str | Sequence[str], options: CommandOptions
) -> dict[str, Any]:
    check_options(options, CommandOptions)
    program: dict[str, Any] = (
        {"script": command} if isinstance(command, str) else {"argv": pb.Argv(args=command)}
    )
    capture = options.get("capture")
    terminal = options.get("terminal")
    return {
        "sandbox": sandbox,
        "process_id": options.get("id") or new_id(),
        "command": pb.Command(
            **program,
            working_dir=options.get("cwd"),
            user=options.get("user"),
            env=options.get("env"),
            timeout=duration(options.get("timeout")),
            merge_stderr=options.get("merge_stderr", False),
            terminal=pb.TerminalSize(rows=terminal[0], columns=terminal[1]) if terminal else None,
        ),
        "max_output_bytes": options.get("max_output_bytes"),
        "capture": capture and vars(capture),
    }


def piece(output: pb.Output) -> Output:
    match output.WhichOneof("piece"):
        case "stdout" | "stderr" as stream:
            data = getattr(output, stream)
            return Output(stream=stream, data=data, offset=output.offset, size=len(data))
        case _:
            return Output(stream="gap", data=b"", offset=output.offset, size=output.gap)


class AsyncProcess:
    """A command in a sandbox. As a context manager, it is cancelled on leaving unless it has ended."""

    def __init__(self, connection: Connection, sandbox: SandboxRef, id: str) -> None:
        self._connection = connection
        self._names: dict[str, Any] = {"sandbox": sandbox, "process_id": id}
        self._written = 0
        self.id = id
        self.end: End | None = None
        """How it ended. It is set once `output` has been read to its end, or `wait` or `cancel` returns."""

    async def output(self, offset: int = 0, *, watch: bool = False) -> AsyncGenerator[Output, None]:
        """Yields its output from `offset` until it ends, and resumes if its connection drops.

        With `watch` it frees none of a streamed command's output, and so takes none from the reader.
        """
        async with aclosing(self.events(offset, watch=watch)) as events:
            async for event in events:
                if isinstance(event, Output):
                    yield event

    async def events(
        self, offset: int = 0, *, watch: bool = False
    ) -> AsyncGenerator[Output | CellResult | CellError, None]:
        """Works like `output`, and also yields a cell's results and its error, each in its place."""
        acknowledged = offset
        step = 0
        received = 0

        def the_rest() -> pb.AttachRequest:
            return pb.AttachRequest(**self._names, offset=offset, cell_outputs_received=received)

        async with aclosing(self._connection.replies("Attach", the_rest)) as replies:
            async for reply in replies:
                if reply.process.output_mode == pb.OUTPUT_MODE_STREAMED and not watch:
                    step = max(reply.process.max_output_bytes // 16, 1)
                for output in map(piece, reply.output):
                    offset = output.offset + output.size
                    yield output
                for cell_output in reply.cell_output:
                    received += 1
                    yield shown(cell_output)
                if reply.process.HasField("end"):
                    self.end = convert(End, reply.process.end)
                if step and offset - acknowledged >= (1 if self.end else step):
                    await self._connection.call(
                        "Acknowledge", pb.AcknowledgeRequest(**self._names, offset=offset)
                    )
                    acknowledged = offset

    async def wait(self) -> End:
        """Waits for its end, discarding its output."""
        async with aclosing(self.output()) as output:
            async for _ in output:
                pass
        if self.end is None:
            raise UnavailableError("the service ended the stream early; try again")
        return self.end

    async def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Writes to the input of a command that was started with `stdin=True`. One writer at a time."""
        data = data.encode() if isinstance(data, str) else data
        for at in range(0, len(data) or 1, _INPUT_BYTES):
            chunk = data[at : at + _INPUT_BYTES]
            is_last = at + _INPUT_BYTES >= len(data)
            request = pb.WriteStdinRequest(
                **self._names, offset=self._written, data=chunk, close=close and is_last
            )
            await self._connection.call("WriteStdin", request)
            self._written += len(chunk)

    async def send_keys(self, keys: bytes | str) -> None:
        """Types at its terminal, after whatever anyone typed before. The call is not repeated after a fault."""
        data = keys.encode() if isinstance(keys, str) else keys
        await self._connection.at_most_once(
            "WriteStdin", pb.WriteStdinRequest(**self._names, data=data, append=True)
        )

    async def resize(self, rows: int, columns: int) -> None:
        """Changes the size of its terminal."""
        size = pb.TerminalSize(rows=rows, columns=columns)
        await self._connection.call("Resize", pb.ResizeRequest(**self._names, size=size))

    async def signal(self, signal: int) -> None:
        """Sends a Linux signal to its process group. The call is not repeated after a fault."""
        await self._connection.at_most_once("Signal", pb.SignalRequest(**self._names, signal=signal))

    async def cancel(self) -> End:
        """Kills it and every descendant, or interrupts it if it is a cell. If it has not started, it never will."""
        reply = await self._connection.call("Cancel", pb.CancelRequest(**self._names, forestall=True))
        self.end = convert(End, reply.process.end)
        return self.end

    async def _abandon(self) -> None:
        """Cancels it on the way out of an interrupted call, briefly and without hiding the interruption."""

        async def cancel() -> None:
            with suppress(BerthError):
                await self._connection.once(
                    "Cancel", pb.CancelRequest(**self._names, forestall=True), _CANCEL_SECONDS
                )

        await self._connection.transport.protect(cancel())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self.end is None:
            await self._abandon()
