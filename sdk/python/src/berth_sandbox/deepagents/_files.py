"""File operations, in the terms of the Deep Agents protocol.

Deep Agents and its test suite look for certain codes and phrases in errors, so those are kept.
Searches read the wire's messages themselves, since they may hold thousands of results.
"""

from __future__ import annotations

import base64
import operator

from deepagents.backends.protocol import (
    DeleteResult,
    EditResult,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    GrepResult,
    LsResult,
    ReadResult,
    WriteResult,
)

from .._proto import files_pb2 as pb
from .._sandbox import AsyncSandbox
from ..errors import BerthError
from . import _paths
from ._paths import locate

_FOLDER_CODES = {
    "file_not_found": "path_not_found",
    "not_a_directory": "not_a_directory",
    "file_permission_denied": "permission_denied",
    "invalid_pattern": "invalid_pattern",
    "too_large": "pattern_too_broad",
}
_READ_CODES = {
    "file_not_found": "file_not_found",
    "not_a_directory": "file_not_found",
    "file_permission_denied": "permission_denied",
    "is_a_directory": "not_a_file",
    "not_a_file": "not_a_file",
    "too_large": "Binary file exceeds maximum preview size of 512000 bytes",
}
_TRANSFER_CODES = {
    "file_not_found": "file_not_found",
    "file_permission_denied": "permission_denied",
    "is_a_directory": "is_directory",
    "invalid_path": "invalid_path",
}
_EDIT_PHRASES = {
    "file_not_found": "File '{path}' not found",
    "no_match": "String not found in file",
    "many_matches": "The string appears multiple times",
    "is_a_directory": "'{path}' is not a regular file",
    "not_a_file": "'{path}' is not a regular file",
    "not_text": "'{path}' is not a text file",
    "file_permission_denied": "Permission denied",
}
_MAX_LINES = 1 << 62
_IS_IGNORED = operator.attrgetter("is_ignored")


async def ls(sandbox: AsyncSandbox, path: str) -> LsResult:
    reply = await sandbox._call("Ls", pb.LsRequest, path=await locate(sandbox, path))
    entries = reply.entries
    if reply.truncated:
        # The protocol cannot mark a listing as partial, and a partial one would pass for the whole.
        return LsResult(error=f"Path '{path}': it has over {len(entries)} entries; use glob with a pattern")
    return LsResult(
        entries=[{"path": entry.path, "is_dir": entry.kind == pb.ENTRY_KIND_DIRECTORY} for entry in entries]
    )


def folder_error(path: str, error: BerthError) -> str:
    code = _FOLDER_CODES.get(error.reason)
    if code in ("invalid_pattern", "pattern_too_broad"):
        return f"Path '{path}': {code} ({error})"
    return f"Path '{path}': {code or error}"


async def read(sandbox: AsyncSandbox, path: str, offset: int, limit: int) -> ReadResult:
    offset = min(max(int(offset), 0), _MAX_LINES)
    limit = min(max(int(limit), 0), _MAX_LINES)
    page = await sandbox.read(await locate(sandbox, path), offset, limit)
    if isinstance(page, bytes):
        return ReadResult(file_data={"content": base64.b64encode(page).decode(), "encoding": "base64"})
    if not page.start_line:
        return ReadResult(
            file_data={"content": "", "encoding": "utf-8"}, no_lines_requested=page.total_lines != 0
        )
    note = (
        "\n\n[Output was truncated at its size limit. Read on from the next offset. "
        "If a line is cut, get its rest with a command.]"
        if page.truncated
        else ""
    )
    if page.guessed_encoding:
        note += f"\n\n[The file was read as {page.guessed_encoding}, which is a guess.]"
    return ReadResult(
        file_data={"content": page.text + note, "encoding": "utf-8"},
        total_lines=page.total_lines,
        start_line=page.start_line,
        end_line=page.end_line,
        next_offset=page.next_offset,
    )


def read_error(path: str, error: BerthError) -> ReadResult:
    return ReadResult(error=f"File '{path}': {_READ_CODES.get(error.reason, error)}")


async def write(sandbox: AsyncSandbox, path: str, content: str) -> WriteResult:
    return WriteResult(path=await _paths.write(sandbox, path, content))


def write_error(path: str, error: BerthError) -> WriteResult:
    code = _TRANSFER_CODES.get(error.reason)
    # Deep Agents passes on no relative path, so advice to use one would mislead.
    cause = f"{code} ({error})".replace("a relative path starts", "commands start") if code else str(error)
    return WriteResult(error=f"Failed to write file '{path}': {cause}{_may_have_run_note(error)}")


async def edit(sandbox: AsyncSandbox, path: str, old: str, new: str, replace_all: bool) -> EditResult:
    if not old:
        return EditResult(error="Error: old_string cannot be empty; give the text to replace")
    occurrences = await sandbox.edit(await locate(sandbox, path), old, new, replace_all=replace_all)
    return EditResult(path=path, occurrences=occurrences)


def edit_error(path: str, error: BerthError) -> EditResult:
    phrase = _EDIT_PHRASES.get(error.reason, "Cannot edit '{path}'")
    return EditResult(error=f"Error: {phrase.format(path=path)} ({error}){_may_have_run_note(error)}")


async def delete(sandbox: AsyncSandbox, path: str) -> DeleteResult:
    await sandbox.delete(await locate(sandbox, path))
    return DeleteResult(path=path)


def delete_error(path: str, error: BerthError) -> DeleteResult:
    is_missing = error.reason == "file_not_found"
    failure = f"Error: '{path}' not found" if is_missing else f"Error deleting file '{path}': {error}"
    return DeleteResult(error=failure + _may_have_run_note(error))


def _may_have_run_note(error: BerthError) -> str:
    if not error.may_have_run:
        return ""
    return ". The change may have been made; look at the file before repeating it."


async def glob(sandbox: AsyncSandbox, pattern: str, path: str) -> GlobResult:
    reply = await sandbox._call("Glob", pb.GlobRequest, pattern=pattern, path=await locate(sandbox, path))
    own_first = sorted(reply.entries, key=_IS_IGNORED)
    result = GlobResult(matches=[{"path": entry.path, "is_dir": False} for entry in own_first])
    if reply.truncation:
        result.truncated = True
        result.truncation_reason = "unreadable" if reply.truncation == pb.TRUNCATION_UNREADABLE else "budget"
    return result


async def grep(
    sandbox: AsyncSandbox, pattern: str, path: str, glob: str | None, max_count: int | None
) -> GrepResult:
    # On the wire 0 means no limit, so a request for none asks for one to learn whether there are any.
    asked = 0 if max_count is None else min(max(max_count, 1), _MAX_LINES)
    reply = await sandbox._call(
        "Grep", pb.GrepRequest, pattern=pattern, path=await locate(sandbox, path), glob=glob, max_count=asked
    )
    matches = sorted(reply.matches, key=_IS_IGNORED) if max_count is None or max_count > 0 else []
    return GrepResult(
        matches=[{"path": match.path, "line": match.line, "text": match.text} for match in matches],
        truncated=bool(reply.truncation) or len(matches) < len(reply.matches),
    )


async def upload(sandbox: AsyncSandbox, path: str, content: bytes) -> FileUploadResponse:
    if not path.startswith("/"):
        return FileUploadResponse(path=path, error="invalid_path")
    await sandbox.write(path, content)
    return FileUploadResponse(path=path)


def upload_error(path: str, error: BerthError) -> FileUploadResponse:
    return FileUploadResponse(
        path=path, error=_TRANSFER_CODES.get(error.reason, f"{error}{_may_have_run_note(error)}")
    )


async def download(sandbox: AsyncSandbox, path: str) -> FileDownloadResponse:
    if not path.startswith("/"):
        return FileDownloadResponse(path=path, error="invalid_path")
    return FileDownloadResponse(path=path, content=await sandbox.download(path))


def download_error(path: str, error: BerthError) -> FileDownloadResponse:
    reason = "file_not_found" if error.reason == "not_a_directory" else error.reason
    return FileDownloadResponse(path=path, error=_TRANSFER_CODES.get(reason, str(error)))
