"""The jobs that copy one workspace, and what each costs."""

from __future__ import annotations

import os
import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from berth_sandbox import Client, Sandbox

from .. import engine, procfs
from ..commands import in_sandbox, on_host
from ..sampling import MIB, Samples, check
from ..service import Service, await_pool

# 20,000 of these make 1 GiB.
_FILE_BYTES = 53_687
_FILL = """
import os, sys
for n in range(int(sys.argv[1])):
    os.makedirs(f"tree/{n // 100}", exist_ok=True)
    with open(f"tree/{n // 100}/{n}", "wb") as file:
        file.write(os.urandom(int(sys.argv[2])))
"""
_DIGEST = "find tree -type f -print0 | sort -z | xargs -0 -r cat | cksum"


@dataclass
class Cost:
    ms: Samples = field(default_factory=list)
    disk_mib: Samples = field(default_factory=list)
    service_mib: float = 0


class Jobs:
    """Each method does its job once, adds to `costs`, and checks the result after its clock has stopped."""

    def __init__(self, service: Service, client: Client, files: int) -> None:
        self.costs: dict[str, Cost] = {}
        self._service, self._client = service, client
        self._sandbox = client.sandbox("original")
        fill = shlex.join(["python3", "-c", _FILL, str(files), str(_FILE_BYTES)])
        self._digest = in_sandbox(self._sandbox, f"mkdir tree && {fill} && sync && {_DIGEST}")
        self._changes = 0
        self._change()

    def _change(self) -> None:
        self._changes += 1
        in_sandbox(self._sandbox, f"echo {self._changes} > changes")

    def _used_mib(self) -> float:
        # The first round writes into the disks' images, and the second writes those out.
        os.sync()
        os.sync()
        folders = self._service.folder, engine.root_folder()
        one_for_each_disk = {folder.stat().st_dev: folder for folder in folders}
        return sum(shutil.disk_usage(folder).used for folder in one_for_each_disk.values()) / MIB

    @contextmanager
    def _measuring(self, job: str) -> Iterator[None]:
        await_pool(self._client)
        cost, used = self.costs.setdefault(job, Cost()), self._used_mib()
        procfs.reset_peak(self._service.pid)
        began = time.perf_counter()
        yield
        cost.ms.append((time.perf_counter() - began) * 1000)
        cost.service_mib = max(cost.service_mib, procfs.peak_mib(self._service.pid))
        await_pool(self._client)
        cost.disk_mib.append(self._used_mib() - used)

    def _check_files(self, sandbox: Sandbox, changes: int) -> None:
        seen = in_sandbox(sandbox, f"{_DIGEST}; cat changes")
        check(seen == f"{self._digest}{changes}\n", seen)

    def start(self) -> None:
        with self._measuring("start"):
            sandbox = self._client.sandbox("new")
            in_sandbox(sandbox, "true")
        sandbox.destroy()

    def fork(self) -> None:
        with self._measuring("fork"):
            copy = self._sandbox.fork("copy")
            in_sandbox(copy, "true")
        self._check_files(copy, self._changes)
        copy.destroy()

    def wake(self) -> None:
        self._sandbox.stop()
        with self._measuring("wake"):
            in_sandbox(self._sandbox, "true")
        self._check_files(self._sandbox, self._changes)

    def snapshot_and_restore(self) -> None:
        self._change()
        with self._measuring("further snapshot" if "snapshot" in self.costs else "snapshot"):
            snapshot = self._sandbox.snapshot()
        saved = self._changes
        self._change()
        with self._measuring("restore"):
            self._sandbox.restore(snapshot.id)
            in_sandbox(self._sandbox, "true")
        self._check_files(self._sandbox, saved)
        self._change()

    def backup(self) -> None:
        self._change()
        command, place = [str(self._service.binary), "backup"], self._service.folder / "backups"
        with self._measuring("further backup" if "backup" in self.costs else "backup"):
            on_host([*command, "create", place], self._service.env)
        on_host([*command, "verify", place])
