"""The synchronous client. Each method is that of the asyncio class, and is safe across threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ._blocking import blocking, finish, iterating
from ._cells import CellOptions
from ._client import AsyncClient, ClientOptions, SandboxOptions
from ._process import AsyncProcess, CommandOptions
from ._sandbox import AsyncSandbox, Mode
from ._watch import AsyncWatch
from .types import End

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Process:
    """A command in a sandbox. As a context manager, it is cancelled on leaving unless it has ended."""

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner = inner
        self.id = inner.id

    @property
    def end(self) -> End | None:
        """How it ended. It is set once `output` has been read to its end, or `wait` or `cancel` returns."""
        return self._inner.end

    output = iterating(AsyncProcess.output)
    events = iterating(AsyncProcess.events)
    wait = blocking(AsyncProcess.wait)
    write = blocking(AsyncProcess.write)
    send_keys = blocking(AsyncProcess.send_keys)
    resize = blocking(AsyncProcess.resize)
    signal = blocking(AsyncProcess.signal)
    cancel = blocking(AsyncProcess.cancel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        finish(self._inner.__aexit__())


class Watch:
    """A directory whose changes the sandbox is noting. As a context manager, it is stopped on leaving."""

    def __init__(self, inner: AsyncWatch) -> None:
        self._inner = inner

    read = blocking(AsyncWatch.read)
    stop = blocking(AsyncWatch.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Sandbox:
    """One user's sandbox. Process and file calls wake it if it is paused or stopped."""

    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner = inner
        self.key = inner.key
        self.id = inner.id

    def __repr__(self) -> str:
        return f"<Sandbox {self.key!r}>"

    def start(
        self,
        command: str | Sequence[str],
        *,
        mode: Mode = "streamed",
        stdin: bool = False,
        **options: Unpack[CommandOptions],
    ) -> Process:
        """Starts a command and returns at once. See `AsyncSandbox.start`."""
        return Process(finish(self._inner.start(command, mode=mode, stdin=stdin, **options)))

    def start_code(self, code: str, **options: Unpack[CellOptions]) -> Process:
        """Starts a cell and returns at once. Read its `events` to get its output and results as they come."""
        return Process(finish(self._inner.start_code(code, **options)))

    def watch(self, path: str = "", *, recursive: bool = False, user: str | None = None) -> Watch:
        """Begins to note the changes in a directory, until the watch or the sandbox is stopped."""
        return Watch(finish(self._inner.watch(path, recursive=recursive, user=user)))

    def process(self, id: str) -> Process:
        """Returns a handle to a command that was started under `id`."""
        return Process(self._inner.process(id))

    def fork(self, new_key: str) -> Sandbox:
        """Copies it to a key that has no sandbox."""
        return Sandbox(finish(self._inner.fork(new_key)))

    def fork_many(self, new_keys: Sequence[str]) -> list[Sandbox]:
        """Copies it to each of up to 256 keys that have no sandbox. It makes all of the copies or none."""
        return [Sandbox(copy) for copy in finish(self._inner.fork_many(new_keys))]

    run = blocking(AsyncSandbox.run)
    run_code = blocking(AsyncSandbox.run_code)
    create_context = blocking(AsyncSandbox.create_context)
    contexts = blocking(AsyncSandbox.contexts)
    restart_context = blocking(AsyncSandbox.restart_context)
    delete_context = blocking(AsyncSandbox.delete_context)
    processes = blocking(AsyncSandbox.processes)
    info = blocking(AsyncSandbox.info)
    usage = blocking(AsyncSandbox.usage)
    pause = blocking(AsyncSandbox.pause)
    stop = blocking(AsyncSandbox.stop)
    reset = blocking(AsyncSandbox.reset)
    destroy = blocking(AsyncSandbox.destroy)
    renew = blocking(AsyncSandbox.renew)
    keep_awake = blocking(AsyncSandbox.keep_awake)
    set_labels = blocking(AsyncSandbox.set_labels)
    snapshot = blocking(AsyncSandbox.snapshot)
    restore = blocking(AsyncSandbox.restore)
    set_allow = blocking(AsyncSandbox.set_allow)
    forward = blocking(AsyncSandbox.forward)
    preview = blocking(AsyncSandbox.preview)
    revoke_previews = blocking(AsyncSandbox.revoke_previews)
    stat = blocking(AsyncSandbox.stat)
    ls = blocking(AsyncSandbox.ls)
    read = blocking(AsyncSandbox.read)
    write = blocking(AsyncSandbox.write)
    edit = blocking(AsyncSandbox.edit)
    delete = blocking(AsyncSandbox.delete)
    mkdir = blocking(AsyncSandbox.mkdir)
    move = blocking(AsyncSandbox.move)
    glob = blocking(AsyncSandbox.glob)
    grep = blocking(AsyncSandbox.grep)
    upload = blocking(AsyncSandbox.upload)
    download = blocking(AsyncSandbox.download)
    download_to = blocking(AsyncSandbox.download_to)
    upload_tree = blocking(AsyncSandbox.upload_tree)
    download_tree = blocking(AsyncSandbox.download_tree)
    chunks = iterating(AsyncSandbox.chunks)


class Client:
    """A connection to a Berth service. It connects on its first call.

    `url` and `token` default to BERTH_URL and BERTH_TOKEN, and then to the service on this machine.
    If this package came from the platform wheel, making a client with no URL starts that service and builds
    the default image, where either is missing.
    """

    def __init__(
        self, url: str | None = None, token: str | None = None, **options: Unpack[ClientOptions]
    ) -> None:
        self._inner = AsyncClient(url, token, **options)
        self._inner._connection = self._inner._connection.sibling

    def sandbox(self, key: str, **options: Unpack[SandboxOptions]) -> Sandbox:
        """Returns the key's sandbox, running. It is made if there is none."""
        return Sandbox(finish(self._inner.sandbox(key, **options)))

    def get(self, key: str) -> Sandbox:
        """Returns the key's sandbox, neither made nor woken."""
        return Sandbox(finish(self._inner.get(key)))

    @contextmanager
    def throwaway(self, **options: Unpack[SandboxOptions]) -> Iterator[Sandbox]:
        """Makes a sandbox that is destroyed on leaving the block.

        If this program dies first, the service destroys it after an hour with no call.
        """
        manager = self._inner.throwaway(**options)
        sandbox = finish(manager.__aenter__())
        try:
            yield Sandbox(sandbox)
        finally:
            finish(manager.__aexit__(None, None, None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    sandboxes = blocking(AsyncClient.sandboxes)
    templates = blocking(AsyncClient.templates)
    pull_image = blocking(AsyncClient.pull_image)
    snapshot = blocking(AsyncClient.snapshot)
    snapshots = blocking(AsyncClient.snapshots)
    delete_snapshot = blocking(AsyncClient.delete_snapshot)
    export_snapshot = blocking(AsyncClient.export_snapshot)
    import_snapshot = blocking(AsyncClient.import_snapshot)
    set_secret = blocking(AsyncClient.set_secret)
    secrets = blocking(AsyncClient.secrets)
    delete_secret = blocking(AsyncClient.delete_secret)
    who_am_i = blocking(AsyncClient.who_am_i)
    identify = blocking(AsyncClient.identify)
    create_token = blocking(AsyncClient.create_token)
    tokens = blocking(AsyncClient.tokens)
    expire_token = blocking(AsyncClient.expire_token)
    revoke_token = blocking(AsyncClient.revoke_token)
    set_quota = blocking(AsyncClient.set_quota)
    tenants = blocking(AsyncClient.tenants)
    delete_tenant = blocking(AsyncClient.delete_tenant)
    erase_user = blocking(AsyncClient.erase_user)
    erasures = blocking(AsyncClient.erasures)
    recover = blocking(AsyncClient.recover)
    usage = blocking(AsyncClient.usage)
    metrics = blocking(AsyncClient.metrics)
    close = blocking(AsyncClient.close)
    audit = iterating(AsyncClient.audit)
    events = iterating(AsyncClient.events)
