"""One replica of a server on the official SDK, whose tool is limited by the `limits` library.

uv run python examples/limits/server.py --port 8001 --storage redis://127.0.0.1:6379
"""

import argparse

import limits
from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ToolAnnotations

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8001)
parser.add_argument("--storage", default="memory://")
parser.add_argument("--strategy", choices=sorted(limits.strategies.STRATEGIES), default="moving-window")
options = parser.parse_args()

limiter = limits.strategies.STRATEGIES[options.strategy](limits.storage.storage_from_string(options.storage))
quota = limits.parse("6 per 3 seconds")
server = MCPServer("notes", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def summarise(doc: str, context: Context) -> str:
    """Summarise a document."""
    if not limiter.hit(quota, (context.headers or {}).get("x-tenant", "anonymous")):
        raise MCPError(-32002, "Rate limit exceeded")
    return doc[:80]


server.run("streamable-http", host="127.0.0.1", port=options.port)
