"""`berth agent` as the client of a server made with the official MCP SDK. The model is scripted."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import BERTH, until

SERVER = str(Path(__file__).with_name("mcp_server.py"))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(params=["stdio", "http"])
def shop(request):
    """The config's table for the server."""
    if request.param == "stdio":
        yield f'command = "{sys.executable}"\nargs = ["{SERVER}", "stdio"]\nenv.SHOP_TOKEN = "${{TOKEN}}"'
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, SERVER, str(port)], env={"PATH": os.environ["PATH"]}) as server:
        try:
            until(lambda: is_listening(port))
            yield f'url = "http://127.0.0.1:{port}/mcp"\nheaders.authorization = "${{TOKEN}}"\ntimeout = "5s"'
        finally:
            server.kill()


@pytest.mark.parametrize("on_demand", [False, True])
def test_the_agent_uses_its_tools(shop, on_demand, model_server, tmp_path):
    calls = [
        ("stock_count", {"item": "plum"}),
        ("stock_count", {"item": "fig"}),
        ("photo", {}),
        ("whoami", {}),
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
    count, refusal, _, whoami, crash = [each["content"] for each in messages if each["role"] == "tool"]
    assert (count, whoami) == ("12", "quince None")
    assert refusal.startswith("Error: ") and "only sell plum" in refusal and "unknown" in crash
    assert "data:image/png;base64,iVBORw0KGgo=" in json.dumps(messages)
    offered = json.dumps(requests[0]["tools"])
    assert "shop_stock_count" in offered and ("on the shelf" in offered) != on_demand
