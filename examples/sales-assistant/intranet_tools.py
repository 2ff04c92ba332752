"""An MCP server whose tool fetches a report from the calling user's sandbox, and publishes it to a folder."""

from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, Request, build_opener

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

LARGEST_REPORT = 50 << 20

server = MCPServer("intranet")


@server.tool()
def publish(path: str, title: str, context: Context) -> str:
    """Publishes the PDF file at `path` to the company's intranet."""
    meta: dict[str, Any] = dict(context.request_context.meta or {})
    files = meta["berth/files"]
    request = Request(
        f"{files['url']}?{urlencode({'path': path})}", headers={"Authorization": f"Bearer {files['token']}"}
    )
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            report = response.read(LARGEST_REPORT + 1)
    except HTTPError as error:
        raise ToolError(error.read().decode()) from None
    if not report.startswith(b"%PDF-") or len(report) > LARGEST_REPORT:
        raise ToolError(f"{path} is not a PDF of up to 50 MiB")

    # The call's id names the file, since the model chooses the title and could put a path in it.
    place = Path("published", f"{meta['berth/call']}.pdf")
    place.parent.mkdir(exist_ok=True)
    place.write_bytes(report)
    return f"Published {title!r} by {meta['berth/user']} as {place.name}."


if __name__ == "__main__":
    server.run()
