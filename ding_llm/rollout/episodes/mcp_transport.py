"""The streams to an MCP server, over HTTP or to a process that ends with them. It works with mcp 1 and 2."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from ding_llm._core.programs import guarded_group, keep_tail, output_pipe

if TYPE_CHECKING:
    from .mcp_server import MCPServer

# mcp starts a server in a process group of its own, and does not tell its id.
_LAUNCHER = 'echo $$ >&2; exec "$@"'


@asynccontextmanager
async def http_streams(server: "MCPServer") -> AsyncIterator[Any]:
    from mcp.client.streamable_http import streamable_http_client

    httpx, ssl_context = _http_library()
    # Episodes have their own time limits.
    async with (
        httpx.AsyncClient(headers=server.headers, timeout=None, verify=ssl_context) as client,
        streamable_http_client(str(server.url), http_client=client) as streams,
    ):
        yield streams[:2]


@asynccontextmanager
async def stdio_streams(server: "MCPServer", stderr: bytearray) -> AsyncIterator[Any]:
    """Run the server's command. `stderr` holds the end of what it prints, which goes to no file or terminal."""
    from mcp.client.stdio import StdioServerParameters, stdio_client

    parameters = StdioServerParameters(
        command="/bin/sh",
        args=["-c", _LAUNCHER, "mcp", str(server.command), *server.args],
        env=server.env,
        cwd=server.cwd,
        encoding_error_handler="replace",
    )
    async with AsyncExitStack() as stack:
        errlog, reader = await stack.enter_async_context(output_pipe())
        after_server = await stack.enter_async_context(AsyncExitStack())
        streams = await stack.enter_async_context(stdio_client(parameters, errlog))
        errlog.close()
        group = int(await reader.readline())
        after_server.callback(asyncio.create_task(keep_tail(reader, stderr)).cancel)
        # mcp leaves a server's children alive, and all of it if we are killed.
        await after_server.enter_async_context(guarded_group(group))
        yield streams


@cache
def _http_library() -> tuple[Any, Any]:
    """The library that mcp is built on, and one SSL context, which is too slow to make for each episode."""
    httpx = import_module("httpx" if metadata.version("mcp").startswith("1.") else "httpx2")
    return httpx, httpx.create_ssl_context()
