"""The workflow that plays an agent which is a Python function, in this process."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import Any

from ding_llm._core.alarm_watch import running_user_code
from ding_llm._core.background import LoopThread, stack_of
from ding_llm._core.call_hook import raise_in_thread
from ding_llm._core.plugins import Registry
from ding_llm._core.programs import killing_programs_on_failure
from ding_llm.errors import InputError
from ding_llm.rollout.episodes.episode import Episode
from ding_llm.rollout.episodes.runner import EpisodeRunner
from ding_llm.rollout.episodes.step_thread import StepThread

from .run import AgentRun, no_reply_error, play_agent, quiet_variables, require_extra
from .session import AgentSession

_AGENT = Registry("agent")
_PROBE_S = 5.0


class _LoopBlocked(BaseException):
    """Some agent has blocked the loop that all share. It is no `Exception`, as the episode has not failed."""


class _SharedLoop:
    """The event loop of async agents. They share it, as a client or a lock at a module's top level is bound to one.

    It is not the endpoint's, so that an agent may also make a blocking call to that.
    """

    def __init__(self) -> None:
        self._thread = LoopThread("ding-agents")
        self._blocked_at: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    async def run(self, work: Awaitable[Any]) -> Any:
        running = asyncio.wrap_future(self._thread.start(_as_users_code(work)))
        try:
            await asyncio.wait([running, self._blocked_at], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
        if self._blocked_at.done():
            raise _LoopBlocked(self._blocked_at.result())
        return running.result()

    async def check(self, timeout_s: float) -> None:
        """If the loop does not respond, leave it behind, and tell all who run on it."""
        probe = asyncio.wrap_future(self._thread.start(asyncio.sleep(0)))
        await asyncio.wait([probe], timeout=timeout_s)
        if not probe.done() and not self._blocked_at.done():
            self._blocked_at.set_result(stack_of(self._thread.thread))
            raise_in_thread(self._thread.thread, asyncio.CancelledError)
            _shared_loop.cache_clear()
        if self._blocked_at.done():
            raise _LoopBlocked(self._blocked_at.result())


@cache
def _shared_loop(episodes_loop: asyncio.AbstractEventLoop) -> _SharedLoop:
    return _SharedLoop()


class AgentFunction:
    """A plain function has a thread for each episode. An async one runs on the agents' event loop."""

    def __init__(self, source: Callable[..., Any] | str) -> None:
        require_extra()
        os.environ.update(quiet_variables(os.environ))  # Some libraries read them on import.
        self._fn = _AGENT.get(source) if isinstance(source, str) else source
        self._has_played = False
        try:
            inspect.signature(self._fn).bind(None)
        except TypeError:
            raise InputError(
                f"An agent is a function of one argument, which has base_url, api_key and problem, unlike "
                f"{self._fn!r:.60}."
            ) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return AgentFunction, (self._fn,)  # A collector's process needs the variables too.

    async def __call__(self, episode: Episode) -> Any:
        runner = episode.runner
        try:
            # A key in a global shows among the first episodes. Later, one without a call is only a failure.
            return await play_agent(episode, partial(self._call, runner, self._fn), must_call=not self._has_played)
        except _LoopBlocked as blocked:
            # Which agent it was is not known. Each starts again, alone on a loop, so that only that one fails.
            runner.end_reason = None
            del episode.problem
            episode.info = {"blocked_loop": str(blocked)}
            return await play_agent(episode, partial(self._call, runner, self._on_own_loop))
        finally:
            self._has_played = True

    def _on_own_loop(self, run: AgentRun) -> Any:
        return asyncio.run(_as_users_code(self._fn(run)))

    async def _call(
        self, runner: EpisodeRunner, fn: Callable[[AgentRun], Any], run: AgentRun, session: AgentSession
    ) -> Any:
        timeout_s = runner.settings.step_timeout_s
        loop = None
        with killing_programs_on_failure(), runner.clock.waiting():
            thread = StepThread()
            called = thread.submit(partial(fn, run))
            try:
                async with runner.clock.step_limit() as deadline:
                    result = await called
                    if not inspect.isawaitable(result):
                        return result
                    thread.close()
                    loop = _shared_loop(asyncio.get_running_loop())
                    return await loop.run(result)
            except TimeoutError:
                if not deadline.expired():
                    raise
                error = no_reply_error(timeout_s)
                if loop:
                    await loop.check(min(_PROBE_S, timeout_s))
                else:
                    error.add_note(f"It was here:\n{thread.stack()}")
                raise error from None
            finally:
                if called.cancelled():
                    thread.abandon()
                thread.close()


async def _as_users_code(work: Awaitable[Any]) -> Any:
    try:
        with running_user_code():
            return await work
    except SystemExit as error:  # It cannot pass through an event loop.
        raise RuntimeError(f"The agent raised {error!r}.") from error
