"""`berth agent` as the client of a server made with the official MCP SDK. The model is scripted."""

import json
import subprocess
import sys

import pytest
from conftest import BERTH, MCP_SERVER, http_mcp_server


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
