"""What one sandbox costs the database, the API server and each process, on the test cluster."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from berth_sandbox import Client, Sandbox

from . import procfs
from .report import amount, progress, table

COUNT = 60
IDLE_SECONDS = 60
# An idle Postgres backend reports its counts this late.
REPORT_SECONDS = 11
PROGRAMS = {
    "Both replicas": b"berth\0serve\0",
    "API server": b"/kube-apiserver\0",
    "Both kubelets": b"/kubelet\0",
    "Both containerds": b"containerd\0--config\0",
    "Shims": b"containerd-shim",
    "Guests and relays": b"/.berth/bin/berth-guest\0",
}


class Cluster:
    def __init__(self) -> None:
        self.state = Path(os.environ["BERTH_TEST_CLUSTER"])
        self.token = (self.state / "identity/token").read_text().strip()

    def replicas(self) -> list[Client]:
        selector = "--selector=app.kubernetes.io/name=berth"
        addresses = output("kubectl", "get", "pods", "-n", "berth", selector, "-o", "jsonpath={..podIP}")
        return [Client(f"http://{address}:7420", self.token) for address in addresses.split()]

    def counts(self) -> Counter[str]:
        """Rows changed, bytes of log, and the service's calls to the API server."""
        query = (
            "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del), pg_current_wal_insert_lsn() - '0/0' "
            "FROM pg_stat_user_tables WHERE schemaname = 'berth' AND relname != 'heartbeat'"
        )
        rows, log = output("psql", os.environ["BERTH_TEST_POSTGRES"] + "/postgres", "-XAtc", query).split("|")
        counts = Counter(rows=int(rows), log=int(log))
        for line in (self.state / "log/calls").read_text().splitlines():
            call = json.loads(line)
            what = call.get("objectRef", {})
            counts[f"{call['verb']} {what.get('subresource') or what.get('resource')}"] += 1
        return counts

    def processes(self, mark: bytes) -> Iterator[int]:
        """Only the cluster's, which are in its cgroups or have its folder in their command line."""
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):  # It has ended.
                line, groups = (Path(f"/proc/{pid}/{name}").read_bytes() for name in ("cmdline", "cgroup"))
                if mark in line and (bytes(self.state) in line or b"/berth-n" in groups):
                    yield pid

    def use(self) -> dict[str, tuple[float, float]]:
        """Each program's private memory in MiB, and its processor time."""
        used = {}
        for name, mark in PROGRAMS.items():
            pids = list(self.processes(mark))
            memory = sum(procfs.mib(f"/proc/{pid}/status", "RssAnon") for pid in pids)
            used[name] = (memory, sum(map(procfs.cpu_seconds, pids)))
        return used

    def links(self) -> int:
        return len(list(self.processes(b"berth-guest\0link")))


def output(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def each(work: Callable[[int], object], count: int = COUNT, at_once: int = 6) -> float:
    """Returns the median time of one."""

    def timed(index: int) -> float:
        began = time.perf_counter()
        work(index)
        return time.perf_counter() - began

    with ThreadPoolExecutor(at_once) as pool:
        return statistics.median(pool.map(timed, range(count)))


def echo(sandbox: Sandbox) -> None:
    if (text := sandbox.run("echo 1").text) != "1\n":
        raise AssertionError(f"the command gave {text!r}")


def main() -> None:
    cluster = Cluster()
    clients, kept, visited = cluster.replicas(), dict[int, Sandbox](), dict[int, Sandbox]()
    rows: list[list[str]] = []

    def step(name: str, work: Callable[[], float | None], count: int = COUNT) -> None:
        progress(name)
        before, links = cluster.counts(), cluster.links()
        median = work()
        links = cluster.links() - links
        time.sleep(REPORT_SECONDS)
        spent = cluster.counts() - before
        writes, log = spent.pop("rows", 0) / count, spent.pop("log", 0) / count / 1024
        calls = ", ".join(f"{amount(n / count)} {call}" for call, n in spent.items() if n / count >= 0.05)
        took = "" if median is None else amount(median * 1000, "ms")
        rows.append([name, took, amount(writes), amount(log, "KiB"), calls, amount(links / count)])

    def idle() -> None:
        before = cluster.use()
        time.sleep(IDLE_SECONDS - REPORT_SECONDS)
        busy.append(
            {
                name: (now[1] - before[name][1]) / (IDLE_SECONDS - REPORT_SECONDS)
                for name, now in cluster.use().items()
            }
        )

    busy: list[dict[str, float]] = []
    idle()
    empty = cluster.use()
    step("Create", lambda: each(lambda n: kept.update({n: clients[n % 2].sandbox(f"user-{n}")})))
    step("Command", lambda: each(lambda n: echo(kept[n % COUNT]), 10 * COUNT, 1), 10 * COUNT)
    step("A minute idle", idle)
    full = cluster.use()
    step(
        "First call to the other replica",
        lambda: each(lambda n: visited.update({n: clients[1 - n % 2].sandbox(f"user-{n}")})),
    )

    progress("Changes a second")
    began = time.perf_counter()
    each(lambda n: kept[n % COUNT].set_labels({"round": str(n)}), 20 * COUNT, 16)
    rate = 20 * COUNT / (time.perf_counter() - began)
    time.sleep(REPORT_SECONDS)
    step("Stop", lambda: each(lambda n: kept[n].stop()))
    step("Wake, with a command", lambda: each(lambda n: echo(kept[n])))
    step("Destroy", lambda: each(lambda n: visited[n].destroy()))

    print(
        table(["For one sandbox", "Median", "Rows written", "Log", "API calls", "New links"], rows),
        end="\n\n",
    )
    costs = [
        [
            name,
            amount((full[name][0] - empty[name][0]) / COUNT, "MiB"),
            amount((busy[1][name] - busy[0][name]) / COUNT * 1000, "millicores"),
        ]
        for name in PROGRAMS
    ]
    print(table(["For one idle sandbox", "Memory", "Processor"], costs), end="\n\n")
    print(f"Changes to sandboxes, 16 at once through both replicas: {amount(rate)} a second")


if __name__ == "__main__":
    main()
