"""One episode's session of an OpenEnv environment, in this process or on a server. Both speak the server's JSON."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, get_args, get_type_hints

from pydantic import TypeAdapter, ValidationError

from ding_llm._core.failures import describe
from ding_llm._core.plugins import accepted
from ding_llm.envs.making import EnvMaker
from ding_llm.errors import InputError

from .env_loop import close_env
from .episode import Episode
from .mcp_connection import ServerError, ToolError
from .own_random import OwnRandom, RandomUse

_RETRY_S = 0.05


class Result(NamedTuple):
    observation: dict[str, Any]
    reward: float | None
    done: bool


class Session(NamedTuple):
    start: Result
    action_schema: dict[str, Any]
    step: Callable[[dict[str, Any]], Awaitable[Result]]
    """Raises `ToolError` for an action that the environment's type refuses."""


class LocalSessions:
    """Makes an instance for each episode, and calls it as OpenEnv's server would."""

    def __init__(self, maker: EnvMaker) -> None:
        self._maker = maker
        self._random_use = RandomUse()

    @asynccontextmanager
    async def open(self, episode: Episode, reset_arguments: dict[str, Any]) -> AsyncIterator[Session]:
        from openenv.core.env_server import deserialize_action

        own_random = OwnRandom(episode.runner, self._random_use)
        env: Any = None
        async with AsyncExitStack() as stack:

            async def make_and_reset() -> Any:
                nonlocal env
                env = await episode.call(self._maker)
                stack.push_async_callback(close_env, episode, env)
                if hasattr(env, "mcp_session"):
                    await stack.enter_async_context(env.mcp_session())
                reset = _method(env, "reset")
                return await episode.call(reset, **accepted(reset, reset_arguments))

            start = _result_of(await own_random.start(make_and_reset))
            action_class = _action_class(env)

            async def step(fields: dict[str, Any]) -> Result:
                try:
                    action = deserialize_action(fields, action_class)
                except ValidationError as error:
                    raise ToolError(f"Error: invalid action: {error.errors()[0]['msg']}") from None
                return _result_of(await own_random.step(_method(env, "step"), action))

            yield Session(start, action_class.model_json_schema(), step)


class RemoteSessions:
    """Opens a session on the server for each episode. If the server is full, episodes queue for it."""

    def __init__(self, maker: EnvMaker) -> None:
        self._maker = maker
        self._action_schema: dict[str, Any] | None = None
        self._queue = asyncio.Lock()
        self._was_full = False
        self._open_sessions = 0
        self._last_closed = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteSessions, (self._maker,)  # Another process has its own queue.

    @asynccontextmanager
    async def open(self, episode: Episode, reset_arguments: dict[str, Any]) -> AsyncIterator[Session]:
        client = self._maker()
        try:
            start = await self._start_in_turn(episode, client, _as_json(reset_arguments))
            self._open_sessions += 1
            try:
                if self._action_schema is None:
                    self._action_schema = await episode.call(client.action_schema)
                yield Session(start, self._action_schema, partial(_remote_step, episode, client))
            finally:
                self._open_sessions -= 1
                self._last_closed = time.monotonic()
        finally:
            await _disconnect(episode, client)

    async def _start_in_turn(self, episode: Episode, client: Any, reset_arguments: dict[str, Any]) -> Result:
        settings = episode.runner.settings
        began = time.monotonic()
        with episode.runner.clock.paused():
            if not self._was_full and (start := await _try_start(episode, client, reset_arguments)):
                return start
            self._was_full = True
            async with self._queue:
                while not (start := await _try_start(episode, client, reset_arguments)):
                    # With `repeatable`, the episodes that hold the sessions wait for this one.
                    frees_a_session = self._open_sessions and not settings.repeatable
                    waited_s = time.monotonic() - max(began, self._last_closed)
                    if not frees_a_session and waited_s > settings.step_timeout_s:
                        raise ServerError(
                            f"The OpenEnv server has had no free session for rollout.step_timeout_s="
                            f"{settings.step_timeout_s:g}. Raise its max_concurrent_envs, or lower "
                            "rollout.max_concurrent_episodes to that."
                        )
                    await asyncio.sleep(_RETRY_S)
                return start


async def _try_start(episode: Episode, client: Any, reset_arguments: dict[str, Any]) -> Result | None:
    """Connect and reset. None if the server is full."""

    async def reset() -> Any:
        await client.__aenter__()
        return await client.reset(**reset_arguments)

    try:
        result = await episode.call(reset)
    except RuntimeError as error:
        if not str(error).endswith("(code: CAPACITY_REACHED)"):
            raise
        await _disconnect(episode, client)
        return None
    except ConnectionError as error:
        raise ServerError(f"Cannot reach the OpenEnv server: {describe(error)}") from None
    return Result(result.observation, result.reward, result.done)


async def _remote_step(episode: Episode, client: Any, fields: dict[str, Any]) -> Result:
    async def step() -> Any:
        return await client.step(fields)

    try:
        result = await episode.call(step)
    except RuntimeError as error:
        if str(error).endswith("(code: VALIDATION_ERROR)"):
            raise ToolError("Error: invalid action.") from None
        raise
    return Result(result.observation, result.reward, result.done)


async def _disconnect(episode: Episode, client: Any) -> None:
    with episode.runner.clock.waiting(), suppress(TimeoutError):
        async with asyncio.timeout(episode.runner.settings.step_timeout_s):
            await client.close()


def _method(env: Any, name: str) -> Any:
    """The async form of `reset` or `step` if the environment has one of its own, and else the plain one."""
    from openenv.core.env_server import Environment

    is_inherited = getattr(type(env), f"{name}_async") is getattr(Environment, f"{name}_async")
    return getattr(env, name if is_inherited else f"{name}_async")


def _action_class(env: Any) -> Any:
    """The type of the environment's actions, from the annotation of `step` or from `Environment[MyAction, ...]`."""
    from openenv.core.env_server import Action

    candidates = []
    with suppress(NameError):
        candidates.append(get_type_hints(env.step).get(next(iter(inspect.signature(env.step).parameters))))
    for kind in type(env).__mro__:
        candidates += [argument for base in vars(kind).get("__orig_bases__", ()) for argument in get_args(base)]
    for candidate in candidates:
        if isinstance(candidate, type) and issubclass(candidate, Action) and candidate is not Action:
            return candidate
    if hasattr(env, "mcp_session"):
        return Action
    raise InputError(f"The actions of {type(env).__name__} have no type. Annotate it: step(self, action: MyAction).")


def _result_of(observation: Any) -> Result:
    return Result(_as_json(observation.model_dump(exclude={"reward", "done"})), observation.reward, observation.done)


def _as_json(value: Any) -> Any:
    return TypeAdapter(Any).dump_python(value, mode="json", fallback=str)
