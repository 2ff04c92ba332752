"""Runs each job under both runtimes, checks what it prints, and compares the times."""

from __future__ import annotations

from contextlib import ExitStack
from statistics import median

from berth_sandbox import Sandbox

from .. import engine
from ..options import Options
from ..report import Report, amount, table
from ..sampling import sample
from ..service import serve

# Each job's script, and what it must print.
_JOBS = {
    "Python: start": ("python -c 'print(1)'", "1"),
    "Python: arithmetic": ("python -c 'print(sum(n * n % 7 for n in range(7_000_000)))'", "14000000"),
    "pandas: a workbook, there and back": (
        (
            "python -c \"import pandas as p; p.DataFrame({'a': range(999)}).to_excel('t.xlsx'); "
            "print(p.read_excel('t.xlsx').a.sum())\""
        ),
        "498501",
    ),
    "matplotlib: a chart": (
        "python -c \"import matplotlib.pyplot as p; p.plot([1, 3]); p.savefig('t.png')\"; head -c 4 t.png | tail -c 3",
        "PNG",
    ),
    "multiprocessing: a pool of four": (
        "python -c 'import multiprocessing as m; print(sum(m.Pool(4).map(abs, range(1000))))'",
        "499500",
    ),
    "SQLite: 200 transactions": (
        (
            "python -c \"import sqlite3; d = sqlite3.connect('t.db', isolation_level=None); d.execute('create table t(n)'); "
            "[d.execute('insert into t values (1)') for _ in range(200)]; print(*next(d.execute('select sum(n) from t')))\""
        ),
        "200",
    ),
    "A virtual environment with pip": ("python -m venv v && v/bin/pip --version | cut -c 1-3", "pip"),
    "git: commit 500 files": (
        (
            "git init -q . && seq 500 | split -l 1 -a 3 && git add . && "
            "git -c user.name=a -c user.email=a@berth.test commit -qm a && git ls-files | wc -l"
        ),
        "500",
    ),
    "A web server and curl": (
        (
            "echo hi > page; python -m http.server 8000 >/dev/null 2>&1 & "
            "until curl -s 127.0.0.1:8000/page; do sleep 0.01; done; kill $!; wait"
        ),
        "hi",
    ),
    "Shell: start 200 programs": ("for n in $(seq 200); do /bin/echo $n; done | wc -l", "200"),
}


def run(options: Options, report: Report) -> None:
    if not engine.has_gvisor():
        report.note("This engine has no gVisor; `--second-engine` starts one that has.")
        return
    rows = []
    with ExitStack() as stack:
        clients = [stack.enter_context(serve(options, runtime=runtime))[1] for runtime in ("runc", "runsc")]
        sandboxes = [client.sandbox("programs") for client in clients]
        for name, (script, answer) in _JOBS.items():
            with report.attempt(name):
                runc, gvisor = (_time(sandbox, script, answer, options) for sandbox in sandboxes)
                rows.append([name, amount(runc), amount(gvisor), amount(gvisor / runc, "×")])
    report.note(table(["Job", "runc, ms", "gVisor, ms", "Times as long"], rows))


def _time(sandbox: Sandbox, script: str, answer: str, options: Options) -> float:
    samples = sample(
        lambda _: sandbox.run(f'cd "$(mktemp -d -p .)"; {script}', timeout=300),
        lambda _, result: result.text.strip() == answer,
        seconds=0,
        least=options.size(3, 1),
    )
    return median(samples)
