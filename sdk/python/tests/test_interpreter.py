"""The interpreter, and the calls that came with it, through Berth's own client."""

import asyncio
import itertools

import pytest
from berth_sandbox import AsyncClient, errors
from berth_sandbox.types import CellError, CellResult, FileChange, Output
from conftest import eventually


def test_cells(sandbox):
    assert sandbox.run_code("import sys, time; x = 41").text is None
    cell = sandbox.run_code("print('é'); print('wrong', file=sys.stderr); x + 1", timeout=30)
    assert (cell.text, cell.stdout, cell.stderr, cell.error) == ("42", "é\n", "wrong\n", None)
    late = sandbox.run_code("time.sleep(600)", timeout=0.2)
    assert (late.end.kind, late.error.name) == ("timed_out", "TimeoutError")
    table, plot = sandbox.run_code("import pandas; t = pandas.DataFrame({'a': [x]}); t.plot(); t").results
    assert (table.data, table.png, plot.png[:4]) == ({"a": [41]}, None, b"\x89PNG")

    events = list(sandbox.start_code("print(1); display({'a': 2}); print(3); 1 / 0").events())
    assert [type(event) for event in events] == [Output, CellResult, Output, CellError]
    assert events[1].json == {"a": 2}

    assert sandbox.create_context("other", cwd="/tmp").working_dir == "/tmp"
    assert sandbox.run_code("x", context="other").error.name == "NameError"
    assert [sandbox.delete_context("other"), sandbox.restart_context()] == [True, True]
    assert [(context.name, context.running) for context in sandbox.contexts()] == [("default", False)]


async def test_cancelling_a_call_interrupts_its_cell(service, sandbox):
    async with AsyncClient(service.url, service.token) as client:
        box = await client.get(sandbox.key)
        call = asyncio.create_task(box.run_code("import time; x = 1; open('began', 'w'); time.sleep(600)"))
        await eventually(lambda: sandbox.ls().entries)
        call.cancel()
        await asyncio.wait([call])
        assert (await box.run_code("x")).text == "1"


def test_folders_moves_watches_and_pauses(sandbox):
    assert [sandbox.mkdir("a/b"), sandbox.mkdir("a/b")] == [True, False]
    with sandbox.watch("a") as watch:
        sandbox.move("a/b", "c/d")
        assert watch.read(wait=50).changes == [FileChange(path="b", kind="renamed")]
        assert watch.read().changes == []
    with pytest.raises(errors.NotFoundError):
        watch.read()
    process = sandbox.start("ln -s c/d link; echo $$")
    pid = int(b"".join(piece.data for piece in process.output()))
    assert [info.pid for info in sandbox.processes() if info.id == process.id] == [pid]
    assert sandbox.pause().state == "paused"
    link = sandbox.stat("link", follow_links=False)
    assert (link.kind, link.link_target, link.owner) == ("symlink", "c/d", "sandbox")


def test_output_and_results_keep_their_order(sandbox):
    events = sandbox.start_code("for n in range(200): print(n); display(n)").events()
    kinds = [kind for kind, _ in itertools.groupby(map(type, events))]
    assert kinds == [Output, CellResult] * 200
