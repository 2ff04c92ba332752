"""Times a cell against a command, and E2B's SDK against Berth's own client."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable
from statistics import median

import e2b
from berth_sandbox import Sandbox

from .. import procfs
from ..options import Options
from ..report import Report, at_most
from ..sampling import MIB, check, sample
from ..service import Service, serve

ROUNDS = 10


def run(options: Options, report: Report) -> None:
    with serve(options, disk="4GiB") as (service, client):
        with report.attempt("cells"):
            _cells(options, report, client.sandbox("cells"))
        box = _e2b_sandbox(service)
        (key,) = (info.key for info in client.sandboxes() if info.id == box.sandbox_id)
        with report.attempt("commands through E2B's SDK"):
            _commands(options, report, box, client.get(key))
        with report.attempt("an upload through E2B's SDK"):
            _upload(options, report, box, service)


def _in_turns(options: Options, *steps: Callable[[], bool]) -> list[float]:
    """Returns the median milliseconds of each step. They take turns, so that a noisy moment falls on all."""
    samples: list[list[float]] = [[] for _ in steps]
    for _ in range(ROUNDS):
        for step, own in zip(steps, samples, strict=True):
            own += _sample(step, options.seconds / ROUNDS)
    return [*map(median, samples)]


def _sample(step: Callable[[], bool], seconds: float) -> list[float]:
    return sample(lambda _: step(), lambda _, is_right: is_right, seconds)


def _cells(options: Options, report: Report, sandbox: Sandbox) -> None:
    began = time.perf_counter()
    has_ipython = sandbox.run_code("x = 41; 'get_ipython' in dir()").text == "True"
    report.figure("The first cell", (time.perf_counter() - began) * 1000, "ms")
    cell, command = _in_turns(
        options, lambda: sandbox.run_code("x + 1").text == "42", lambda: sandbox.run("true").exit_code == 0
    )
    name = f"A cell {'with' if has_ipython else 'without'} IPython, relative to `true`"
    report.ratio(name, cell, command, "ms", at_most(1))


def _e2b_sandbox(service: Service) -> e2b.Sandbox:
    for name in [name for name in os.environ if name.startswith("E2B_")]:
        del os.environ[name]
    # With any of these missing, the SDK would call E2B's hosted service.
    os.environ["E2B_API_URL"] = os.environ["E2B_SANDBOX_URL"] = service.url
    os.environ["E2B_DOMAIN"] = f"localhost:{service.url.rpartition(':')[2]}"
    return e2b.Sandbox.create(api_key=f"e2b_{service.token.encode().hex()}", timeout=3600)


def _commands(options: Options, report: Report, box: e2b.Sandbox, same: Sandbox) -> None:
    theirs, own = _in_turns(
        options,
        lambda: box.commands.run("true").exit_code == 0,
        lambda: same.run(["/bin/bash", "-l", "-c", "true"]).exit_code == 0,
    )
    report.ratio("A command through E2B's SDK, relative to Berth's client", theirs, own, "ms", at_most(2))


def _upload(options: Options, report: Report, box: e2b.Sandbox, service: Service) -> None:
    size = options.size(1024, 16) * MIB
    with tempfile.TemporaryFile(dir=service.folder) as file:
        for _ in range(size // MIB):
            file.write(os.urandom(MIB))
        file.seek(0)
        procfs.reset_peak(service.pid)
        began = time.perf_counter()
        box.files.write("large", file, request_timeout=600)
    report.figure(f"An upload of {size // MIB} MiB through E2B's SDK", time.perf_counter() - began, "s")
    report.figure("The service's peak memory meanwhile", procfs.peak_mib(service.pid), "MiB", at_most(100))
    stored = box.files.get_info("large").size
    check(stored == size, stored)
