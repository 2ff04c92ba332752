"""How each contestant makes a sandbox. To add one, subclass `Peer` and list it in `CONTESTANTS`."""

from __future__ import annotations

import asyncio
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from berth_sandbox import Sandbox
from berth_sandbox.deepagents import BerthSandbox
from deepagents.backends.protocol import SandboxBackendProtocol
from docker.types import Mount
from llm_sandbox import SandboxSession
from llm_sandbox.pool import PoolConfig, create_pool_manager
from swerex.deployment.docker import DockerDeployment

from .. import engine
from ..cleanup import scratch
from ..options import IMAGE, SPEED_ROWS, Options
from ..sampling import in_parallel, wait_until
from ..service import await_pool, container_of, serve
from .backends import ExecSandbox, HostSandbox, RexSandbox, SessionSandbox
from .image import REX_IMAGE, ensure_rex_image

_LABEL = "berth-bench.peer"


@dataclass(frozen=True)
class Place:
    """A sandbox, and the directory in it that the work is done in."""

    backend: SandboxBackendProtocol
    root: str = "/tmp/bench"


def _rows_but(*left_out: str) -> list[str]:
    return [row for row in SPEED_ROWS if row not in left_out]


class Peer(ABC):
    name: ClassVar[str]
    """As `--only` knows it."""
    rows: ClassVar[Sequence[str]] = _rows_but("warm")
    runtime: ClassVar[str] = "runc"

    @classmethod
    def obstacle(cls) -> str | None:
        """Says why it cannot run on this engine, if it cannot."""
        if cls.runtime == "runsc" and not engine.has_gvisor():
            return "this engine has no gVisor; `--second-engine` starts one that has"
        return None

    def __init__(self, options: Options, fleet: int, stack: ExitStack) -> None:
        """Does the untimed work that an application does once. `stack` undoes it."""
        self.labels = {_LABEL: uuid.uuid4().hex}
        self.label = f"{_LABEL}={self.labels[_LABEL]}"
        stack.callback(engine.remove_labelled, self.label)

    @abstractmethod
    def open(self) -> Place:
        """A sandbox that nobody has used. Several threads may call this at once."""

    def settle(self) -> None:
        """Waits for background work to end, so that it is not timed with the next row."""
        time.sleep(0.5)

    def containers(self) -> list[str]:
        """Those of the sandboxes that were opened."""
        return engine.containers(self.label)


class Local(Peer):
    """The floor: `sh -c` and plain file calls on the host, with no isolation."""

    name = "local"
    rows = _rows_but("warm", "cold", "memory")

    def __init__(self, options: Options, fleet: int, stack: ExitStack) -> None:
        self._folder = stack.enter_context(scratch(options.folder))

    def open(self) -> Place:
        return Place(HostSandbox(), tempfile.mkdtemp(dir=self._folder))


class DockerExec(Peer):
    """The baseline: what a user writes over docker-py in an afternoon."""

    name = "docker-exec"

    def open(self) -> Place:
        containers = engine.client().containers
        container = containers.run(
            IMAGE, "sleep infinity", labels=self.labels, runtime=self.runtime, detach=True
        )
        return Place(ExecSandbox(container))


class DockerExecUnderGvisor(DockerExec):
    name = "docker-exec-gvisor"
    runtime = "runsc"

    def open(self) -> Place:
        # gVisor keeps /tmp to itself, where Docker's archive calls cannot reach.
        options = {
            "labels": self.labels,
            "runtime": self.runtime,
            "mounts": [Mount("/bench", None)],
            "user": "0",
        }
        container = engine.client().containers.run(IMAGE, "sleep infinity", detach=True, **options)
        return Place(ExecSandbox(container), "/bench")


class SweRex(Peer):
    name = "swe-rex"

    @classmethod
    def obstacle(cls) -> str | None:
        return None if engine.has_bridge() else "it needs a published port, and this engine has no network"

    def __init__(self, options: Options, fleet: int, stack: ExitStack) -> None:
        ensure_rex_image(options.folder)
        # It publishes its port on every address unless the network says otherwise.
        self._network = engine.client().networks.create(
            f"berth-bench-{uuid.uuid4().hex[:12]}",
            options={"com.docker.network.bridge.host_binding_ipv4": "127.0.0.1"},
        )
        stack.callback(self._network.remove)
        super().__init__(options, fleet, stack)
        self._deployments: list[Any] = []
        stack.callback(in_parallel, self._stop, self._deployments, fleet)

    @staticmethod
    def _stop(deployment: Any) -> None:
        # One that was interrupted as it started cannot answer. Its container is removed by label.
        with suppress(Exception):
            asyncio.run(deployment.stop())

    def open(self) -> Place:
        arguments = ["--label", self.label, "--network", self._network.id]
        deployment = DockerDeployment(image=REX_IMAGE, pull="never", docker_args=arguments)
        self._deployments.append(deployment)
        asyncio.run(deployment.start())
        return Place(RexSandbox(deployment.runtime))


class LlmSandbox(Peer):
    """Its best case: the pool is full, is never refilled, and hands no container out twice."""

    name = "llm-sandbox"
    rows = _rows_but("cold")

    def __init__(self, options: Options, fleet: int, stack: ExitStack) -> None:
        super().__init__(options, fleet, stack)
        pool = create_pool_manager(
            config=PoolConfig(min_pool_size=fleet, max_pool_size=fleet),
            image=IMAGE,
            client=engine.client(),
            # Or each start would make a virtual environment and upgrade pip.
            skip_environment_setup=True,
            # SIGKILL only shortens the untimed close.
            runtime_configs={"command": "sleep infinity", "labels": self.labels, "stop_signal": "SIGKILL"},
        )
        self._pool = stack.enter_context(pool)
        wait_until(lambda: self._pool.get_stats()["total_size"] >= fleet, "llm-sandbox's pool")

    def open(self) -> Place:
        session = SandboxSession(pool=self._pool)
        session.open()
        return Place(SessionSandbox(session))


class Berth(Peer):
    name = "berth"
    rows: ClassVar[Sequence[str]] = _rows_but("cold")
    sudo: ClassVar[bool] = False

    def __init__(self, options: Options, fleet: int, stack: ExitStack) -> None:
        # The peers have no limit on CPU.
        warm = fleet if "warm" in self.rows else 0
        service = serve(options, warm=warm, cpus=2, runtime=self.runtime, sudo=self.sudo)
        _, self._client = stack.enter_context(service)
        self._sandboxes: list[Sandbox] = []

    def open(self) -> Place:
        self._sandboxes.append(sandbox := self._client.sandbox(uuid.uuid4().hex))
        return Place(BerthSandbox(sandbox), "/workspace/bench")

    def settle(self) -> None:
        await_pool(self._client)
        super().settle()

    def containers(self) -> list[str]:
        return [*map(container_of, self._sandboxes)]


class BerthWithNoPool(Berth):
    rows = ("cold",)


class BerthWithSudo(Berth):
    name = "berth-sudo"
    rows = ("cold",)
    sudo = True

    def __init__(self, options: Options, fleet: int, stack: ExitStack) -> None:
        super().__init__(options, fleet, stack)
        # The first use of an image may have to unpack it, which happens once.
        self._client.sandbox("first").run("true")


class BerthUnderGvisor(Berth):
    name = "berth-gvisor"
    runtime = "runsc"


class BerthUnderGvisorWithNoPool(BerthUnderGvisor):
    rows = ("cold",)


CONTESTANTS: tuple[type[Peer], ...] = (
    *(Local, DockerExec, SweRex, LlmSandbox, Berth, BerthWithNoPool, BerthWithSudo),
    *(DockerExecUnderGvisor, BerthUnderGvisor, BerthUnderGvisorWithNoPool),
)
