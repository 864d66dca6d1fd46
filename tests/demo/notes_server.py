"""A server on the official SDK whose one tool samples once for each word of its text."""

import asyncio
import warnings

from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server


def _request(text):
    message = types.SamplingMessage(role="user", content=types.TextContent(type="text", text=text))
    return types.CreateMessageRequest(params=types.CreateMessageRequestParams(messages=[message], max_tokens=9))


async def _sample(context, word):
    try:
        result = await context.session.create_message(
            _request(word).params.messages, max_tokens=9, related_request_id=context.request_id
        )
    except MCPError as error:
        return str(error.code)
    return result.content.text


async def _call_tool(context, params):
    words = params.arguments["text"].split()
    if context.protocol_version != "2026-07-28":
        texts = await asyncio.gather(*(_sample(context, word) for word in words))
    elif params.input_responses:
        texts = [params.input_responses[word].content.text for word in words]
    else:
        return types.InputRequiredResult(input_requests={word: _request(word) for word in words})
    return types.CallToolResult(content=[types.TextContent(type="text", text=text) for text in texts])


def notes_server():
    return Server("notes", on_call_tool=_call_tool)


async def _serve_stdio():
    server = notes_server()
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # sampling is deprecated
    asyncio.run(_serve_stdio())
