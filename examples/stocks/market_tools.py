"""Three MCP servers in one file: `prices`, `accounts` or `news`. The companies and their figures are made up."""

import sys
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

COMPANIES: dict[str, dict[str, Any]] = {
    "BREW": {
        "prices": [41.2, 43.0, 42.1, 45.8, 47.3, 49.9],
        "accounts": {"revenue": 820, "profit": 96, "debt": 150},
        "news": ["The brewer opens a second distillery.", "Beer sales rise for the third year."],
    },
    "WIND": {
        "prices": [18.4, 17.9, 19.6, 19.1, 20.4, 20.2],
        "accounts": {"revenue": 430, "profit": 38, "debt": 310},
        "news": ["The turbine maker wins an offshore contract.", "Steel prices weigh on its margins."],
    },
}


def look_up(ticker: str, subject: str) -> Any:
    if ticker not in COMPANIES:
        raise ToolError(f"there is no such share; choose from {', '.join(COMPANIES)}")
    return COMPANIES[ticker][subject]


def monthly_prices(ticker: str) -> Any:
    """Returns a share's closing prices for the last six months."""
    return look_up(ticker, "prices")


def yearly_accounts(ticker: str) -> Any:
    """Returns a company's revenue, profit and debt for last year, in millions."""
    return look_up(ticker, "accounts")


def headlines(ticker: str) -> Any:
    """Returns the latest headlines about a company."""
    return look_up(ticker, "news")


if __name__ == "__main__":
    server = MCPServer(sys.argv[1])
    server.add_tool({"prices": monthly_prices, "accounts": yearly_accounts, "news": headlines}[sys.argv[1]])
    server.run()
