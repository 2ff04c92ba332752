"""What the standard suite leaves out, by both kinds of method, in a BusyBox image with no Python."""

import asyncio
import base64
import random

import pytest
from berth_sandbox.deepagents import BerthSandbox
from conftest import sleepers, until
from deepagents.backends.sandbox import BaseSandbox


class ByAsync:
    def __init__(self, backend):
        self.backend = backend

    def __getattr__(self, name):
        return lambda *args, **kwargs: asyncio.run(getattr(self.backend, f"a{name}")(*args, **kwargs))


@pytest.fixture(params=["sync", "async"])
def backend(request, client):
    with client.throwaway(template="busybox") as sandbox:
        assert sandbox.run("which python python3").stdout == b""
        yield BerthSandbox(sandbox) if request.param == "sync" else ByAsync(BerthSandbox(sandbox))


def test_no_operation_is_inherited():
    operations = [name for name, value in vars(BaseSandbox).items() if callable(value) and name[0] != "_"]
    assert len(operations) > 15
    assert [name for name in operations if getattr(BerthSandbox, name) is getattr(BaseSandbox, name)] == []


def test_files(backend):
    path = "/workspace/Q1 report;touch SIDE/{a}.txt"
    assert backend.write(path, "k=1\r\nm=2\r\nplum\r\nplum\r\n").path == path
    assert backend.ls("/workspace").entries == [{"path": "/workspace/Q1 report;touch SIDE", "is_dir": True}]
    page = backend.read(path, 1, 2)
    assert (
        page.file_data["content"],
        page.start_line,
        page.end_line,
        page.total_lines,
        page.next_offset,
    ) == ("m=2\nplum", 2, 3, 4, 3)
    assert backend.read(path, limit=0).no_lines_requested
    assert backend.edit(path, "k=1\nm=2", "k=3\nm=4").occurrences == 1
    assert backend.download_files([path])[0].content == b"k=3\r\nm=4\r\nplum\r\nplum\r\n"
    assert [
        match["path"] for match in backend.glob("*.txt").matches + backend.glob("/workspace/*/*.txt").matches
    ] == [path] * 2
    found = [backend.grep("plum", max_count=count) for count in (None, 2, 1, 0)]
    assert [(len(one.matches), one.truncated) for one in found] == [
        (2, False),
        (2, False),
        (1, True),
        (0, True),
    ]
    assert found[2].matches == [{"path": path, "line": 3, "text": "plum"}]

    data = random.Random(1).randbytes(3 << 20)
    uploads = [
        ("/workspace/a.png", data[:99]),
        ("relative", b""),
        ("/bin/x", b""),
        ("/workspace", b""),
        ("/tmp/big", data),
    ]
    assert [one.error for one in backend.upload_files(uploads)] == [
        None,
        "invalid_path",
        "permission_denied",
        "is_directory",
        None,
    ]
    assert base64.b64decode(backend.read("/workspace/a.png").file_data["content"]) == data[:99]
    assert [one.error or one.content for one in backend.download_files(["/absent", "/tmp/big"])] == [
        "file_not_found",
        data,
    ]
    assert backend.delete("/workspace/Q1 report;touch SIDE").error is None
    assert backend.read(path).error == f"File '{path}': file_not_found"


def test_failures_are_results(backend):
    backend.write("/workspace/f", "a a\n")
    failures = [
        (backend.ls("/workspace/f"), "not_a_directory"),
        (backend.read("/workspace/f", 5), "Line offset 5 exceeds file length (1 lines)"),
        (backend.read("/workspace"), "not_a_file"),
        (backend.write("/etc/f", ""), "/workspace"),
        (backend.write("/workspace/f", "\ud800"), "surrogate"),
        (backend.write("/workspace/big", "x" * (70 << 20)), "disk limit"),
        (backend.edit("/workspace/f", "", "b"), "old_string cannot be empty"),
        (backend.edit("/workspace/f", "a", "b"), "appears multiple times"),
        (backend.delete("/workspace/absent"), "'/workspace/absent' not found"),
        (backend.glob("../*"), "invalid_pattern"),
        (backend.grep("a", "/absent"), "path_not_found"),
    ]
    assert [(result, words) for result, words in failures if words not in result.error] == []
    assert "NUL" in backend.execute("echo \0").output


def test_execute(backend):
    result = backend.execute("echo out; echo err >&2; printf '\\377'; exit 3")
    assert (result.output, result.exit_code, result.truncated) == ("out\nerr\n\ufffd", 3, False)
    result = backend.execute("echo kept; sleep 600", timeout=1)
    assert (result.exit_code, result.output.startswith("kept\n"), "timed out" in result.output) == (
        124,
        True,
        True,
    )
    assert backend.execute("seq 1000000").truncated

    offload = lambda command, **more: backend.execute_with_offload(
        command, "/large_tool_results/r", max_inline_bytes=99, **more
    )
    small, large = offload("seq 3"), offload("seq 1000000; exit 2")
    assert (small.offloaded, small.response.output) == (False, "1\n2\n3\n")
    assert (large.offloaded, large.response.exit_code, large.response.truncated) == (True, 2, False)
    assert (
        large.response.output
        == "1\n2\n3\n4\n5\n[... 6888850 bytes left out ...]\n999996\n999997\n999998\n999999\n1000000\n"
    )
    assert backend.execute("seq 1000000 | cmp - /large_tool_results/r").exit_code == 0
    assert offload("seq 1000000", max_capture_bytes=1000).response.truncated
    assert offload("head -c 11000000 /dev/zero").response.truncated
    assert backend.execute("wc -c < /large_tool_results/r").output.strip() == str(10 << 20)
    unwritable = backend.execute_with_offload("seq 100", "/bin/r", max_inline_bytes=99)
    assert not unwritable.offloaded and "99\n100\n" in unwritable.response.output


async def test_a_cancelled_execute_is_killed(sandbox):
    task = asyncio.create_task(BerthSandbox(sandbox).aexecute("setsid sleep 600 & sleep 600"))
    await asyncio.to_thread(until, lambda: sleepers(sandbox) == 2)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert sleepers(sandbox) == 0
