"""An MCP server with one tool, for the demo `agent`. It serves HTTP on a socket that it inherits."""

import sys
import zlib

import uvicorn

try:
    from mcp.server.mcpserver import MCPServer as Server
except ImportError:  # Its name in version 1 of the library.
    from mcp.server.fastmcp import FastMCP as Server

server = Server("directory", log_level="CRITICAL")


@server.tool(structured_output=False)
def find_room(person: str) -> str:
    """Finds a person's room."""
    return f"{person} is in room {room_of(person)}."


def room_of(person):
    return 100 + zlib.crc32(person.encode()) % 900


if __name__ == "__main__":
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
