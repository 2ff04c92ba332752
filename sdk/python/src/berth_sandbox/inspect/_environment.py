"""One sandbox for each of a task's samples."""

from __future__ import annotations

import asyncio
import errno
import posixpath
import shlex
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, Literal, overload

from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from .._client import AsyncClient
from .._process import AsyncProcess
from .._sandbox import AsyncSandbox
from .._wire import new_id
from ..errors import BerthError, ForbiddenError
from ..types import Limits
from ._config import BerthConfig, read

_LABEL = "berth.inspect"
# Inspect removes each sample's sandbox, so this only matters after a crash, or with `--no-sandbox-cleanup`.
_ABANDON_SECONDS = 24 * 3600


@sandboxenv(name="berth")
class BerthEnvironment(SandboxEnvironment):
    def __init__(self, client: AsyncClient, sandbox: AsyncSandbox, config: BerthConfig) -> None:
        super().__init__()
        self._client = client
        self._config = config
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return BerthConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        read(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = read(config)
        client = AsyncClient()
        try:
            return {"default": cls(client, await _create(client, settings), settings)}
        except BaseException:
            await client.close()
            raise

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(BerthEnvironment)
            await own._client._connection.transport.protect(own.sandbox.destroy())
            await own._client.close()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            for info in await client.sandboxes({_LABEL: "true"}):
                if id in (None, info.key):
                    await (await client.get(info.key)).destroy()

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        return SandboxConnection(type="berth", command=shlex.join(["berth", "shell", self.sandbox.key]))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        options: dict[str, Any] = {"cwd": self._path(cwd or ""), "env": env, "timeout": timeout}
        try:
            with _builtin_errors(cmd[0]):
                process = await self.sandbox.start(
                    cmd, stdin=bool(input), user=user or self._config.user, **options
                )
        except BerthError as error:
            if error.reason != "program_not_found":
                raise
            return ExecResult(success=False, returncode=127, stdout="", stderr=str(error))
        async with process:
            writing = asyncio.create_task(_write(process, input))
            try:
                stdout, stderr = await _read(process)
            finally:
                writing.cancel()
                await asyncio.wait([writing])
        return _result(process, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with _builtin_errors(file):
            await self.sandbox.write(self._path(file), contents, user=user or self._config.user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _builtin_errors(file):
            content = await self.sandbox.download(
                self._path(file), max_bytes=most, user=user or self._config.user
            )
        return content.decode() if text else content

    def _path(self, path: str) -> str:
        return posixpath.join(self._config.working_dir, path)


async def _create(client: AsyncClient, config: BerthConfig) -> AsyncSandbox:
    templates = [config.template]
    if config.image and not config.template:
        templates = [template.name for template in await client.templates() if template.images]
    for template in templates:
        try:
            return await client.sandbox(
                f"inspect-{new_id()}",
                template=template,
                image=config.image,
                env=dict(config.env),
                labels={_LABEL: "true"},
                limits=Limits(memory_bytes=config.memory_bytes, cpus=config.cpus),
                allow=None if config.network else [],
                abandon_after=_ABANDON_SECONDS,
            )
        except ForbiddenError as error:
            if error.reason != "image_not_allowed" or config.template:
                raise
    raise ForbiddenError(
        f"no template allows the image {config.image!r}; add it to a template's `images` in the service's config",
        "image_not_allowed",
    )


async def _write(process: AsyncProcess, data: str | bytes | None) -> None:
    if not data:
        return
    try:
        await process.write(data, close=True)
    except BerthError as error:
        # A command may stop reading. After any other failure it would wait for the rest for ever.
        if error.reason not in ("stdin_closed", "process_ended"):
            with suppress(BerthError):
                await process.cancel()


async def _read(process: AsyncProcess) -> tuple[str, str]:
    streams = {"stdout": bytearray(), "stderr": bytearray(), "gap": bytearray()}
    async with aclosing(process.output()) as output:
        async for piece in output:
            stream = streams[piece.stream]
            stream += piece.data
            if len(stream) > SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE:
                limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
                raise OutputLimitExceededError(limit, stream.decode(errors="replace"))
    return streams["stdout"].decode(errors="replace"), streams["stderr"].decode(errors="replace")


def _result(process: AsyncProcess, stdout: str, stderr: str) -> ExecResult[str]:
    end = process.end
    if end is None or end.kind in ("lost", "cancelled"):
        raise RuntimeError(
            "the command was cut off, as when its sandbox stops; it may have done any part of its work"
        )
    if end.kind == "timed_out":
        raise SandboxTimeoutError("the command timed out", stdout + stderr, reason="command")
    # A shell reports a signal as 128 plus its number, and the memory limit kills with signal 9.
    code = 128 + (end.signal or 9) if end.exit_code is None else end.exit_code
    if code != 0:
        stderr += "".join(f"\n{notice.message}" for notice in end.notices)
    return ExecResult(success=code == 0, returncode=code, stdout=stdout, stderr=stderr)


@contextmanager
def _builtin_errors(path: str) -> Iterator[None]:
    """Raises the exceptions that Inspect shows to the model, with the attributes that it reads."""
    try:
        yield
    except BerthError as error:
        match error.reason:
            case "file_not_found":
                raise FileNotFoundError(errno.ENOENT, str(error), path) from error
            case "file_permission_denied" | "program_not_executable":
                raise PermissionError(errno.EACCES, str(error), path) from error
            case "is_a_directory":
                raise IsADirectoryError(errno.EISDIR, str(error), path) from error
            case "user_not_allowed":
                raise SandboxUserUnsupportedError(str(error)) from error
            case "too_large" if "max_bytes" in str(error):
                raise OutputLimitExceededError(
                    SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None
                ) from error
        raise
