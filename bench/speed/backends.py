"""Deep Agents backends for the peers. Each uses the peer's own file calls where it has them."""

from __future__ import annotations

import asyncio
import base64
import io
import shlex
import subprocess
import tarfile
import tempfile
from abc import abstractmethod
from pathlib import Path
from typing import Any

from deepagents.backends.protocol import (
    EditResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    GlobResult,
    ReadResult,
    WriteResult,
)
from deepagents.backends.sandbox import BaseSandbox
from swerex.runtime import abstract as rex


class SimpleSandbox(BaseSandbox):
    """A `BaseSandbox` that moves one file at a time and raises on failure."""

    @abstractmethod
    def put(self, path: str, content: bytes) -> None: ...

    @abstractmethod
    def get(self, path: str) -> bytes: ...

    @property
    def id(self) -> str:
        return f"{type(self).__name__}-{id(self):x}"

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        for path, content in files:
            self.put(path, content)
        return [FileUploadResponse(path) for path, _ in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [FileDownloadResponse(path, self.get(path)) for path in paths]


class TextSandbox(SimpleSandbox):
    """Uses a peer's text calls, which beat starting `python3` as `BaseSandbox` does."""

    @abstractmethod
    def put_text(self, path: str, text: str) -> None: ...

    @abstractmethod
    def get_text(self, path: str) -> str: ...

    def write(self, file_path: str, content: str) -> WriteResult:
        self.put_text(file_path, content)
        return WriteResult(path=file_path)

    def read(self, file_path: str, offset: int = 0, limit: int = 2000) -> ReadResult:
        lines = self.get_text(file_path).splitlines()[offset : offset + limit]
        return ReadResult(file_data={"content": "\n".join(lines), "encoding": "utf-8"})

    def edit(self, file_path: str, old_string: str, new_string: str, replace_all: bool = False) -> EditResult:
        text = self.get_text(file_path)
        count = text.count(old_string)
        if count == 0 or (count > 1 and not replace_all):
            return EditResult(error=f"{count} occurrences")
        self.put_text(file_path, text.replace(old_string, new_string))
        return EditResult(path=file_path, occurrences=count)


class HostSandbox(TextSandbox):
    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        done = subprocess.run(
            ["sh", "-c", command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
            check=False,
        )
        return ExecuteResponse(done.stdout.decode(errors="replace"), done.returncode)

    def put(self, path: str, content: bytes) -> None:
        Path(path).write_bytes(content)

    def get(self, path: str) -> bytes:
        return Path(path).read_bytes()

    def put_text(self, path: str, text: str) -> None:
        Path(path).write_text(text)

    def get_text(self, path: str) -> str:
        return Path(path).read_text()

    def glob(self, pattern: str, path: str | None = None) -> GlobResult:
        return GlobResult(matches=[{"path": str(p)} for p in Path(path or ".").glob(pattern)])


class ExecSandbox(SimpleSandbox):
    def __init__(self, container: Any) -> None:
        self.container = container

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        prefix = ["timeout", str(timeout)] if timeout else []
        code, output = self.container.exec_run([*prefix, "sh", "-c", command])
        assert isinstance(output, bytes)
        return ExecuteResponse(output.decode(errors="replace"), code)

    def put(self, path: str, content: bytes) -> None:
        member = tarfile.TarInfo(path.lstrip("/"))
        member.size = len(content)
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            tar.addfile(member, io.BytesIO(content))
        self.container.put_archive("/", archive.getvalue())

    def get(self, path: str) -> bytes:
        chunks, _ = self.container.get_archive(path)
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as tar:
            file = tar.extractfile(Path(path).name)
            assert file is not None
            return file.read()


class RexSandbox(TextSandbox):
    def __init__(self, runtime: Any) -> None:
        self.runtime = runtime

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        request = rex.Command(command=command, shell=True, timeout=timeout, merge_output_streams=True)
        done = asyncio.run(self.runtime.execute(request))
        return ExecuteResponse(done.stdout, done.exit_code)

    def put(self, path: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as directory:  # it uploads host files only
            source = Path(directory, "file")
            source.write_bytes(content)
            request = rex.UploadRequest(source_path=str(source), target_path=path)
            asyncio.run(self.runtime.upload(request))

    def get(self, path: str) -> bytes:
        # It has no binary download, and read_file translates newlines.
        return base64.b64decode(self.execute(f"base64 -w0 {shlex.quote(path)}").output)

    def put_text(self, path: str, text: str) -> None:
        asyncio.run(self.runtime.write_file(rex.WriteFileRequest(path=path, content=text)))

    def get_text(self, path: str) -> str:
        return str(asyncio.run(self.runtime.read_file(rex.ReadFileRequest(path=path))).content)


class SessionSandbox(SimpleSandbox):
    def __init__(self, session: Any) -> None:
        self.session = session

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        prefix = ["timeout", str(timeout)] if timeout else []
        done = self.session.execute_command(shlex.join([*prefix, "sh", "-c", command]))
        return ExecuteResponse(done.stdout + done.stderr, done.exit_code)

    def put(self, path: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as directory:  # it copies host files only
            source = Path(directory, "file")
            source.write_bytes(content)
            self.session.copy_to_runtime(str(source), path)

    def get(self, path: str) -> bytes:
        with tempfile.TemporaryDirectory() as directory:
            target = Path(directory, "file")
            self.session.copy_from_runtime(path, str(target))
            return target.read_bytes()
