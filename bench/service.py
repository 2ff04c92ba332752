"""A `berth serve` of the benchmark's own, on a loopback port."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from berth_sandbox import Client, Sandbox

from . import engine
from .cleanup import scratch, uninterrupted
from .options import IMAGE, Options
from .sampling import wait_until

# Quotas are set so that every call pays for their checks, and high enough to refuse none.
# The sandboxes use little of their memory limits, so those may add up to more than the host has.
# No sandbox pauses in the middle of a measurement.
_CONFIG = """\
instance = "{instance}"
capacity.sandboxes = 1000
capacity.memory = "4000GiB"

[quota]
sandboxes = 10000
memory = "4000GiB"
cpus = 4000
commands = 1000
requests_per_second = 100000

[templates.default]
image = "{image}"
runtime = "{runtime}"
pause_after = "6h"
stop_after = "12h"
warm = {warm}
cpus = {cpus:.1f}
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Service:
    def __init__(self, binary: Path, folder: Path, memory_cap: int | None = None) -> None:
        self._launcher = ["prlimit", f"--data={memory_cap}"] if memory_cap else []
        self.binary, self.folder, self.data = binary, folder, folder / "data"
        self._process: subprocess.Popen[bytes] | None = None
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    @property
    def token(self) -> str:
        return (self.data / "token").read_text().strip()

    @property
    def env(self) -> dict[str, str]:
        """For a client in another process."""
        return {**os.environ, "BERTH_URL": self.url, "BERTH_TOKEN": self.token}

    def start(self) -> None:
        arguments = ["--config", "berth.toml", "--data-dir", "data", "--listen", f"127.0.0.1:{self._port}"]
        with (self.folder / "log").open("ab") as log, uninterrupted():
            self._process = subprocess.Popen(
                [*self._launcher, self.binary, "serve", *arguments],
                cwd=self.folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(self._is_listening, "the service", every=0.005)

    def _is_listening(self) -> bool:
        if self._process is None or self._process.poll() is not None:
            raise RuntimeError(f"berth serve ended: {(self.folder / 'log').read_text()[-300:]}")
        return is_listening(self._port) and (self.data / "token").exists()

    def stop(self) -> None:
        if process := self._process:
            with uninterrupted():
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(60)
                process.kill()
                process.wait()


@contextmanager
def serve(
    options: Options,
    *,
    warm: int = 0,
    cpus: float = 1,
    memory_cap: int | None = None,
    runtime: str = "runc",
    sudo: bool = False,
    disk: str = "",
    disk_limit: str = "auto",
) -> Iterator[tuple[Service, Client]]:
    """On leaving, its sandboxes and its folder are removed too."""
    instance = f"bench-{uuid.uuid4().hex[:12]}"
    with ExitStack() as stack:
        service = Service(options.binary, stack.enter_context(scratch(options.folder)), memory_cap)
        config = _CONFIG.format(instance=instance, image=IMAGE, warm=warm, cpus=cpus, runtime=runtime)
        config += "sudo = true\n" if sudo else ""
        config += f'disk = "{disk}"\n' if disk else ""
        (service.folder / "berth.toml").write_text(f'disk_limit = "{disk_limit}"\n{config}')
        stack.callback(engine.remove_tags, f"berth-kept:{instance}-")
        stack.callback(shutil.rmtree, engine.pool_folder(instance), ignore_errors=True)
        stack.callback(engine.remove_labelled, f"berth.instance={instance}")
        stack.callback(service.stop)
        service.start()
        client = stack.enter_context(Client(service.url, service.token))
        await_pool(client)
        yield service, client


def await_pool(client: Client) -> None:
    wait_until(lambda: all(each.warm_ready >= each.warm for each in client.templates()), "the warm pool")


def container_of(sandbox: Sandbox) -> str:
    return f"berth-{sandbox.info().unit}"
