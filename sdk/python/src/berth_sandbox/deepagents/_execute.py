"""Commands, in the terms of the Deep Agents protocol."""

from __future__ import annotations

from deepagents.backends.protocol import ExecuteOffloadResult, ExecuteResponse

from .._sandbox import AsyncSandbox
from ..types import Capture, End, RunResult

_MAX_TIMEOUT_SECONDS = 3600
_MAX_OUTPUT_BYTES = 8 << 20
_CAPTURE_BYTES = 10 << 20
_PREVIEW_LINES = 5
_PREVIEW_BYTES = 2000


async def execute(sandbox: AsyncSandbox, command: str, timeout: float) -> ExecuteResponse:
    result = await sandbox.run(command, timeout=timeout or _MAX_TIMEOUT_SECONDS, merge_stderr=True)
    return _response(result.text, result.end, result.truncated)


async def execute_with_offload(
    sandbox: AsyncSandbox,
    command: str,
    timeout: float,
    path: str,
    inline_bytes: int,
    capture_bytes: int | None,
) -> ExecuteOffloadResult:
    inline_bytes = min(max(inline_bytes, 1), _MAX_OUTPUT_BYTES)
    result = await sandbox.run(
        command,
        timeout=timeout or _MAX_TIMEOUT_SECONDS,
        merge_stderr=True,
        max_output_bytes=max(inline_bytes, 2 * _PREVIEW_BYTES),
        capture=Capture(path=path, threshold_bytes=inline_bytes, max_bytes=capture_bytes or _CAPTURE_BYTES),
    )
    if result.end.captured is None:
        return ExecuteOffloadResult(
            offloaded=False, response=_response(result.text, result.end, result.truncated)
        )
    size = sum(piece.size for piece in result.output)
    response = _response(_preview(result, size), result.end, result.end.captured.size_bytes < size)
    return ExecuteOffloadResult(offloaded=True, response=response)


def _preview(result: RunResult, size: int) -> str:
    """Returns the first and last lines. What is left out is counted in bytes, since its lines are not here."""
    kept = result.stdout
    head = b"".join(kept[:_PREVIEW_BYTES].splitlines(keepends=True)[:_PREVIEW_LINES])
    tail = b"".join(kept[len(head) :][-_PREVIEW_BYTES:].splitlines(keepends=True)[-_PREVIEW_LINES:])
    if left_out := size - len(head) - len(tail):
        head = head.removesuffix(b"\n") + b"\n[... %d bytes left out ...]\n" % left_out
    return (head + tail).decode(errors="replace")


def _response(output: str, end: End, truncated: bool) -> ExecuteResponse:
    """The protocol has only an exit code, so other ends get a shell's code for them, and a note."""
    code = end.exit_code
    note = None
    match end.kind:
        case "exited":
            pass
        case "signalled":
            code = 128 + (end.signal or 0)
            note = f"The command was ended by signal {end.signal}."
        case "timed_out":
            code = 124
            note = "The command timed out, and was killed with all that it started. Pass a longer timeout if it needs one."
        case "cancelled":
            code = 137
            note = "The command was cancelled."
        case "out_of_memory":
            code = 137
            note = "The command ran out of memory, and was killed."
        case _:
            note = "The sandbox stopped while the command ran, so it may have done any part of its work."
    notes = "".join(f"\n[{text}]" for text in [note, *(notice.message for notice in end.notices)] if text)
    return ExecuteResponse(
        output=output + notes if output else notes.lstrip(), exit_code=code, truncated=truncated
    )
