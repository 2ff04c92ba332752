"""A server made with the official MCP SDK, for the agent's tests: `stdio`, or a port for HTTP."""

import os
import sys

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop")


@server.tool(name="stock.count")
def count(item: str) -> str:
    """Counts what is on the shelf."""
    if item != "plum":
        raise ToolError("we only sell plum")
    return "12"


@server.tool()
def photo() -> Image:
    """Shows the shelf."""
    return Image(data=b"\x89PNG\r\n\x1a\n", format="png")


@server.tool()
def whoami(context: Context) -> str:
    """Tells what the server was given."""
    request = context.request_context.request
    token = request.headers.get("authorization") if request else os.environ.get("SHOP_TOKEN")
    return f"{token} {os.environ.get('OPENAI_API_KEY')}"


@server.tool()
def crash() -> str:
    """Ends the server."""
    os._exit(1)


if sys.argv[1] == "stdio":
    server.run()
else:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
