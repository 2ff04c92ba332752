"""What the client waits out, what it refuses, and when it says that a call may have run."""

import io
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from berth_sandbox import Client, Quota, errors
from berth_sandbox.deepagents import BerthSandbox, PerUserSandbox
from conftest import until
from langchain_core.runnables import RunnableLambda


@pytest.fixture
def tenant(service, client):
    """A client of the tenant "limited", whose quota a test may change."""
    with Client(service.url, client.create_token(tenant="limited")[1]) as tenant:
        yield tenant
        client.set_quota("limited", unlimited=["requests_per_second"])
        for info in tenant.sandboxes():
            tenant.get(info.key).destroy()
    client.delete_tenant("limited")


def test_a_refusal_of_a_retry_does_not_deny_the_first_attempt(service, client, tenant):
    sandbox = tenant.sandbox("ada", template="busybox")
    backend = BerthSandbox(sandbox)
    with ThreadPoolExecutor() as threads:
        plain = threads.submit(sandbox.run, "touch one; sleep 600")
        for_a_model = threads.submit(backend.execute, "touch two; sleep 600")
        until(lambda: len(sandbox.glob("???").entries) == 2)
        client.set_quota("limited", Quota(requests_per_second=0))
        service.restart()
        assert (plain.exception().reason, plain.exception().may_have_run) == ("quota_exceeded", True)
        assert "may have run" in for_a_model.result().output
    with pytest.raises(errors.QuotaError) as refusal:
        sandbox.run("true")
    assert not refusal.value.may_have_run and "may have run" not in backend.execute("true").output


def test_a_command_is_not_repeated_in_a_new_sandbox_after_a_cut(service, tenant):
    sandbox = tenant.sandbox("ada", template="busybox")
    backend = PerUserSandbox(tenant, template="busybox")
    transport = backend._inner._connection.transport
    pause = transport.sleep

    async def destroy_and_pause(seconds):
        transport.sleep = pause
        sandbox.destroy()

    transport.sleep = destroy_and_pause
    with ThreadPoolExecutor() as threads:
        config = {"configurable": {"user_id": "ada"}}
        running = threads.submit(RunnableLambda(backend.execute).invoke, "touch begun; sleep 20", config)
        until(lambda: sandbox.glob("begun").entries)
        service.restart()
        assert "may have run" in running.result().output
    assert tenant.sandboxes() == []


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def test_uploads_downloads_and_signals_wait_out_a_rate_limit(client, tenant):
    sandbox = tenant.sandbox("ada", template="busybox")
    process = sandbox.start("sleep 600")
    client.set_quota("limited", Quota(requests_per_second=4))

    def round_trip(seed):
        data = random.Random(seed).randbytes(2 << 20)
        sandbox.upload(str(seed), Pipe(data) if seed % 3 else io.BytesIO(data))
        process.signal(signal.SIGCONT)
        return sandbox.download(str(seed)) == data

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(round_trip, range(8)))


def test_a_sparse_file_fills_neither_memory_nor_disk(client, tmp_path):
    with client.throwaway(template="busybox") as sandbox:
        sandbox.run("truncate -s 100G hole; mkdir tree; truncate -s 9M tree/a tree/b")
        downloads = [
            lambda: sandbox.download("hole"),
            lambda: sandbox.download_to("hole", tmp_path / "hole"),
            lambda: sandbox.download_tree("tree", tmp_path / "tree", max_bytes=10 << 20),
        ]
        for download in downloads:
            with pytest.raises(errors.InvalidRequestError, match="max_bytes"):
                download()
        assert list(tmp_path.iterdir()) == []


def test_deep_agents_get_no_partial_listing_as_a_whole_one(client):
    with client.throwaway(template="busybox") as sandbox:
        sandbox.run("mkdir /dev/shm/many; cd /dev/shm/many; seq 10001 | xargs touch")
        assert "over 10000 entries" in BerthSandbox(sandbox).ls("/dev/shm/many").error
