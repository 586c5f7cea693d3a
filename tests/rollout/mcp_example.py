"""A server on the official library, of either major version. As a program it speaks over stdio."""

import asyncio
import io
import os

import PIL.Image
from pydantic import BaseModel

try:
    from mcp.server.mcpserver import Context, Image
    from mcp.server.mcpserver import MCPServer as Server
    from mcp.server.mcpserver.exceptions import ToolError
except ImportError:
    from mcp.server.fastmcp import Context, Image
    from mcp.server.fastmcp import FastMCP as Server
    from mcp.server.fastmcp.exceptions import ToolError


class Point(BaseModel):
    x: int
    y: int


def make_server():
    server, totals = Server("example", log_level="CRITICAL"), {}

    @server.tool()
    def count(by: int, ctx: Context) -> int:
        """Adds to the session's total."""
        request = ctx.request_context.request
        session = request and request.headers["mcp-session-id"]
        totals[session] = totals.get(session, 0) + by
        return totals[session]

    @server.tool()
    def flip(point: Point) -> Point:
        return Point(x=point.y, y=point.x)

    @server.tool()
    def draw():
        file = io.BytesIO()
        PIL.Image.new("RGB", (8, 6), "red").save(file, "PNG")
        return ["A square:", Image(data=file.getvalue(), format="png")]

    @server.tool()
    def refuse() -> str:
        raise ToolError("No.\nTry count.")

    @server.tool()
    async def sleep() -> str:
        await asyncio.sleep(600)

    @server.tool()
    def pid() -> int:
        return os.getpid()

    return server


if __name__ == "__main__":
    make_server().run()
