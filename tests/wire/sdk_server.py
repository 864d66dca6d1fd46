"""A server on the official SDK: `sdk_server.py PORT` serves /sse and /json, and with no port it serves stdio.

The first word of `doc` chooses what the tool does.
"""

import os
import sys
from contextlib import asynccontextmanager

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.message import ServerMessageMetadata
from starlette.applications import Starlette
from starlette.routing import Mount

TEXT = {"type": "string"}
MIRRORED = {
    "doc": TEXT | {"x-mcp-header": "Doc"},
    "where": {"type": "object", "properties": {"urgent": {"type": "boolean", "x-mcp-header": "Urgent"}}},
}
PAGES = [
    types.Tool(name="translate", input_schema={"type": "object"}),
    types.Tool(name="summarise", input_schema={"type": "object", "properties": {"doc": TEXT}, "required": ["doc"]}),
    types.Tool(name="route", input_schema={"type": "object", "properties": MIRRORED}),
]
cancelled = []


async def list_tools(context, params):
    page = int(params.cursor) if params and params.cursor else 0
    return types.ListToolsResult(tools=[PAGES[page]], next_cursor=str(page + 1) if page + 1 < len(PAGES) else None)


async def call_tool(context, params):
    text = params.arguments["doc"]
    word, _, rest = text.partition(" ")
    if word == "reject":
        raise MCPError(-32002, "Rate limited", {"retry_after": 1.5})
    if word == "ping":
        related = ServerMessageMetadata(related_request_id=context.request_id)
        await context.session.send_request(types.PingRequest(), types.EmptyResult, metadata=related)
    if word == "hang":
        try:
            await anyio.sleep_forever()
        finally:
            cancelled.append(rest.split()[0])
    while word == "await-cancel" and rest.split()[0] not in cancelled:
        await anyio.sleep(0.01)
    if word == "exit":
        print("gone fishing", file=sys.stderr, flush=True)
        os._exit(1)
    text = {"env": os.environ.get("GREETING", ""), "huge": "x" * 200_000}.get(word, text)
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=word == "fail")


server = Server(
    "sdk",
    version="7",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    get_tool_input_schema=lambda name: next(tool.input_schema for tool in PAGES if tool.name == name),
)


async def serve_stdio():
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


def serve_http(port):
    managers = {kind: StreamableHTTPSessionManager(server, json_response=kind == "json") for kind in ("sse", "json")}

    @asynccontextmanager
    async def lifespan(app):
        async with managers["sse"].run(), managers["json"].run():
            yield

    routes = [Mount(f"/{kind}", manager.handle_request) for kind, manager in managers.items()]
    uvicorn.run(Starlette(routes=routes, lifespan=lifespan), port=port, log_level="error", timeout_keep_alive=120)


if __name__ == "__main__":
    serve_http(int(sys.argv[1])) if sys.argv[1:] else anyio.run(serve_stdio)
