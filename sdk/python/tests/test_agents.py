"""The agent service from Python. The model is scripted."""

import json
import subprocess

import pytest
from berth_sandbox import AgentClient, errors
from conftest import BERTH, listening, scripted


def test_a_reply_of_40_mib_can_be_read(service, model_server, tmp_path):
    reply = "plum " * (8 << 20)
    (tmp_path / "agent.toml").write_text('model = "openai-chat:scripted"\nserve.sandbox = false')
    env = {"OPENAI_BASE_URL": model_server(lambda _: reply)}
    with (
        listening(service, tmp_path, ["agent", "serve", "--config=agent.toml"], env) as url,
        AgentClient(url, service.token) as agents,
    ):
        id = agents.create_thread("ada").id
        agents.start(id, "go")
        last_event = list(agents.events(id))[-1]
        texts = [
            last_event.data["answer"],
            agents.thread(id).answer,
            agents.messages(id)[1]["blocks"][0]["text"],
        ]
        assert [text == reply for text in texts] == [True] * 3, last_event.data["error"]

        # The command line reads it through the Rust client.
        env = {**service.env, "BERTH_AGENT_URL": url}
        shown = subprocess.run(
            [BERTH, "thread", "show", id, "--json"], env=env, capture_output=True, check=True
        )
        assert len(json.loads(shown.stdout)["messages"][1]["blocks"][0]["text"]) == len(reply)


def test_the_client_drives_a_thread(service, serve_agents, sandbox):
    script = scripted({"Remove it.": [("delete", {"file_path": "/workspace/a"}), "Gone."]})
    agents = AgentClient(
        serve_agents(script, "interrupt_on.delete = true\nserve.snapshots = 5"), service.token
    )
    sandbox.write("a", "kept")
    id = agents.create_thread(sandbox.key).id
    agents.start(id, "Remove it.")
    [approval] = agents.wait(id).approvals
    assert (approval.tool, [thread.id for thread in agents.threads(status="waiting")]) == ("delete", [id])
    with pytest.raises(errors.InvalidRequestError, match="object"):
        agents.resume(id, {approval.id: ("edit", [])})
    resumed = agents.resume(id, {approval.id: "approve"})
    events = list(agents.events(id, resumed.run_offset))
    assert (events[0].type, events[-1].data["answer"]) == ("run_started", "Gone.")
    branch = agents.branch(id, 1)
    assert (agents.file(branch.id, "a"), agents.messages(branch.id), len(agents.messages(id))) == (
        b"kept",
        [],
        4,
    )
    assert agents.rewind(id, 1).status == agents.cancel(id).status == "idle"
    assert sandbox.download("a") == b"kept"
    for each in (id, branch.id):
        agents.delete_thread(each)
    with pytest.raises(errors.NotFoundError):
        agents.thread(id)
