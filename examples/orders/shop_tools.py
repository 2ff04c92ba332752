"""An MCP server whose tools answer for whoever is calling. They take no user's name, so the model cannot give one."""

from typing import Any

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

ORDERS = {
    "ada": {"A-1001": "Two teapots, shipped on Monday", "A-1002": "One kettle, being packed"},
    "bob": {"B-2001": "A telescope, delivered"},
}

server = MCPServer("shop")


def caller(context: Context) -> tuple[str, dict[str, Any]]:
    """Returns the user, and what the application has said about them."""
    meta: dict[str, Any] = dict(context.request_context.meta or {})
    return meta["berth/user"], meta["berth/context"]


@server.tool()
def list_orders(context: Context) -> dict[str, str]:
    """Lists the customer's orders."""
    user, _ = caller(context)
    return ORDERS.get(user, {})


@server.tool()
def get_order(order_id: str, context: Context) -> str:
    """Describes one of the customer's orders, and says how long it can be returned for."""
    user, given = caller(context)
    order = ORDERS.get(user, {}).get(order_id)
    if order is None:
        raise ToolError("the customer has no such order")
    days = 90 if given.get("plan") == "gold" else 14
    return f"{order}. It can be returned for {days} days."


if __name__ == "__main__":
    server.run()
