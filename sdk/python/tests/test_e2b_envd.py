"""E2B's SDK runs commands and works on files. Each test runs with its two classes."""

import io
import random
import urllib.error
import urllib.request

import e2b
import pytest
from conftest import done, eventually

pytestmark = pytest.mark.usefixtures("e2b_variables")


@pytest.fixture(scope="module")
def shared(e2b_variables):
    with e2b.Sandbox.create(timeout=3600) as box:
        yield box


@pytest.fixture(params=["Sandbox", "AsyncSandbox"])
async def box(request, shared):
    shared.commands.run("rm -rf ~/*")
    return await done(getattr(e2b, request.param).connect(shared.sandbox_id))


@pytest.mark.core
async def test_a_command_streams_and_fails(box):
    seen = []
    script = "echo $FRUIT é; pwd; echo wrong >&2"
    result = await done(box.commands.run(script, envs={"FRUIT": "plum"}, cwd="/tmp", on_stdout=seen.append))
    assert (result.stdout, result.stderr, result.exit_code) == ("plum é\n/tmp\n", "wrong\n", 0)
    assert "".join(seen) == result.stdout
    assert (await done(box.commands.run("seq 1000000"))).stdout == "".join(f"{n + 1}\n" for n in range(10**6))
    with pytest.raises(e2b.CommandExitException) as failure:
        await done(box.commands.run("exit 3"))
    assert failure.value.exit_code == 3
    with pytest.raises(e2b.InvalidArgumentException):
        await done(box.commands.run("true", cwd="/nowhere"))


@pytest.mark.core
async def test_a_timeout_kills_the_command(box, shared):
    with pytest.raises(e2b.TimeoutException):
        await done(box.commands.run("sleep 601", timeout=1))
    await eventually(lambda: shared.commands.run("pgrep -cx sleep || true").stdout == "0\n")


@pytest.mark.core
async def test_a_background_command_has_input_a_real_pid_and_signals(box):
    process = await done(box.commands.run("read word; echo $word $$", background=True, stdin=True))
    assert [each.pid for each in await done(box.commands.list())] == [process.pid]
    await done(box.commands.send_stdin(process.pid, "plum\n"))
    assert (await done(process.wait())).stdout == f"plum {process.pid}\n"

    sleeper = await done(box.commands.run("sleep 600", background=True))
    assert await done(box.commands.kill(sleeper.pid))
    with pytest.raises(e2b.CommandExitException):
        await done(sleeper.wait())
    assert not await done(box.commands.kill(sleeper.pid))


async def test_a_command_outlives_its_reader(box):
    first = await done(box.commands.run("wc -c", background=True, stdin=True))
    await done(first.disconnect())
    second = await done(box.commands.connect(first.pid))
    await done(box.commands.send_stdin(first.pid, "12345"))
    await done(box.commands.close_stdin(first.pid))
    assert (await done(second.wait())).stdout == "5\n"


@pytest.mark.core
async def test_a_terminal_resizes(box):
    screen = []
    is_async = isinstance(box, e2b.AsyncSandbox)
    reader = {"on_data": screen.append} if is_async else {}
    terminal = await done(box.pty.create(e2b.PtySize(rows=11, cols=22), **reader))
    await done(box.pty.resize(terminal.pid, e2b.PtySize(rows=33, cols=144)))
    await done(box.pty.send_stdin(terminal.pid, b"stty size; exit\n"))
    await done(terminal.wait() if is_async else terminal.wait(on_pty=screen.append))
    assert b"33 144\r\n" in b"".join(screen)


@pytest.mark.core
async def test_files(box):
    files, noise = box.files, random.Random(1).randbytes(3 << 20)
    assert (await done(files.write("a b/é+%.txt", "text"))).path == "/home/user/a b/é+%.txt"
    await done(files.write("~/noise", io.BytesIO(noise)))
    await done(files.write_files([{"path": "d/one", "data": "1"}, {"path": "d/e/二", "data": b""}]))
    assert await done(files.read("a b/é+%.txt")) == "text"
    assert await done(files.read("noise", format="bytes")) == noise
    assert [entry.path for entry in await done(files.list("d", depth=2))] == [
        f"/home/user/d/{name}" for name in ("e", "e/二", "one")
    ]
    assert [await done(files.make_dir("new/inner")) for _ in range(2)] == [True, False]
    assert (await done(files.rename("d/one", "new/other/two"))).name == "two"
    await done(box.commands.run("ln -s new/other/two link"))
    info = await done(files.get_info("new/other/two"))
    assert (info.size, info.owner, info.permissions, info.type) == (
        1,
        "user",
        "-rw-r--r--",
        e2b.FileType.FILE,
    )
    assert (await done(files.get_info("link"))).symlink_target == "/home/user/new/other/two"
    await done(files.remove("new"))
    assert not await done(files.exists("new"))
    with pytest.raises(e2b.NotFoundException):
        await done(files.read("missing"))


async def test_a_compressed_upload(box):
    await done(box.files.write("packed", "plum" * 100_000, gzip=True))
    assert await done(box.files.read("packed", gzip=True)) == "plum" * 100_000


@pytest.mark.core
async def test_a_watch_sees_changes_below_it(box):
    events = []
    is_async = isinstance(box, e2b.AsyncSandbox)
    await done(box.files.make_dir("watched/inner"))
    watch = await done(box.files.watch_dir("watched", *[events.append] * is_async, recursive=True))
    await done(box.files.write("watched/inner/made", "text"))
    await done(box.commands.run("echo more >> watched/inner/made; rm watched/inner/made"))

    def kinds():
        events.extend([] if is_async else watch.get_new_events())
        assert {event.name for event in events} <= {"inner/made"}
        return {event.type.value for event in events}

    await eventually(lambda: kinds() >= {"create", "write", "remove"})
    await done(watch.stop())


@pytest.mark.core
def test_signed_urls_need_no_header(shared):
    def fetch(url, data=None, **headers):
        request = urllib.request.Request(url, data, {"Content-Type": "application/octet-stream", **headers})
        try:
            with urllib.request.urlopen(request) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            return error.code

    fetch(shared.upload_url("signed"), b"content")
    url = shared.download_url("signed", use_signature_expiration=600)
    assert fetch(url) == b"content"
    assert fetch(url.replace("path=signed", "path=.bashrc")) == 401
    # The header names root, whom the signature does not cover.
    assert fetch(url, Authorization="Basic cm9vdDo=") == b"content"
    assert fetch(url, b"replaced") == 401
    assert fetch(shared.download_url("signed", use_signature_expiration=-5)) == 401
