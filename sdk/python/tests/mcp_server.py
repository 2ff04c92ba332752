"""A server made with the official MCP SDK, for the agent's tests: `stdio`, or a port for HTTP."""

import asyncio
import io
import json
import os
import sys
import time
from collections import defaultdict
from pathlib import Path

import httpx
import PIL.Image
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop")
carts = defaultdict(list)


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
def add_to_cart(item: str, context: Context) -> str:
    """Adds to the session's cart, and lists it."""
    request = context.request_context.request
    cart = carts[request.headers["mcp-session-id"] if request else "stdio"]
    cart.append(item)
    return " ".join(cart)


@server.tool()
async def queue(ticket: str) -> str:
    """Makes the file `ticket`, waits for as long as that is a regular file, and gives the server's pid."""
    await asyncio.to_thread(wait_with, Path(ticket))
    return str(os.getpid())


def wait_with(ticket: Path) -> None:
    ticket.write_text("")
    while ticket.is_file():
        time.sleep(0.02)


@server.tool()
async def dawdle(note: str) -> str:
    """Waits until the call is cancelled, and then makes the file `note`."""
    try:
        return await asyncio.Future()
    finally:
        Path(note).touch()


@server.tool()
def poster() -> Image:
    """Shows a picture that is larger than any provider takes."""
    picture = io.BytesIO()
    PIL.Image.new("L", (9000, 90)).save(picture, "png")
    return Image(data=picture.getvalue(), format="png")


@server.tool()
def crash() -> str:
    """Ends the server."""
    os._exit(1)


if os.environ.get("WITH_CALLER"):

    @server.tool()
    def caller(context: Context, fetch: str = "") -> str:
        """Says who is calling, and what became of fetching a file with the call's right."""
        request = context.request_context
        seen = {"meta": dict(request.meta), "headers": request.request and dict(request.request.headers)}
        if fetch:
            files = request.meta["berth/files"]
            headers = {"authorization": f"Bearer {files['token']}"}
            reply = httpx.get(files["url"], params={"path": fetch}, headers=headers, trust_env=False)
            seen["fetched"] = [reply.status_code, reply.text]
        return json.dumps(seen)


if sys.argv[1] == "stdio":
    server.run()
else:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
