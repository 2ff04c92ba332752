"""The protocol's operations, written once for its synchronous and asynchronous methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from deepagents.backends.protocol import (
    DeleteResult,
    EditResult,
    ExecuteOffloadResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    GrepResult,
    LsResult,
    ReadResult,
    WriteResult,
)

from .._sandbox import AsyncSandbox
from ..errors import BerthError, InvalidRequestError, StorageLostError
from . import _execute, _files

T = TypeVar("T")


class Operations(ABC):
    """The operations of a backend. Each returns its failure, since an exception would end the agent's run."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    @abstractmethod
    async def in_sandbox(self, work: Callable[[AsyncSandbox], Awaitable[T]]) -> T: ...

    async def _attempt(
        self, failed: Callable[[BerthError], T], work: Callable[..., Awaitable[T]], *args: Any
    ) -> T:
        try:
            return await self.in_sandbox(lambda sandbox: work(sandbox, *args))
        except StorageLostError as loss:
            # Only a person can choose between a restore and a fresh start, so the model must pass it on.
            error = StorageLostError(f"storage_lost: {loss}. Tell the user; no tool works until then")
            error.may_have_run = loss.may_have_run
            return failed(error)
        except BerthError as error:
            return failed(error)
        except UnicodeError:
            return failed(
                InvalidRequestError("the text holds half of a surrogate pair; write whole characters")
            )

    async def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await self._attempt(
            _failed_command, _execute.execute, command, self._timeout if timeout is None else timeout
        )

    async def execute_with_offload(
        self,
        command: str,
        capture_path: str,
        *,
        max_inline_bytes: int,
        max_capture_bytes: int | None = None,
        timeout: int | None = None,
    ) -> ExecuteOffloadResult:
        return await self._attempt(
            lambda error: ExecuteOffloadResult(offloaded=False, response=_failed_command(error)),
            _execute.execute_with_offload,
            command,
            self._timeout if timeout is None else timeout,
            capture_path,
            max_inline_bytes,
            max_capture_bytes,
        )

    async def ls(self, path: str) -> LsResult:
        return await self._attempt(
            lambda error: LsResult(error=_files.folder_error(path, error)), _files.ls, path
        )

    async def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        return await self._attempt(
            partial(_files.read_error, file_path), _files.read, file_path, offset, limit
        )

    async def write(self, file_path: str, content: str) -> WriteResult:
        return await self._attempt(partial(_files.write_error, file_path), _files.write, file_path, content)

    async def edit(
        self, file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> EditResult:
        return await self._attempt(
            partial(_files.edit_error, file_path), _files.edit, file_path, old_string, new_string, replace_all
        )

    async def delete(self, file_path: str) -> DeleteResult:
        return await self._attempt(partial(_files.delete_error, file_path), _files.delete, file_path)

    async def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        # From "/", the image's own files would crowd the user's out of the result.
        root = path or ("/" if pattern.startswith("/") else ".")
        return await self._attempt(
            lambda error: GlobResult(error=_files.folder_error(root, error)), _files.glob, pattern, root
        )

    async def grep(
        self, pattern: str, path: str | None = None, glob: str | None = None, *, max_count: int | None = None
    ) -> GrepResult:
        root = path or "."
        return await self._attempt(
            lambda error: GrepResult(error=_files.folder_error(root, error)),
            _files.grep,
            pattern,
            root,
            glob,
            max_count,
        )

    async def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [
            await self._attempt(partial(_files.upload_error, path), _files.upload, path, data)
            for path, data in files
        ]

    async def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [
            await self._attempt(partial(_files.download_error, path), _files.download, path) for path in paths
        ]


def _failed_command(error: BerthError) -> ExecuteResponse:
    note = " The command may have run; look at its effects before repeating it." if error.may_have_run else ""
    return ExecuteResponse(output=f"Error: {error}.{note}", exit_code=None)
