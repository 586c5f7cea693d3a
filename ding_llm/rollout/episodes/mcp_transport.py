"""The streams to an MCP server, over HTTP or to a process that ends with them. It works with mcp 1 and 2."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cache
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .mcp_server import MCPServer

# mcp starts a server in a process group of its own, and does not tell its id.
_LAUNCHER = 'echo $$ >&2; exec "$@"'
# Kills the group $1: at once on a line of input, or a second after we have ended, even by SIGKILL. It is a subshell,
# as Ray kills an actor's own children along with it.
_GUARD = """trap '' HUP INT TERM; (read _ || sleep 1; kill -s KILL -- "-$1" 2>/dev/null); exit"""
_KEPT_BYTES = 16384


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
        read_end, write_end = os.pipe()
        errlog = stack.enter_context(open(write_end, "w"))  # noqa: SIM115
        reader = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader),
            open(read_end, "rb"),  # noqa: SIM115
        )
        stack.callback(pipe.close)
        after_server = await stack.enter_async_context(AsyncExitStack())
        streams = await stack.enter_async_context(stdio_client(parameters, errlog))
        errlog.close()
        group = int(await reader.readline())
        after_server.callback(asyncio.create_task(_keep_tail(reader, stderr)).cancel)
        await after_server.enter_async_context(_guarded(group))
        yield streams


@asynccontextmanager
async def _guarded(group: int) -> AsyncIterator[None]:
    """Kill a process group after this block. mcp leaves a server's children alive, and all of it if we are killed."""
    guard = await asyncio.create_subprocess_exec(
        "/bin/sh", "-c", _GUARD, "guard", str(group), stdin=asyncio.subprocess.PIPE, start_new_session=True
    )
    try:
        yield
    finally:
        with suppress(OSError):
            await guard.communicate(b"\n")


async def _keep_tail(reader: asyncio.StreamReader, tail: bytearray) -> None:
    while chunk := await reader.read(_KEPT_BYTES):
        tail += chunk
        del tail[:-_KEPT_BYTES]


@cache
def _http_library() -> tuple[Any, Any]:
    """The library that mcp is built on, and one SSL context, which is too slow to make for each episode."""
    httpx = import_module("httpx" if metadata.version("mcp").startswith("1.") else "httpx2")
    return httpx, httpx.create_ssl_context()
