"""One session with an MCP server, and its results as the content of messages."""

import asyncio
import base64
import io
import json
from collections.abc import Coroutine, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import PIL.Image

from ding_llm._core.failures import describe
from ding_llm.errors import InputError, first_line, suggest
from ding_llm.scrub import scrub

from .mcp_transport import http_streams, stdio_streams
from .schema_tool import SchemaTool

if TYPE_CHECKING:
    from .mcp_server import MCPServer

_CLOSE_S = 10.0
_SHOWN_LINES = 10
_tasks: set[asyncio.Task[None]] = set()
"""An event loop holds its tasks only weakly."""


class ServerError(RuntimeError):
    """A server has failed. That is no doing of the model's, so it costs the episode."""


class ToolError(Exception):
    """A tool's own account of a failed call, which the model reads in full."""


class Connection:
    """Lives on the event loop. A task of its own holds the session, which mcp must open and close in the same task."""

    def __init__(self, server: "MCPServer") -> None:
        self.loop = asyncio.get_running_loop()
        self.tools: list[SchemaTool] = []
        self._server = server
        self._session: Any = None
        self._stderr = bytearray()
        self._error: Exception | None = None
        """Why it ended, unless it was closed."""
        self._ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._in_doubt = False
        """Whether a call has gone without a result since the server last proved to be alive."""
        self._task = asyncio.create_task(self._hold())
        _tasks.add(self._task)
        self._task.add_done_callback(_tasks.discard)

    @property
    def has_ended(self) -> bool:
        return self._stopping.is_set()

    async def wait_until_ready(self, timeout_s: float) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                await self._while_open(self._ready.wait())
        except ConnectionError:
            if isinstance(self._error, InputError):
                raise InputError(str(self._error)) from None
            raise await self.fail("failed to start") from None

    async def check_alive(self, timeout_s: float) -> None:
        """After a call without a result, tell a tool that failed or was slow from a server that is gone or hangs."""
        if not self._in_doubt and not self.has_ended:
            return
        try:
            async with asyncio.timeout(timeout_s):
                await self._while_open(self._session.list_tools())
        except TimeoutError:
            raise await self.fail(f"has not answered for rollout.step_timeout_s={timeout_s:g}") from None
        except Exception as error:
            self._error = self._error or error
            raise await self.fail("was lost") from None
        self._in_doubt = False

    async def fail(self, what: str) -> ServerError:
        """Close the connection, and return the error that says so."""
        await self.close()
        cause: BaseException | None = self._error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        text = f"{self._server.label} {what}" + (f": {describe(cause)}" if cause else ".")
        if printed := self._server.without_secrets(self._stderr.decode(errors="replace")).splitlines():
            text += "\nIts last output:\n" + "\n".join(printed[-_SHOWN_LINES:])
        return ServerError(scrub(self._server.without_secrets(text)))

    def stop(self) -> None:
        """Begin to close. It goes on whatever becomes of the caller."""
        if not self.has_ended:
            self._stopping.set()
            deadline = self.loop.call_later(_CLOSE_S, self._task.cancel)
            self._task.add_done_callback(lambda _: deadline.cancel())

    async def close(self) -> None:
        self.stop()
        await asyncio.wait([self._task], timeout=_CLOSE_S)

    async def _hold(self) -> None:
        from mcp import ClientSession

        transport = http_streams(self._server) if self._server.url else stdio_streams(self._server, self._stderr)
        try:
            async with transport as streams, ClientSession(*streams) as self._session:
                try:
                    await self._while_open(self._start())
                    await self._stopping.wait()
                except Exception as error:  # Caught here, so that the transport closes in its orderly way.
                    if not self.has_ended:
                        self._error = error
        except Exception as error:
            if not self.has_ended:
                self._error = self._error or error
        finally:
            self._stopping.set()
            self.tools = []

    async def _while_open(self, work: Coroutine[Any, Any, Any]) -> Any:
        """Await the work, unless the connection ends first. mcp would wait for ever on some broken transports."""
        working, stopping = asyncio.create_task(work), asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ConnectionError("The connection has closed.")
            return working.result()
        finally:
            working.cancel()
            stopping.cancel()

    async def _start(self) -> None:
        from mcp.types import PaginatedRequestParams

        await self._session.initialize()
        schemas: dict[str, Any] = {}
        next_page = None
        while True:
            page = _as_json(await self._session.list_tools(params=next_page))
            schemas |= {schema["name"]: schema for schema in page["tools"]}
            if not page.get("nextCursor"):
                break
            next_page = PaginatedRequestParams(cursor=page["nextCursor"])
        server = self._server
        if not schemas:
            raise InputError(f"{server.label} has no tools.")
        for name in server.allowed_tools or schemas:
            if name not in schemas:
                raise InputError(f"{server.label} has no tool {name!r}. {suggest(name, schemas)} Check allowed_tools.")
            self.tools.append(SchemaTool(schemas[name] | {"name": server.prefix + name}, partial(self._call, name)))
        self._ready.set()

    async def _call(self, name: str, /, **arguments: Any) -> str | list[Any]:
        try:
            result = _as_json(await self._while_open(self._session.call_tool(name, arguments)))
        except BaseException as error:
            self._in_doubt = True
            if isinstance(error, Exception):
                raise ToolError(self._server.without_secrets(f"Error: {first_line(error)}")) from None
            raise
        parts = [self._server.without_secrets(part) if isinstance(part, str) else part for part in parts_of(result)]
        if result.get("isError"):
            raise ToolError(as_text(parts) or "Error: the call failed.")
        return text_or_parts(parts)


def parts_of(result: Mapping[str, Any]) -> list[Any]:
    """An MCP result as texts and images. Structured content is shown only without text, which usually repeats it."""
    blocks = result.get("content") or []
    parts = [_part(block) for block in blocks]
    structured = result.get("structuredContent", result.get("structured_content"))
    if structured is not None and not any(block["type"] == "text" for block in blocks):
        parts.append(json.dumps(structured, ensure_ascii=False))
    return parts


def as_text(parts: list[Any]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def text_or_parts(parts: list[Any]) -> str | list[Any]:
    """What a Python tool would return in their place."""
    return as_text(parts) if all(isinstance(part, str) for part in parts) else parts


def _part(block: Mapping[str, Any]) -> Any:
    body = block.get("resource") or block
    if body.get("text") is not None:
        return body["text"]
    if block["type"] == "resource_link":
        return f"{block['name']}: {block['uri']}"
    mime_type = body.get("mimeType") or block["type"]
    if mime_type.startswith("image/"):
        try:
            image = PIL.Image.open(io.BytesIO(base64.b64decode(body.get("data") or body["blob"])))
            image.load()
        except (OSError, ValueError):  # Such as an SVG.
            pass
        else:
            return image
    return f"[{mime_type} content, which cannot be shown]"


def _as_json(result: Any) -> dict[str, Any]:
    """A result in the protocol's own names, which are the same in all versions of mcp."""
    fields: dict[str, Any] = result.model_dump(mode="json", by_alias=True)
    return fields
