"""Reads the entries of `tools`, and gives each episode its tools, with its connections to MCP servers."""

import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from ding_llm._core.plugins import Registry
from ding_llm.errors import InputError, first_line

from .mcp_connection import Connection
from .mcp_server import MCPClient, MCPServer
from .runner import EpisodeRunner
from .schema_tool import SchemaTool

ToolEntry: TypeAlias = Callable[..., Any] | MCPServer | Mapping[str, Any] | str
_FUNCTIONS = Registry("tool")


@dataclass
class EpisodeTools:
    runner: EpisodeRunner
    functions: list[Callable[..., Any]]
    connections: list[Connection] = field(default_factory=list)

    async def check_servers(self) -> None:
        """Fail the episode if a server has failed."""
        with self.runner.clock.waiting():
            for connection in self.connections:
                await connection.check_alive(self.runner.settings.step_timeout_s)


class Toolbox:
    def __init__(self, entries: Sequence[ToolEntry]) -> None:
        if isinstance(entries, str | Mapping | MCPServer) or callable(entries):
            raise InputError("tools is a list. Put a single tool or server in brackets.")
        sources = list(map(_source, entries))
        self.functions = [source for source in sources if not isinstance(source, MCPServer)]
        self._clients = [MCPClient(source) for source in sources if isinstance(source, MCPServer)]
        limits = [client.max_sessions for client in self._clients if client.max_sessions]
        self.max_episodes = min(limits, default=None)
        """How many may use it at a time."""

    def __bool__(self) -> bool:
        return bool(self.functions or self._clients)

    @asynccontextmanager
    async def open(self, runner: EpisodeRunner) -> AsyncIterator[EpisodeTools]:
        """The tools of one episode: the functions, and then those of each server."""
        tools = EpisodeTools(runner, list(self.functions))
        async with AsyncExitStack() as stack:
            try:
                with runner.clock.paused():  # The time that a server takes to start is not the model's.
                    for client in self._clients:
                        connection = await stack.enter_async_context(client.connect(runner.settings.step_timeout_s))
                        tools.connections.append(connection)
                        tools.functions += connection.tools
                yield tools
            finally:
                if self._clients:
                    with runner.clock.paused():
                        await stack.aclose()

    def close(self) -> None:
        for client in self._clients:
            client.close()


def _source(entry: ToolEntry) -> Any:
    """The function or the server that an entry names."""
    if isinstance(entry, str):
        return MCPServer(url=entry) if entry.startswith(("http://", "https://")) else _FUNCTIONS.get(entry)
    if not isinstance(entry, Mapping):
        return entry
    if entry.keys() == {"mcp"} and isinstance(entry["mcp"], Mapping):
        return MCPServer(**{str(key): value for key, value in entry["mcp"].items()})
    if entry.keys() not in ({"schema", "handler"}, {"schema_path", "handler"}):
        raise InputError(
            f"An entry of tools has the keys {', '.join(map(str, entry))}. For a JSON schema, write "
            "{schema: ..., handler: file.py:name}. For an MCP server, {mcp: {command: ...}} or {mcp: {url: ...}}."
        )
    handler = _FUNCTIONS.get(entry["handler"]) if isinstance(entry["handler"], str) else entry["handler"]
    schema = entry["schema"] if "schema" in entry else _read_schema(str(entry["schema_path"]), handler)
    return SchemaTool(schema, handler)


def _read_schema(path: str, handler: Any) -> Any:
    """The schema in a JSON file. Of a list of them, the one that is named as the handler is."""
    try:
        content = json.loads(Path(path).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read a tool's schema from {path}: {first_line(error)}") from None
    if not isinstance(content, list):
        return content
    name = getattr(handler, "__name__", None)
    for schema in content:
        match schema:
            case {"function": {"name": found}} | {"name": found} if found == name:
                return schema
    raise InputError(f"{path} lists no tool {name!r}. Name the handler as its tool is named.")
