"""A FastMCP server with its own limiter on a short window, and a tool that changes things beside one that does not."""

import sys

from fastmcp import FastMCP
from fastmcp.server.middleware.rate_limiting import RateLimitingMiddleware

port, burst = map(int, sys.argv[1:])
server = FastMCP("notes", middleware=[RateLimitingMiddleware(5, burst)] if burst else [])


@server.tool
def save_note(text: str) -> str:
    return "saved"


@server.tool(annotations={"readOnlyHint": True})
async def search(limit: int, query: str, exact: bool = False) -> str:
    return f"nothing about {query}"


server.run("http", host="127.0.0.1", port=port, log_level="critical", show_banner=False)
