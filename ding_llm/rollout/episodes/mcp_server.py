"""An MCP server as a source of tools: its settings, and which connection an episode gets."""

import asyncio
import shutil
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ding_llm.config.schema import Count, PathText
from ding_llm.errors import InputError, import_extra, suggest
from ding_llm.scrub import HIDDEN, is_secret, looks_random, remember, scrubbed

from .mcp_connection import Connection, ServerError

_MAX_PROCESSES = 16
_RETRY_AFTER_S = 5.0
_SHORTEST_SECRET = 6


class MCPServer(BaseModel):
    """An MCP server whose tools the model may call: a `command` to run, or the `url` of one that runs."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    command: PathText | None = None
    args: list[PathText | Literal[""]] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)
    """The command inherits only `HOME`, `PATH` and a few more variables."""
    cwd: PathText | None = None
    url: Annotated[str, Field(pattern=r"^https?://[^/\s]")] | None = None
    headers: dict[str, Annotated[str, Field(pattern=r"^([!-~]([ -~]*[!-~])?)?$")]] = Field(default_factory=dict)
    type: Literal["stdio", "http", "streamable-http"] | None = None
    """Other clients' configs have it. `command` or `url` already tells."""
    allowed_tools: Annotated[list[str], Field(min_length=1)] | None = None
    prefix: str = ""
    """Goes before the name of each tool."""
    shared: bool = False
    """Whether all episodes use one connection, and so see each other's state."""
    max_sessions: Count | None = None
    """Episodes that use it at a time. Unset: 16 if each starts a process, and else no limit."""

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:  # Its own text would show the values, secrets among them.
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"][:2]))
            if first["type"] == "extra_forbidden":
                raise InputError(f"An MCP server has no key {key!r}. {suggest(key, MCPServer.model_fields)}") from None
            reason = first["msg"].removeprefix("Value error, ")
            raise InputError(f"An MCP server's {key}: {reason}." if key else reason) from None

    @model_validator(mode="after")
    def _has_one_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("Give an MCP server either a `command` or a `url`.")
        for key in ("headers",) if self.command else ("args", "env", "cwd"):
            if getattr(self, key):
                raise ValueError(
                    f"`{key}` has no effect on an MCP server with a {'command' if self.command else 'url'}."
                )
        return self

    def __repr_args__(self) -> Any:
        return scrubbed({"mcp": self.model_dump(exclude_defaults=True)})["mcp"].items()

    @cached_property
    def label(self) -> str:
        """How messages name it."""
        command_line = scrubbed({"mcp": {"args": [self.url or self.command, *self.args]}})["mcp"]["args"]
        return "The MCP server " + self.without_secrets(" ".join(command_line))

    @cached_property
    def secrets(self) -> list[str]:
        """Those among its headers and variables, the longest first."""
        found = set()
        for name, value in [*self.headers.items(), *self.env.items()]:
            if is_secret(name, value) or (looks_random(value) and not value.startswith(("/", ".", "~"))):
                found |= {value, value.rpartition(" ")[2]}  # Also a token without its `Bearer`.
        return sorted((secret for secret in found if len(secret) >= _SHORTEST_SECRET), key=len, reverse=True)

    def without_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return text


class MCPClient:
    """Connects episodes to one server."""

    def __init__(self, server: MCPServer) -> None:
        self.server = server
        scrubbed({"mcp": server.model_dump()})  # From here on, logs hide its secrets.
        for secret in server.secrets:
            remember(secret)
        starts_processes = server.command and not server.shared
        self.max_sessions = server.max_sessions or (_MAX_PROCESSES if starts_processes else None)
        self._shared: Connection | None = None
        self._close_shared: Any = None
        self._has_started = False
        self._timed_out: tuple[float, str] | None = None
        """When a start last hung, and its error."""
        import_extra("mcp", "mcp", server.label)
        self._check_command()

    def __reduce__(self) -> tuple[Any, ...]:
        return MCPClient, (self.server,)  # Another process makes its own connections.

    @asynccontextmanager
    async def connect(self, timeout_s: float) -> AsyncIterator[Connection]:
        """The connection of one episode."""
        if self._timed_out and not self._has_started and time.monotonic() - self._timed_out[0] < _RETRY_AFTER_S:
            raise ServerError(self._timed_out[1])  # Or each wave of episodes would wait for it again.
        connection = self._shared_connection() if self.server.shared else Connection(self.server)
        try:
            try:
                await connection.wait_until_ready(timeout_s)
            except TimeoutError:
                error = await connection.fail(f"did not start within rollout.step_timeout_s={timeout_s:g}")
                self._timed_out = time.monotonic(), str(error)
                raise error from None
            self._has_started = True
            yield connection
        finally:
            if not self.server.shared:
                await connection.close()

    def close(self) -> None:
        """End the shared connection, from any thread. A later episode would open another."""
        if self._close_shared:
            self._close_shared()
        self._shared = None

    def _shared_connection(self) -> Connection:
        loop = asyncio.get_running_loop()
        if self._shared is None or self._shared.has_ended or self._shared.loop is not loop:
            self.close()
            self._shared = Connection(self.server)
            self._close_shared = weakref.finalize(self, loop.call_soon_threadsafe, self._shared.stop)
        return self._shared

    def _check_command(self) -> None:
        command, folder = self.server.command, Path(self.server.cwd or ".")
        if not folder.is_dir():
            raise InputError(f"{self.server.label} has cwd={folder}, which is no folder. It starts from {Path.cwd()}.")
        if not command:
            return
        program = (folder / command).absolute() if "/" in command else command
        if not shutil.which(program, path=self.server.env.get("PATH")):
            raise InputError(f"{self.server.label} cannot start: there is no such program. Its arguments go in `args`.")
