"""Plays many episodes at once: their workflows on the background event loop, and the engine on this thread."""

import asyncio
import itertools
import queue
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from ding_llm._core import background
from ding_llm.config.schema import RolloutConfig
from ding_llm.errors import InputError
from ding_llm.rollout.engine import Completion, Engine, Request

from .episode import Episode

Workflow: TypeAlias = Callable[[Episode], Awaitable[Any]]

# The engine waits for steps that are about to end: batches are fuller, and the same in every run. It waits this long
# in all, plus a little for each turn. Steps that use that up are slow, and it never waits for them again.
_PATIENCE_S, _PATIENCE_PER_TURN_S = 0.25, 0.005
_sessions = itertools.count()


class Driver:
    def __init__(self, settings: RolloutConfig, engine: Engine, episodes: Sequence[tuple[Episode, Workflow]]) -> None:
        self._settings, self._engine, self._waiting = settings, engine, deque(episodes)
        self._active: dict[int, Future[None]] = {}
        # From the loop: (session, request, its answer), or (session, None, None) at an episode's end.
        self._inbox: queue.SimpleQueue[tuple[int, Any, Any]] = queue.SimpleQueue()
        self._new: list[tuple[int, Request, Future[Completion]]] = []
        self._submitted: dict[int, tuple[int, Future[Completion]]] = {}
        self._asked: Counter[int] = Counter()
        self._patience = _PATIENCE_S

    def run(self) -> None:
        if self._engine.pending():
            raise RuntimeError("Episodes need an idle engine, or they would swallow the completions of other requests.")
        try:
            while self._gather():
                for session, request, answer in sorted(self._new, key=lambda each: each[0]):
                    self._submit(session, request, answer)
                self._new.clear()
                for completion in self._engine.step():
                    session, answer = self._submitted.pop(completion.request_id)
                    self._answered(session)
                    answer.set_result(completion)
        finally:
            for session, playing in list(self._active.items()):
                playing.cancel()
                self._drop(session)

    def _gather(self) -> bool:
        """Take in requests and ends until the engine should work. False once all episodes are over."""
        while True:
            while self._waiting and len(self._active) < self._settings.max_concurrent_episodes:
                self._start(*self._waiting.popleft())
            if not self._active:
                return False
            stepping = len(self._asked) < len(self._active)
            try:
                if not self._asked or (stepping and self._settings.repeatable):
                    session, request, answer = self._next_event()
                else:
                    began = time.perf_counter()
                    session, request, answer = self._inbox.get(timeout=max(self._patience, 0) * stepping)
                    self._patience -= (time.perf_counter() - began) * stepping
            except queue.Empty:
                self._patience *= not stepping
                return True
            if request is None:
                self._drop(session)
            elif session in self._active and answer.set_running_or_notify_cancel():
                self._new.append((session, request, answer))
                self._asked[session] += 1

    def _next_event(self) -> tuple[int, Any, Any]:
        """Each episode has its own deadlines, which work for as long as the event loop does."""
        seconds = self._settings.step_timeout_s
        while True:
            try:
                return self._inbox.get(timeout=seconds)
            except queue.Empty:
                if not wait([background.start(asyncio.sleep(0))], seconds).done:
                    raise TimeoutError(
                        f"Async code has blocked all episodes for over rollout.step_timeout_s={seconds:g}. "
                        f"Pass blocking work to `await episode.call(...)`. It is here:\n{background.abandon_loop()}"
                    ) from None

    def _start(self, episode: Episode, workflow: Workflow) -> None:
        session = next(_sessions)
        self._active[session] = playing = background.start(episode._play(workflow, partial(self._ask, session)))
        playing.add_done_callback(lambda _: self._inbox.put((session, None, None)))
        self._earn_patience()

    async def _ask(self, session: int, request: Request) -> Completion:
        answer: Future[Completion] = Future()
        self._inbox.put((session, replace(request, session=session), answer))
        return await asyncio.wrap_future(answer)

    def _submit(self, session: int, request: Request, answer: Future[Completion]) -> None:
        try:
            self._submitted[self._engine.submit(request)] = session, answer
        except InputError as error:
            self._answered(session)
            answer.set_exception(error)

    def _answered(self, session: int) -> None:
        self._asked[session] -= 1
        if not self._asked[session]:
            del self._asked[session]
        self._earn_patience()

    def _earn_patience(self) -> None:
        self._patience += _PATIENCE_PER_TURN_S * (self._patience > 0)

    def _drop(self, session: int) -> None:
        del self._active[session]
        if self._asked.pop(session, 0):
            self._new = [each for each in self._new if each[0] != session]
            for request_id in [key for key, (owner, _) in self._submitted.items() if owner == session]:
                self._engine.abort(request_id)
                del self._submitted[request_id]
        self._engine.release(session)
