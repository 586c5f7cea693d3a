"""Plays many episodes at once: their workflows on the background event loop, and the engine on this thread."""

import asyncio
import itertools
import queue
import time
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from ding_llm._core import background
from ding_llm.config.schema import RolloutConfig
from ding_llm.errors import InputError
from ding_llm.rollout.engine import Completion, Engine, Request
from ding_llm.rollout.steering import Steering

from .episode import Episode

Workflow: TypeAlias = Callable[[Episode], Awaitable[Any]]

# The engine waits for steps that are about to end: batches are fuller, and the same in every run. It waits this long
# in all, plus a little for each turn. Steps that use that up are slow, and it never waits for them again.
_WAIT_BUDGET_S = 0.25
_WAIT_PER_TURN_S = 0.005
_sessions = itertools.count()


class _Asked(NamedTuple):
    """An episode waits for `answer`."""

    session: int
    request: Request
    answer: Future[Completion]


class _Withdrawn(NamedTuple):
    """An episode no longer waits for `answer`."""

    answer: Future[Completion]


class _Finished(NamedTuple):
    """An episode is over."""

    session: int


_Message: TypeAlias = _Asked | _Withdrawn | _Finished


class Driver:
    """Each episode is one session of the engine, and each further branch of it another.

    The loop's thread reaches this object only through its inbox.
    """

    def __init__(
        self, settings: RolloutConfig, engine: Engine, episodes: Sequence[tuple[Episode, Workflow]], max_active: int
    ) -> None:
        self._settings = settings
        self._max_active = max_active
        self._engine = engine
        self._steering = Steering(engine)
        self._unstarted = deque(episodes)
        self._active: dict[int, Future[None]] = {}
        """By session."""
        self._branch_sessions: defaultdict[int, dict[int, int]] = defaultdict(dict)
        """By the episode's session, and then by the number of the branch."""
        self._inbox: queue.SimpleQueue[_Message] = queue.SimpleQueue()
        self._unsubmitted: list[_Asked] = []
        self._submitted: dict[int, _Asked] = {}
        """By the engine's request id."""
        self._open_requests: Counter[int] = Counter()
        """By session, for the episodes that wait for the engine."""
        self._wait_budget_s = _WAIT_BUDGET_S

    def run(self) -> None:
        """Play all episodes to their end."""
        if self._engine.pending():
            raise RuntimeError("Episodes need an idle engine, or they would swallow the completions of other requests.")
        try:
            while self._gather():
                for asked in sorted(self._unsubmitted, key=lambda asked: asked.session):
                    self._submit(asked)
                self._unsubmitted.clear()
                for completion in self._steering.step():
                    asked = self._submitted.pop(completion.request_id)
                    self._close_request(asked.session)
                    asked.answer.set_result(completion)
        finally:
            for session, playing in list(self._active.items()):
                playing.cancel()
                self._drop(session)

    def _gather(self) -> bool:
        """Start episodes and take in their messages until the engine should work. False once all episodes are over."""
        while True:
            while self._unstarted and len(self._active) < self._max_active:
                self._start(*self._unstarted.popleft())
            if not self._active:
                return False
            message = self._next_message()
            if message is None:
                return True
            if isinstance(message, _Finished):
                playing = self._active[message.session]
                self._drop(message.session)
                if not playing.cancelled():
                    playing.result()  # Raises an error that is to stop the run.
            elif isinstance(message, _Withdrawn):
                self._withdraw(message.answer)
            elif message.session in self._active and message.answer.set_running_or_notify_cancel():
                self._unsubmitted.append(message)
                self._open_requests[message.session] += 1

    def _next_message(self) -> _Message | None:
        """The next message of an episode, or None if the engine should not wait for one."""
        if not self._open_requests:
            return self._wait_for_message()
        if len(self._open_requests) == len(self._active):  # No episode is in a step.
            return None if self._inbox.empty() else self._inbox.get()
        if self._settings.repeatable:
            return self._wait_for_message()
        began = time.perf_counter()
        try:
            message = self._inbox.get(timeout=max(self._wait_budget_s, 0))
        except queue.Empty:
            self._wait_budget_s = 0
            return None
        self._wait_budget_s -= time.perf_counter() - began
        return message

    def _wait_for_message(self) -> _Message:
        """Wait for as long as the event loop responds. Each episode has its own deadlines there."""
        timeout_s = self._settings.step_timeout_s
        while True:
            try:
                return self._inbox.get(timeout=timeout_s)
            except queue.Empty:
                if not wait([background.start(asyncio.sleep(0))], timeout_s).done:
                    raise TimeoutError(
                        f"Async code has blocked all episodes for over rollout.step_timeout_s={timeout_s:g}. "
                        f"Pass blocking work to `await episode.call(...)`. It is here:\n{background.abandon_loop()}"
                    ) from None

    def _start(self, episode: Episode, workflow: Workflow) -> None:
        session = next(_sessions)
        playing = background.start(episode.runner.play(partial(workflow, episode), partial(self._complete, session)))
        self._active[session] = playing
        playing.add_done_callback(lambda _: self._inbox.put(_Finished(session)))
        self._extend_wait_budget()

    async def _complete(self, session: int, request: Request) -> Completion:
        """On the event loop: hand a request to the engine's thread, and await its completion."""
        answer: Future[Completion] = Future()
        self._inbox.put(_Asked(session, request, answer))
        try:
            return await asyncio.wrap_future(answer)
        except asyncio.CancelledError:
            self._inbox.put(_Withdrawn(answer))
            raise

    def _submit(self, asked: _Asked) -> None:
        session = asked.session
        if branch := asked.request.session:
            session = self._branch_sessions[session].setdefault(branch, next(_sessions))
        try:
            self._submitted[self._steering.submit(replace(asked.request, session=session))] = asked
        except InputError as error:
            self._close_request(asked.session)
            asked.answer.set_exception(error)

    def _withdraw(self, answer: Future[Completion]) -> None:
        for asked in self._abort(lambda asked: asked.answer is answer):
            self._close_request(asked.session)

    def _abort(self, matches: Callable[[_Asked], bool]) -> list[_Asked]:
        """Take the open requests that match out of the queue and the engine, and return them."""
        aborted = list(filter(matches, self._unsubmitted))
        self._unsubmitted = [asked for asked in self._unsubmitted if not matches(asked)]
        for request_id in [key for key, asked in self._submitted.items() if matches(asked)]:
            self._steering.abort(request_id)
            aborted.append(self._submitted.pop(request_id))
        return aborted

    def _close_request(self, session: int) -> None:
        self._open_requests[session] -= 1
        if not self._open_requests[session]:
            del self._open_requests[session]
        self._extend_wait_budget()

    def _extend_wait_budget(self) -> None:
        if self._wait_budget_s > 0:
            self._wait_budget_s += _WAIT_PER_TURN_S

    def _drop(self, session: int) -> None:
        """Forget an episode, with its open requests and its cache."""
        del self._active[session]
        if self._open_requests.pop(session, 0):
            self._abort(lambda asked: asked.session == session)
        for held in (session, *self._branch_sessions.pop(session, {}).values()):
            self._engine.release(held)
