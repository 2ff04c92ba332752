"""`berth agent` as the client of a server made with the official MCP SDK. The model is scripted."""

import base64
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from berth_sandbox import AgentClient
from conftest import BERTH, MCP_SERVER, free_port, http_mcp_server, listening, scripted, until
from PIL import Image


@pytest.fixture(params=["stdio", "http"])
def shop(request):
    """The config's table for the server."""
    if request.param == "stdio":
        yield f'command = "{sys.executable}"\nargs = ["{MCP_SERVER}", "stdio"]\nenv.SHOP_TOKEN = "${{TOKEN}}"'
        return
    with http_mcp_server() as url:
        yield f'url = "{url}"\nheaders.authorization = "${{TOKEN}}"\ntimeout = "5s"'


@pytest.mark.parametrize("on_demand", [False, True])
def test_the_agent_uses_its_tools(shop, on_demand, model_server, tmp_path):
    calls = [
        ("stock_count", {"item": "plum"}),
        ("stock_count", {"item": "fig"}),
        ("photo", {}),
        ("whoami", {}),
        ("poster", {}),
        ("crash", {}),
    ]
    turns = [(f"shop_{name}", arguments) for name, arguments in calls]
    if on_demand:
        turns = [("call_tool", {"name": name, "arguments": arguments}) for name, arguments in turns]
    requests = []

    def script(request):
        requests.append(request)
        return turns.pop(0) if turns else "done"

    table = f'[mcp.shop]\n{shop}\nprefix = "shop_"\non_demand = {json.dumps(on_demand)}'
    (tmp_path / "agent.toml").write_text(f'model = "openai-chat:m"\n{table}')
    env = {
        "HOME": tmp_path,
        "TOKEN": "quince",
        "OPENAI_BASE_URL": model_server(script),
        "OPENAI_API_KEY": "sk-private",
    }
    command = [BERTH, "agent", "run", "--config=agent.toml", "go"]
    run = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120, check=False
    )
    assert run.stdout == "done\n", run.stderr

    messages = requests[-1]["messages"]
    count, refusal, _, whoami, _, crash = [each["content"] for each in messages if each["role"] == "tool"]
    assert (count, whoami) == ("12", "quince None")
    assert refusal.startswith("Error: ") and "only sell plum" in refusal and "unknown" in crash
    assert "data:image/png;base64,iVBORw0KGgo=" in json.dumps(messages)
    poster = [each for each in messages if each["role"] == "user"][-1]["content"][-1]["image_url"]["url"]
    assert Image.open(io.BytesIO(base64.b64decode(poster.partition(",")[2]))).size == (2000, 20)
    offered = json.dumps(requests[0]["tools"])
    assert "shop_stock_count" in offered and ("on the shelf" in offered) != on_demand


def test_a_server_of_the_newest_version_is_used_and_ended_gently(model_server, tmp_path):
    shutil.copy(Path(__file__).with_name("plain_mcp_server.py"), tmp_path)
    table = f'[mcp.plain]\ncommand = "{sys.executable}"\nargs = ["plain_mcp_server.py", "ending"]'
    (tmp_path / "agent.toml").write_text(f'model = "openai-chat:m"\n{table}')

    def script(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else ("find", {})

    env = {"HOME": tmp_path, "OPENAI_BASE_URL": model_server(script)}
    command = [BERTH, "agent", "run", "--config=agent.toml", "go"]
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
    assert run.stdout == 'Found 1.\n{"ids":[417]}\n', run.stderr
    assert (tmp_path / "ending").read_text() == "input closed, then SIGTERM"


def test_the_service_works_while_a_server_is_down_and_then_uses_it(service, model_server, tmp_path):
    port = free_port()
    config = f"""
        model = "openai-chat:m"
        interrupt_on.late_crash = true
        serve.sandbox = false
        mcp.late = {{ url = "http://127.0.0.1:{port}/mcp?key=private", prefix = "late_" }}
        mcp.own = {{ command = "{sys.executable}", args = ["{MCP_SERVER}", "stdio"] }}
    """
    (tmp_path / "agent.toml").write_text(config)
    env = {"OPENAI_BASE_URL": model_server(lambda request: json.dumps(request["tools"]))}

    command = [BERTH, "agent", "run", "--config=agent.toml", "go"]
    alone = subprocess.run(
        command, cwd=tmp_path, env={"HOME": tmp_path, **env}, capture_output=True, text=True, check=False
    )
    assert "Connection refused" in alone.stderr and "::" not in alone.stderr and "private" not in alone.stderr

    with listening(service, tmp_path, ["agent", "serve", "--config", "agent.toml"], env) as url:
        agents = AgentClient(url, service.token)

        def tools():
            thread = agents.create_thread("ada")
            agents.start(thread.id, "go")
            return agents.wait(thread.id).answer

        assert "stock_count" in tools() and "late_" not in tools()
        with http_mcp_server(port):
            until(lambda: "late_stock_count" in tools())


def answer_of(agents, id, prompt):
    agents.start(id, prompt)
    return agents.wait(id).answer


def test_a_program_is_told_of_a_timeout_and_is_started_again_after_a_crash(serve_agents, tenant, tmp_path):
    calls = {"Wait.": ("dawdle", {"note": str(tmp_path / "note")}), "Crash.": ("crash", {})}
    calls["Add."] = ("add_to_cart", {"item": "plum"})
    table = f'command = "{sys.executable}"\nargs = ["{MCP_SERVER}", "stdio"]\ntimeout = "3s"'
    script = scripted({prompt: [call, lambda result: result] for prompt, call in calls.items()})
    agents = AgentClient(
        serve_agents(script, f"serve.sandbox = false\n[mcp.shop]\n{table}"), tenant.token("ada")
    )
    id = agents.create_thread().id
    assert "gave no answer" in answer_of(agents, id, "Wait.")
    until((tmp_path / "note").exists)
    assert "unknown" in answer_of(agents, id, "Crash.")
    assert answer_of(agents, id, "Add.").startswith("plum\n[This call began a new session")


def test_the_model_is_told_when_an_http_server_has_lost_its_session(serve_agents, tenant):
    port = free_port()
    script = scripted({"Add.": [("add_to_cart", {"item": "plum"}), lambda result: result]})
    with http_mcp_server(port) as url:
        agents = AgentClient(
            serve_agents(script, f'serve.sandbox = false\nmcp.shop.url = "{url}"'), tenant.token("ada")
        )
        id = agents.create_thread().id
        assert [answer_of(agents, id, "Add.") for _ in range(2)] == ["plum", "plum plum"]
    with http_mcp_server(port):
        assert answer_of(agents, id, "Add.").startswith("plum\n[This call began a new session")
        assert answer_of(agents, id, "Add.") == "plum plum"
