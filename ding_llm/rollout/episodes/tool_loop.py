"""The workflow in which the model calls functions until it answers."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ding_llm._core.failures import describe
from ding_llm._core.plugins import accepted
from ding_llm.data.chat.call_reader import CallReader
from ding_llm.data.chat.messages import as_content, text_and_images
from ding_llm.data.images import as_pil, is_image
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError, first_line, suggest

from .env_loop import add_first_observation
from .episode import Episode
from .own_random import OwnRandom, RandomUse
from .tool_schema import Tool

_NOT_TOOLS = ("reset", "get_reward")


class ToolLoop:
    """Offers `tools`, and the public methods of an environment in TRL's form but for `reset` and `get_reward`."""

    def __init__(self, tools: Sequence[Callable[..., Any]], maker: EnvMaker | None = None) -> None:
        self._functions = list(tools)
        self._maker = maker
        self._random_use = RandomUse()
        self._tools: dict[str, Tool] = {}
        self._register(self._functions)

    async def __call__(self, episode: Episode) -> None:
        env: Any = None
        call = episode.call  # Tools without an environment have no seed to follow.
        if self._maker:
            own_random = OwnRandom(episode.runner, self._random_use)
            env = await _start(episode, self._maker, own_random)
            call = own_random.step
        functions = self._register([*self._functions, *_tool_methods(env)])
        reader = episode.runner.history.offer([self._tools[name].schema for name in functions])
        episode.info |= {"tool_calls": 0, "tool_errors": 0}
        try:
            while await self._turn(episode, reader, functions, call):
                pass
        finally:  # A truncated episode has its reward too.
            if hasattr(env, "get_reward") and episode.runner.has_reply:
                episode.add_reward(await call(env.get_reward))

    def _register(self, functions: list[Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
        """Describe those functions that are new, and return them all by name."""
        by_name: dict[str, Callable[..., Any]] = {}
        for fn in functions:
            tool = self._tools.get(getattr(fn, "__name__", "")) or Tool(fn)
            if tool.name in by_name:
                raise InputError(f"Two tools are named {tool.name}. Rename one.")
            self._tools[tool.name] = tool
            by_name[tool.name] = fn
        return by_name

    async def _turn(
        self,
        episode: Episode,
        reader: CallReader,
        functions: dict[str, Callable[..., Any]],
        call: Callable[..., Awaitable[Any]],
    ) -> bool:
        """Sample one reply and make its calls. Returns whether the model should go on.

        A mistake of the model's or a tool's is the model's to read, and is counted.
        """
        reply = await episode.reply()
        try:
            fields = episode.runner.history.calls_in_latest(reader)
        except ValueError as error:
            if reply.finish_reason == "length":
                return False
            episode.info["tool_errors"] += 1
            episode.messages.append({"role": "user", "content": f"Error: {first_line(error)}. {reader.advice}"})
            return True
        if not fields:
            return False
        # An id has nine letters and digits, which Mistral's templates insist on.
        tool_calls: list[dict[str, Any]] = [
            {"id": f"call{number:05}", "type": "function", "function": function}
            for number, function in enumerate(fields["tool_calls"], episode.info["tool_calls"])
        ]
        reply.message.update(fields, tool_calls=tool_calls)
        for tool_call in tool_calls:
            name = tool_call["function"]["name"]
            episode.info["tool_calls"] += 1
            try:
                if name not in functions:
                    raise NameError(f"there is no tool {name!r}. {suggest(name, functions)}")
                arguments = self._tools[name].arguments(tool_call["function"]["arguments"])
                result = _as_result(await call(functions[name], **arguments), name)
            except Exception as error:
                result = describe(error)
                episode.info["tool_errors"] += 1
                episode.info["tool_error"] = result
            episode.messages.append({"role": "tool", "tool_call_id": tool_call["id"], "name": name, "content": result})
        return True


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
