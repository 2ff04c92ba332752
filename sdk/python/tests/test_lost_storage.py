"""A sandbox whose storage was removed, as each client shows it. The model is scripted."""

import json
import subprocess

import pytest
from berth_sandbox import AsyncClient, errors
from berth_sandbox.deepagents import BerthSandbox, PerUserSandbox
from conftest import BERTH, lose_storage
from langchain_core.runnables import RunnableLambda
from mcp import ClientSession, StdioServerParameters, stdio_client


@pytest.fixture
def lost(service, client):
    """A sandbox that ran the command `once`, was saved in a snapshot, and then lost its storage."""
    with client.throwaway(template="busybox") as sandbox:
        sandbox.run("echo ran >> tally", id="once")
        snapshot = sandbox.snapshot()
        lose_storage(service, sandbox)
        yield sandbox
        client.delete_snapshot(snapshot.id)


def berth(service, *args, **env):
    env = {**service.env, **env}
    return subprocess.run([BERTH, *args], env=env, capture_output=True, text=True, timeout=120, check=False)


def test_the_client_raises_until_a_restore(client, lost):
    for call in (lambda: lost.run("true"), lambda: client.sandbox(lost.key).write("f", ""), lost.ls):
        with pytest.raises(errors.StorageLostError) as loss:
            call()
        assert not loss.value.may_have_run
    assert lost.info().storage_lost
    assert "storage_lost" in [event.cause for event in client.events(key=lost.key, follow=False)]
    lost.restore(client.snapshots(lost.key)[0].id)
    assert (lost.reset(), lost.info().storage_lost, lost.download("tally")) == (False, False, b"ran\n")


async def test_a_reset_starts_afresh_and_runs_no_old_id(service, lost):
    async with AsyncClient(service.url, service.token) as client:
        sandbox = await client.sandbox(lost.key)
        with pytest.raises(errors.StorageLostError):
            await sandbox.read("tally")
        assert await sandbox.reset()
        assert (await sandbox.run("echo ran >> tally", id="once")).end.kind == "lost"
        assert (await sandbox.run("ls")).text == ""


def test_deep_agents_report_the_loss_and_get_no_fresh_sandbox(client, lost):
    def use(backend):
        failures = [backend.write("/workspace/f", ""), backend.read("/workspace/tally"), backend.ls("/")]
        failures += backend.download_files(["/workspace/tally"])
        return [backend.execute("true").output, *(failure.error for failure in failures)]

    for backend in (BerthSandbox(lost), PerUserSandbox(client)):
        messages = RunnableLambda(use).invoke(backend, {"configurable": {"user_id": lost.key}})
        assert [text for text in messages if "storage_lost" not in text or "berth reset" not in text] == []
    assert client.get(lost.key).id == lost.id and lost.info().storage_lost


def test_the_command_line_names_the_remedies(service, lost):
    refused = berth(service, "exec", lost.key, "--", "true")
    assert refused.returncode == 125
    listed = berth(service, "ls")
    assert [line.split()[1] for line in listed.stdout.splitlines() if lost.key in line] == ["storage_lost"]
    for said in (refused.stderr, listed.stderr):
        assert "berth reset" in said and "berth snapshot restore" in said
    assert json.loads(berth(service, "reset", lost.key, "--json").stdout)["storage_lost"] is False
    lost.write("f", "kept")
    assert "left as it is" in berth(service, "reset", lost.key).stderr
    assert berth(service, "exec", lost.key, "--", "ls").stdout == "f\n"


async def test_an_mcp_client_gets_an_error_result(service, lost):
    server = StdioServerParameters(command=str(BERTH), args=["mcp", lost.key], env=service.env)
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        for name, arguments in [("execute", {"command": "true"}), ("ls", {"path": "."})]:
            result = await session.call_tool(name, arguments)
            assert result.is_error and "berth reset" in result.content[0].text
        lost.reset()
        assert not (await session.call_tool("execute", {"command": "true"})).is_error


def test_the_agent_stops_and_goes_on_after_a_restore(service, client, lost, model_server, tmp_path):
    def script(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else ("execute", {"command": "cat tally"})

    env = {"HOME": str(tmp_path), "XDG_DATA_HOME": str(tmp_path), "OPENAI_BASE_URL": model_server(script)}
    options = ["--model=openai-chat:m", f"--sandbox={lost.key}", "--thread=t"]
    stopped = berth(service, "agent", "run", *options, "go", **env)
    assert stopped.returncode == 1 and "berth reset" in stopped.stderr
    lost.restore(client.snapshots(lost.key)[0].id)
    assert berth(service, "agent", "resume", "--thread=t", **env).stdout.startswith("ran\n")
