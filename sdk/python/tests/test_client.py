import asyncio
import hashlib
import io
import random
import re
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import berth_sandbox
import pytest
from berth_sandbox import AsyncClient, Client, Limits, Quota, _streams, _transport, errors
from berth_sandbox._connection import _REASONS
from conftest import Service, sleepers, until


def test_the_whole_api_is_covered():
    source = "".join(path.read_text() for path in Path(berth_sandbox.__file__).parent.glob("*.py"))
    # Only `berth backup` reads what these send.
    only_for_backups = {"ExportDatabase", "ExportFiles", "ExportThreads"}
    assert _transport.METHODS.keys() - set(re.findall(r'"([A-Z]\w+)"', source)) == only_for_backups
    assert set(_REASONS.values()) - errors._BY_REASON.keys() == {None}
    for name in ("Client", "Sandbox", "Process", "AgentClient"):
        sync, twin = (
            {n for n in dir(getattr(berth_sandbox, kind)) if n[0] != "_"} for kind in (name, f"Async{name}")
        )
        assert sync - {"end"} == twin


def test_commands(sandbox):
    result = sandbox.run("cat; printf $A >&2; pwd; exit 7", input=b"p\0q", env={"A": "a"}, cwd="/tmp")
    assert (result.stdout, result.stderr, result.exit_code) == (b"p\0q/tmp\n", b"a", 7)
    assert sandbox.run(["sleep", "600"], timeout=timedelta(milliseconds=50)).end.kind == "timed_out"
    assert re.fullmatch(
        r"1\n2\n\n\[\.\.\. \d+ bytes left out \.\.\.\]\n999\n",
        sandbox.run("seq 999", max_output_bytes=8).text,
    )
    with sandbox.start("trap 'exit 5' USR1; cat; sleep 600 & wait", stdin=True) as process:
        process.write("漢", close=True)
        assert next(process.output()).data.decode() == "漢"
        until(lambda: sleepers(sandbox))
        process.signal(signal.SIGUSR1)
        assert process.wait().exit_code == 5
    with sandbox.start("sleep 600") as process:
        pass
    assert sandbox.processes()[-1].end.kind == "cancelled"
    with ThreadPoolExecutor(8) as threads:
        assert [*threads.map(lambda n: int(sandbox.run(f"echo {n}").text), range(100))] == [*range(100)]


def test_errors_name_the_cause(service, client, sandbox):
    failures = [
        (lambda: sandbox.read("absent"), FileNotFoundError, "absent"),
        (lambda: sandbox.run(["absent"]), errors.ProcessError, "absent"),
        (lambda: sandbox.run("true", timeot=1), TypeError, "timeout"),
        (lambda: sandbox.upload("f", "text"), TypeError, "pathlib"),
        (lambda: sandbox.upload("f", Path("/absent")), FileNotFoundError, "/absent"),
        (lambda: client.sandbox(""), errors.InvalidRequestError, "key"),
        (lambda: client.get("nobody"), errors.SandboxNotFoundError, "nobody"),
        (lambda: Client(service.url, "wrong").sandboxes(), errors.UnauthenticatedError, "token"),
        (lambda: Client("localhost:1", "token"), errors.ConfigError, "http://"),
    ]
    for fail, kind, words in failures:
        with pytest.raises(kind, match=words):
            fail()
    assert sandbox.ls().entries == []


def test_files_trees_and_snapshots(client, sandbox, tmp_path):
    data, tree = random.Random(1).randbytes(5 << 20), tmp_path / "tree"
    (tree / "sub").mkdir(parents=True)
    (tree / "sub/李").write_bytes(data)
    (tree / "sub/李").chmod(0o755)
    (tree / "link").symlink_to("/etc/passwd")
    sandbox.upload_tree("tree", tree)
    snapshot = sandbox.snapshot("first")
    sandbox.delete("tree")
    client.export_snapshot(snapshot.id, tmp_path / "export.tar")
    imported = client.import_snapshot(tmp_path / "export.tar", key=sandbox.key)
    assert (
        client.snapshots(sandbox.key) == [client.snapshot(snapshot.id), imported]
        and imported.sha256 == snapshot.sha256
    )
    sandbox.restore(imported.id)
    client.delete_snapshot(imported.id)
    copy, further = sandbox.fork_many(["copy", "further"])
    assert (copy.key, further.key, further.download("tree/sub/李")) == ("copy", "further", data)
    further.destroy()
    copy.download_tree("tree", back := tmp_path / "back")
    copy.destroy()
    assert ((back / "sub/李").read_bytes(), (back / "sub/李").stat().st_mode & 0o777) == (data, 0o755)
    assert (back / "link").readlink() == Path("/etc/passwd")

    assert sandbox.upload("f", io.BytesIO(b"red blue"), mode=0o600) == 8
    assert (sandbox.edit("f", "red", "R"), sandbox.read("f").text, sandbox.stat("f").mode) == (
        1,
        "R blue",
        0o600,
    )
    assert [entry.path for entry in sandbox.glob("f").entries] == ["/workspace/f"]
    sandbox.download_to("f", tmp_path / "f")
    with pytest.raises(errors.FileMissingError):
        sandbox.download_to("absent", tmp_path / "f")
    assert (tmp_path / "f").read_text() == "R blue" and not [*tmp_path.glob(".berth*")]


@pytest.mark.parametrize(
    "members",
    [
        [("../out", tarfile.REGTYPE, "")],
        [("../out", tarfile.SYMTYPE, "x")],
        [("up", tarfile.SYMTYPE, ".."), ("up/out", tarfile.SYMTYPE, "x")],
        [("hard", tarfile.LNKTYPE, "../neighbour")],
    ],
)
def test_a_tar_cannot_reach_outside_its_folder(tmp_path, members):
    (tmp_path / "neighbour").touch()
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
    with pytest.raises(errors.InvalidRequestError):
        _streams.unpack(file, tmp_path / "into")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["into", "neighbour"]


def test_tenants_and_monitoring(service, client):
    assert client.set_quota("acme", Quota(commands=0, requests_per_second=20)).quota.commands == 0
    token, secret = client.create_token(tenant="acme", expires_after=3600)
    acme = Client(service.url, secret)
    with acme.throwaway(labels={"a": "b"}, limits=Limits(pids=32), lifetime=600) as sandbox:
        with pytest.raises(errors.QuotaError) as refusal:
            sandbox.run("true")
        assert refusal.value.retry_after == 1
        assert (
            sandbox.set_labels({"a": None, "c": "d"}).labels == {"c": "d"}
            and sandbox.renew().expires_at is None
        )
        sandbox.keep_awake(60)
        sandbox.stop()
        assert (sandbox.usage().sandbox.limits.pids, sandbox.info().stop_cause, acme.usage().sandboxes) == (
            32,
            "requested",
            1,
        )
    assert [acme.who_am_i() for _ in range(40)] == [token] * 40
    assert [event.state for event in acme.events(follow=False)][-2:] == ["destroying", "destroyed"]
    assert [record.outcome for record in acme.audit(action="command", since=token.created_at)] == [
        "failed: quota exceeded"
    ]
    assert (
        client.expire_token(token.id, 60).expires_at < token.expires_at
        and client.revoke_token(token.id) in client.tokens()
    )
    client.delete_tenant("acme")
    assert [tenant.name for tenant in client.tenants()] == [
        "default"
    ] and "berth_sandboxes" in client.metrics()
    assert (client.recover(dry_run=True).found, client.templates()[0].name) == ([], "busybox")


def test_a_restart_loses_and_repeats_nothing(service, sandbox):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            sandbox.run, "echo t >> tally; until [ -e go ]; do sleep 0.02; done; cat tally"
        )
        until(lambda: sandbox.glob("tally").entries)
        expected = sandbox.run("seq 3000000 | tee big | sha256sum").text[:64]
        for stream in ((piece.data for piece in sandbox.start("cat big").output()), sandbox.chunks("big")):
            digest = hashlib.sha256(next(stream))
            service.restart()
            for data in stream:
                digest.update(data)
            assert digest.hexdigest() == expected
        sandbox.write("go", "")
        assert running.result().text == "t\n"


async def test_asyncio_resumes_too_and_a_cancelled_throwaway_is_destroyed(service, client):
    async def work(ready):
        async with (
            AsyncClient(service.url, service.token) as own,
            own.throwaway(labels={"test": "aio"}) as sandbox,
        ):
            process = await sandbox.start("seq 1000000")
            received = bytearray()
            async for piece in process.output():
                if not received:
                    await asyncio.to_thread(service.restart)
                received += piece.data
            assert received.split() == [b"%d" % n for n in range(1, 1_000_001)] and process.end.exit_code == 0
            ready.set()
            await sandbox.run("sleep 600")

    task = asyncio.create_task(work(ready := asyncio.Event()))
    await asyncio.wait([task, asyncio.create_task(ready.wait())], return_when=asyncio.FIRST_COMPLETED)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert client.sandboxes({"test": "aio"}) == []


def test_ctrl_c_kills_the_command(service, sandbox):
    script = f"from berth_sandbox import Client; Client().get({sandbox.key!r}).run('sleep 600')"
    with subprocess.Popen([sys.executable, "-c", script], env=service.env, stderr=subprocess.PIPE) as program:
        until(lambda: sleepers(sandbox))
        program.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in program.communicate()[1]
    assert sleepers(sandbox) == 0


def test_a_chosen_image_is_changed_as_root_and_forked(client):
    with pytest.raises(errors.ForbiddenError, match="berth-test-"):
        client.pull_image("other", template="task")
    client.pull_image("berth-test-busybox", template="task")
    box = client.sandbox("task", template="task", image="berth-test-busybox")
    box.write("/etc/fruit", "plum", user="root")
    box.edit("/etc/fruit", "plum", "pear", user="root")
    fork = box.fork("trial")
    assert fork.run("id -u; cat /etc/fruit", user="root").text == "0\npear"
    assert fork.info().image == "berth-test-busybox"
    fork.destroy()
    box.destroy()


def test_mutual_tls(tmp_path, monkeypatch):
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(request.split() + extensions, cwd=tmp_path, check=True, capture_output=True)
    service = Service(tmp_path, '[tls]\ncert = "cert.pem"\nkey = "key.pem"\nclient_ca = "cert.pem"')
    try:
        cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
        assert (
            Client(service.url, service.token, ca_file=cert, cert_file=cert, key_file=key).who_am_i().role
            == "admin"
        )
        with pytest.raises(errors.UnavailableError, match="TLS"):
            Client(service.url, service.token, ca_file=cert).who_am_i()
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert Client(service.url, service.token, cert_file=cert, key_file=key).who_am_i().role == "admin"
    finally:
        service.close()
