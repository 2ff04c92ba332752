"""`berth mcp`, through the official client."""

import asyncio
import base64

import pytest
from conftest import BERTH, sleepers, until
from mcp import ClientSession, MCPError, StdioServerParameters, stdio_client

PLOT = "python -c \"import matplotlib.pyplot as p; p.plot([1, 2]); p.savefig('chart.png')\""


async def test_the_official_client_lists_and_calls_the_tools(service, sandbox):
    server = StdioServerParameters(command=str(BERTH), args=["mcp", sandbox.key], env=service.env)
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        names = [tool.name for tool in (await session.list_tools()).tools]
        assert names == [
            "ls",
            "read_file",
            "write_file",
            "edit_file",
            "delete",
            "glob",
            "grep",
            "execute",
            "python",
        ]
        calls = [
            ("write_file", {"file_path": "a.py", "content": "print(6 * 9)"}, "a.py"),
            ("edit_file", {"file_path": "a.py", "old_string": "9", "new_string": "7"}, "a.py"),
            ("python", {"code": "x = 6"}, "succeeded"),
            ("python", {"code": "x * 7"}, "42"),
            ("execute", {"command": f"python a.py; {PLOT}"}, "42"),
            ("grep", {"pattern": "6 * 7"}, "a.py"),
            ("delete", {"file_path": "a.py"}, "a.py"),
            ("glob", {"pattern": "*"}, "chart.png"),
            ("ls", {"path": "/workspace"}, "chart.png"),
        ]
        for name, arguments, words in calls:
            result = await session.call_tool(name, arguments)
            assert not result.is_error and words in result.content[0].text, result
        image = (await session.call_tool("read_file", {"file_path": "chart.png"})).content[-1]
        assert (image.mime_type, base64.b64decode(image.data)) == ("image/png", sandbox.download("chart.png"))
        for name, arguments in [("read_file", {"file_path": "absent"}), ("execute", {})]:
            assert (await session.call_tool(name, arguments)).is_error
        with pytest.raises(MCPError, match="Unknown tool"):
            await session.call_tool("absent", {})

        async def start_sleeping():
            call = asyncio.create_task(session.call_tool("execute", {"command": "sleep 600", "timeout": 600}))
            await asyncio.to_thread(until, lambda: sleepers(sandbox))
            return call

        (await start_sleeping()).cancel()
        await asyncio.to_thread(until, lambda: not sleepers(sandbox))
        abandoned = await start_sleeping()
    with pytest.raises(Exception, match="(?i)closed"):
        await abandoned
    until(lambda: not sleepers(sandbox))
