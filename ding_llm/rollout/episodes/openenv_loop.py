"""The workflow that plays one episode of an OpenEnv environment."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from ding_llm._core.failures import describe
from ding_llm.data.chat.reasoning import split_reasoning
from ding_llm.envs.making import EnvMaker

from .env_loop import add_first_observation
from .episode import Episode
from .mcp_connection import ServerError, ToolError, as_text, parts_of, text_or_parts
from .openenv_session import LocalSessions, RemoteSessions, Result, Session
from .schema_tool import SchemaTool
from .tool_loop import ToolCalls


class OpenEnvLoop:
    """The type of its actions decides how the model acts: by whole replies, by the tool `step`, or by its own tools."""

    def __init__(self, maker: EnvMaker) -> None:
        self._sessions = RemoteSessions(maker) if maker.is_remote else LocalSessions(maker)

    async def __call__(self, episode: Episode) -> None:
        async with self._sessions.open(episode, episode.problem.row | {"seed": episode.seed}) as session:
            if opening := _as_text(session.start):
                add_first_observation(episode, opening)
            try:
                await _Game(episode, session).play()
            finally:  # The episode is the environment's to score, also if the model never acted.
                if episode.runner.has_reply:
                    episode.add_reward(0)


class _Game:
    def __init__(self, episode: Episode, session: Session) -> None:
        self._episode = episode
        self._session = session
        self._done = False

    async def play(self) -> None:
        schema = self._session.action_schema
        fields = {name: field for name, field in schema.get("properties", {}).items() if name != "metadata"}
        first: dict[str, Any] = next(iter(fields.values()), {})
        if not fields or {"tool_name", "arguments"} <= fields.keys():
            await self._play_with_tools()
        elif len(fields) == 1 and first.get("type") == "string" and not first.keys() & {"enum", "const"}:
            await self._play_with_replies(*fields)
        else:
            await self._play_with_actions(schema | {"properties": fields})
        if self._done:
            self._episode.end()

    async def _play_with_replies(self, field: str) -> None:
        while not self._done:
            reply = await self._episode.reply()
            try:
                observed = _as_text(await self._step({field: split_reasoning(reply.text).answer}))
            except ToolError as error:
                observed = str(error)
            if observed or not self._done:
                self._episode.messages.append({"role": "user", "content": observed})

    async def _play_with_actions(self, schema: dict[str, Any]) -> None:
        async def step(**fields: Any) -> str:
            return _as_text(await self._step(fields))

        description = schema.pop("description", "Act in the environment.")
        calls = self._offer([SchemaTool({"name": "step", "description": description, "parameters": schema}, step)])
        while not self._done:
            if not await calls.turn():  # Or the model could leave a game that it is losing.
                calls.complain("the reply has no call of step")

    async def _play_with_tools(self) -> None:
        listed = (await self._session.step({"type": "list_tools"})).observation
        if not listed.get("tools"):
            raise ServerError(f"The OpenEnv environment lists no tools: {listed}")
        calls = self._offer([SchemaTool(tool, partial(self._call_tool, tool["name"])) for tool in listed["tools"]])
        while not self._done and await calls.turn():
            pass

    def _offer(self, tools: list[SchemaTool]) -> ToolCalls:
        async def call(tool: Callable[..., Any], /, **arguments: Any) -> Any:
            if self._done:
                return "The episode is over."
            try:
                return await tool(**arguments)  # The session applies the time limit.
            except ToolError:
                raise
            except Exception as error:
                raise ServerError(f"The environment's step failed: {describe(error)}") from error

        return ToolCalls(self._episode, [(tool, tool) for tool in tools], call)

    async def _call_tool(self, name: str, /, **arguments: Any) -> Any:
        observation = (await self._step({"type": "call_tool", "tool_name": name, "arguments": arguments})).observation
        if error := observation.get("error"):
            raise ToolError(error["message"])
        result = observation.get("result")
        if not (isinstance(result, dict) and isinstance(result.get("content"), list)):
            return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        if result.get("is_error") or result.get("isError"):
            raise ToolError(as_text(parts_of(result)))
        return text_or_parts(parts_of(result))

    async def _step(self, action: dict[str, Any]) -> Result:
        result = await self._session.step(action)
        self._episode.add_reward(result.reward or 0)
        self._done = result.done
        return result


def _as_text(result: Result) -> str:
    """An observation's only field if that is text, and else all its fields as JSON. `metadata` is not for the model."""
    fields = {name: value for name, value in result.observation.items() if name != "metadata"}
    match list(fields.values()):
        case []:
            return ""
        case [str(text)]:
            return text
    return json.dumps(fields, ensure_ascii=False)
