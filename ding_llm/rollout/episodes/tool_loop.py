"""The workflow in which the model calls functions until it answers."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ding_llm._core.failures import describe
from ding_llm._core.plugins import accepted
from ding_llm.data.chat.reasoning import reasoning_opener, split_reasoning
from ding_llm.data.chat.tool_text import CALL_FORMAT, read_calls
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError, first_line, suggest

from .env_loop import open_with
from .episode import Episode, Reply
from .own_random import OwnRandom, RandomUse
from .tool_schema import Tool

_NOT_TOOLS = ("reset", "get_reward")


class ToolLoop:
    """`env` is in TRL's form: `reset(**row)`, an optional `get_reward()`, and a tool for each other public method."""

    def __init__(self, tools: Sequence[Callable[..., Any]], env: EnvMaker | None = None) -> None:
        self._functions, self._env, self._use = list(tools), env, RandomUse()
        self._tools: dict[str, Tool] = {}
        self._describe(self._functions)

    async def __call__(self, episode: Episode) -> None:
        calls, env = OwnRandom(episode, self._use), None
        if self._env:
            row = episode.problem.row
            opening = await calls.start(self._env, lambda env: episode.call(env.reset, **accepted(env.reset, row)))
            episode._environment = env = calls.env
            if opening:
                open_with(episode, opening)
        methods = [name for name, _ in inspect.getmembers(type(env), _is_method) if name[0] != "_"]
        functions = self._describe(
            [*self._functions, *(getattr(env, name) for name in methods if name not in _NOT_TOOLS)]
        )
        episode._history.offer([self._tools[name].schema for name in functions])
        episode.info |= {"tool_calls": 0, "tool_errors": 0}
        try:
            while await self._turn(episode, functions, calls):
                pass
        finally:  # A truncated episode has its reward too.
            if hasattr(env, "get_reward") and any(each.completion for each in episode._turns):
                episode.add_reward(await calls.step(env.get_reward))  # type: ignore[union-attr]

    def _describe(self, functions: list[Callable[..., Any]]) -> dict[str, Callable[..., Any]]:
        named: dict[str, Callable[..., Any]] = {}
        for fn in functions:
            tool = self._tools.get(getattr(fn, "__name__", "")) or Tool(fn)
            if tool.name in named:
                raise InputError(f"Two tools are named {tool.name}. Rename one.")
            self._tools[tool.name], named[tool.name] = tool, fn
        return named

    async def _turn(self, episode: Episode, functions: dict[str, Callable[..., Any]], calls: OwnRandom) -> bool:
        """One reply and its calls. A mistake of the model's or a tool's is the model's to read, and is counted."""
        reply = await episode.reply()
        try:
            content, wanted = _read(episode, reply)
        except ValueError as error:
            if reply.finish_reason == "length":
                return False
            episode.info["tool_errors"] += 1
            episode.messages.append({"role": "user", "content": f"Error: {first_line(error)}. Write {CALL_FORMAT}"})
            return True
        # Nine letters and digits, which Mistral's templates insist on.
        ids = [f"call{episode.info['tool_calls'] + number:05}" for number in range(len(wanted))]
        if wanted:
            listed = [{"id": key, "type": "function", "function": call} for key, call in zip(ids, wanted, strict=True)]
            reply.message.update(content=content, tool_calls=listed)
        for key, call in zip(ids, wanted, strict=True):
            name = call["name"]
            episode.info["tool_calls"] += 1
            try:
                if name not in functions:
                    raise NameError(f"there is no tool {name!r}. {suggest(name, functions)}")
                result = str(await calls.step(functions[name], **self._tools[name].arguments(call["arguments"])))
            except Exception as error:
                episode.info["tool_errors"] += 1
                episode.info["tool_error"] = result = describe(error)
            episode.messages.append({"role": "tool", "tool_call_id": key, "name": name, "content": result})
        return bool(wanted)


def _is_method(member: Any) -> bool:
    return callable(member) and inspect.isfunction(inspect.unwrap(member))  # Also under `lru_cache`.


def _read(episode: Episode, reply: Reply) -> tuple[str, list[dict[str, Any]]]:
    tokenizer, ids = episode.tokenizer, reply.tokens
    prompt = list(episode._turns[-1].request.prompt)
    # With its special tokens, as the tags of a call may be such.
    text = tokenizer.decode(ids[:-1] if reply.finish_reason == "stop" else ids)
    if not split_reasoning(reasoning_opener(tokenizer, prompt) + text).answer:
        return text, []
    if getattr(tokenizer, "response_template", None):  # The model's own account of its format.
        parsed = tokenizer.parse_response(ids, prefix=prompt)
        calls = [each.get("function", each) for each in parsed.get("tool_calls") or []]
        if calls:
            reply.message.update(parsed)  # Its reasoning may be a field of its own.
        return parsed.get("content") or "", calls
    return read_calls(text)
