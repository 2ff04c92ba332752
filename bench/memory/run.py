"""Times a search of one user's notes, on SQLite and on Postgres."""

from __future__ import annotations

import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from berth_sandbox import AgentClient

from ..options import Options
from ..report import Report, at_most
from ..sampling import p99, sample, wait_until
from ..service import Service, free_port, is_listening, serve
from .embedder import embedder

# The model is never called.
_CONFIG = """\
model = "ollama:unused"
routes."/memories/" = "store"
embeddings = {{ model = "openai:random", base_url = "{url}" }}
serve.sandbox = false
"""


def run(options: Options, report: Report) -> None:
    with serve(options) as (service, _), embedder() as url:
        (service.folder / "agent.toml").write_text(_CONFIG.format(url=url))
        with report.attempt("SQLite"), _agent_service(service) as agents:
            _measure(options, report, agents, "SQLite")
        with (
            report.attempt("Postgres"),
            _postgres(service) as database,
            _agent_service(service, f"--database={database}") as agents,
        ):
            _measure(options, report, agents, "Postgres")


def _measure(options: Options, report: Report, agents: AgentClient, database: str) -> None:
    usual = options.size(10_000, 100)
    times = []
    for count in (usual // 10, usual):
        user = f"has-{count}"
        began = time.perf_counter()
        agents.write_memory(user, {_path(number): _note(number) for number in range(count)})
        _await_index(agents, user)
        report.figure(f"{database}: storing and indexing {count:,} notes", time.perf_counter() - began, "s")
        samples = _search(options, agents, user, count)
        times.append(median(samples))
    tail = f"99th percentile {p99(samples):.0f} ms"
    report.figure(f"{database}: a search of {usual:,} notes", times[1], "ms", at_most(50), tail)
    report.ratio(f"{database}: relative to a tenth as many", times[1], times[0], "ms", at_most(10))


def _await_index(agents: AgentClient, user: str) -> None:
    wait_until(lambda: agents.search_memory(user, "anything").unsearched_files == 0, "the index", 600)


def _search(options: Options, agents: AgentClient, user: str, count: int) -> list[float]:
    def wanted(turn: int) -> int:
        return turn * 7919 % count

    return sample(
        lambda turn: agents.search_memory(user, _note(wanted(turn))),
        lambda turn, found: found.matches[0].path == _path(wanted(turn)),
        options.seconds,
        least=20,
    )


def _path(number: int) -> str:
    return f"/memories/note-{number}.md"


def _note(number: int) -> str:
    return f"Note {number}: " + "the user said something worth keeping. " * 5 + "That is all."


@contextmanager
def _agent_service(service: Service, *flags: str) -> Iterator[AgentClient]:
    port = free_port()
    command = [str(service.binary), "agent", "serve", "--config=agent.toml", "--data-dir=agents", *flags]
    with (
        _running([*command, f"--listen=127.0.0.1:{port}"], service, signal.SIGTERM),
        AgentClient(f"http://127.0.0.1:{port}", service.token) as agents,
    ):
        wait_until(lambda: is_listening(port), "the agent service")
        yield agents


@contextmanager
def _postgres(service: Service) -> Iterator[str]:
    port = free_port()
    script = Path(__file__).parents[2] / "scripts/pgvector"
    with _running([str(script), str(service.folder / "postgres"), str(port)], service, signal.SIGQUIT):
        wait_until(lambda: "ready to accept" in (service.folder / "log").read_text(), "Postgres")
        yield f"postgres://berth@127.0.0.1:{port}/postgres"


@contextmanager
def _running(command: list[str], service: Service, ending: signal.Signals) -> Iterator[None]:
    with (
        (service.folder / "log").open("ab") as log,
        subprocess.Popen(command, cwd=service.folder, env=service.env, stdout=log, stderr=log) as process,
    ):
        try:
            yield
        finally:
            process.send_signal(ending)
