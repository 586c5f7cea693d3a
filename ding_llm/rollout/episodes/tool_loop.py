"""The workflow in which the model calls functions until it answers."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from ding_llm._core.failures import describe
from ding_llm._core.plugins import accepted
from ding_llm.data.chat.messages import as_content, text_and_images
from ding_llm.data.images import as_pil, is_image
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError, first_line, suggest
from ding_llm.scrub import scrub

from .env_loop import add_first_observation
from .episode import Episode
from .mcp_connection import ServerError, ToolError
from .own_random import OwnRandom, RandomUse
from .schema_tool import SchemaTool
from .tool_schema import Tool
from .toolbox import Toolbox

Offer: TypeAlias = tuple[Tool | SchemaTool, Callable[..., Any]]
"""A tool's description, and the function to call."""
_NOT_TOOLS = ("reset", "get_reward")


class ToolLoop:
    """Offers a toolbox, and the public methods of an environment in TRL's form but for `reset` and `get_reward`."""

    def __init__(self, toolbox: Toolbox, maker: EnvMaker | None = None) -> None:
        self._toolbox = toolbox
        self._maker = maker
        self._random_use = RandomUse()
        self._described: dict[str, Tool] = {}
        self._describe(toolbox.functions)

    async def __call__(self, episode: Episode) -> None:
        async with self._toolbox.open(episode.runner) as tools:
            env: Any = None
            call = episode.call  # Tools without an environment have no seed to follow.
            if self._maker:
                own_random = OwnRandom(episode.runner, self._random_use)
                env = await _start(episode, self._maker, own_random)
                call = own_random.step
            calls = ToolCalls(episode, self._describe([*tools.functions, *_tool_methods(env)]), call)
            try:
                while await calls.turn():
                    await tools.check_servers()
            finally:  # A truncated episode has its reward too.
                if hasattr(env, "get_reward") and episode.runner.has_reply:
                    episode.add_reward(await call(env.get_reward))

    def _describe(self, functions: list[Callable[..., Any]]) -> list[Offer]:
        """Each function with its description, which is made once for each name."""
        offers: dict[str, Offer] = {}
        for fn in functions:
            tool: Tool | SchemaTool
            if isinstance(fn, SchemaTool):
                tool = fn
            else:
                tool = self._described.get(getattr(fn, "__name__", "")) or Tool(fn)
                self._described[tool.name] = tool
            if tool.name in offers:
                raise InputError(f"Two tools are named {tool.name}. Rename one, or give its MCP server a `prefix`.")
            offers[tool.name] = tool, fn
        return list(offers.values())


class ToolCalls:
    """Shows tools to the model of one episode, and makes its calls through `call`.

    A mistake of the model's or a tool's is the model's to read, and is counted.
    """

    def __init__(self, episode: Episode, offers: list[Offer], call: Callable[..., Awaitable[Any]]) -> None:
        self._episode = episode
        self._offers = {tool.name: (tool, fn) for tool, fn in offers}
        self._call = call
        self._reader = episode.runner.history.offer([tool.schema for tool, _ in offers])
        episode.info |= {"tool_calls": 0, "tool_errors": 0}

    async def turn(self) -> bool:
        """Sample one reply and make its calls. Returns whether the model has tried to call a tool."""
        episode = self._episode
        reply = await episode.reply()
        try:
            fields = episode.runner.history.calls_in_latest(self._reader)
        except ValueError as error:
            if reply.finish_reason == "length":
                return False
            self.complain(first_line(error))
            return True
        if not fields:
            return False
        # An id has nine letters and digits, which Mistral's templates insist on.
        tool_calls: list[dict[str, Any]] = [
            {"id": f"call{number:05}", "type": "function", "function": function}
            for number, function in enumerate(fields["tool_calls"], episode.info["tool_calls"])
        ]
        reply.message.update(fields, tool_calls=tool_calls)
        episode.runner.turns[-1].remember(episode.messages)
        for tool_call in tool_calls:
            name = tool_call["function"]["name"]
            result = await self._result(name, tool_call["function"]["arguments"])
            episode.messages.append({"role": "tool", "tool_call_id": tool_call["id"], "name": name, "content": result})
        return True

    def complain(self, mistake: str) -> None:
        """Tell the model what is wrong with its reply, and how to write a call."""
        self._episode.info["tool_errors"] += 1
        self._episode.messages.append({"role": "user", "content": f"Error: {mistake}. {self._reader.advice}"})

    async def _result(self, name: str, given: dict[str, Any]) -> Any:
        info = self._episode.info
        info["tool_calls"] += 1
        try:
            if name not in self._offers:
                raise NameError(f"there is no tool {name!r}. {suggest(name, self._offers)}")
            tool, fn = self._offers[name]
            return _as_result(await self._call(fn, **tool.arguments(given)), name)
        except ServerError:
            raise
        except Exception as error:
            info["tool_errors"] += 1
            info["tool_error"] = describe(error)
            return scrub(str(error)) if isinstance(error, ToolError) else info["tool_error"]


async def _start(episode: Episode, maker: EnvMaker, own_random: OwnRandom) -> Any:
    """Make the environment, reset it with the row's columns, and return it."""

    async def make_and_reset() -> tuple[Any, Any]:
        env = await episode.call(maker)
        return env, await episode.call(env.reset, **accepted(env.reset, as_pil(episode.problem.row)))

    env, observation = await own_random.start(make_and_reset)
    episode.runner.environment = env
    if observation:
        add_first_observation(episode, observation)
    return env


def _tool_methods(env: Any) -> list[Callable[..., Any]]:
    names = [name for name, _ in inspect.getmembers(type(env), _is_method)]
    return [getattr(env, name) for name in names if not name.startswith("_") and name not in _NOT_TOOLS]


def _is_method(member: Any) -> bool:
    return callable(member) and inspect.isfunction(inspect.unwrap(member))  # Also under `lru_cache`.


def _as_result(value: Any, name: str) -> Any:
    """What a tool returned as a message's content: as parts if it holds an image, and else as text."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(is_image(item) or (isinstance(item, dict) and item.get("type") == "image") for item in items):
        pieces: list[Any] = []
        for item in items:
            pieces += [item] if isinstance(item, dict) and "type" in item else text_and_images(item)
    else:
        pieces = text_and_images(value)
    if all(isinstance(piece, str) for piece in pieces):
        return str(value)
    return as_content(pieces, f"The result of {name}") or str(value)
