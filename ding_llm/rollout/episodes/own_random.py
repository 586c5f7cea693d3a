"""Gives each episode its own stream of the global random modules.

There is only one global state, so a call has its stream only while it holds the turn. Starts that draw always take
turns, as a group must share its start. Steps do so only while they are quick. Calls that overlap are watched, so a draw
is noticed whenever it comes.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ding_llm._core.log import logger

from .episode import Episode

# Calls may hold the turn this long in all, plus a little for each if they draw. A single one gives way after a second.
_PATIENCE_S, _PATIENCE_PER_CALL_S, _LONGEST_S = 0.25, 0.005, 1.0
_SLOW_STARTS = (
    "The environment's start is slow and draws from the global `random` or `numpy.random`, so episodes start one at a "
    "time. Draw from self.np_random, or set rollout.isolate_random=false."
)
_SHARED_STARTS = (
    "The global `random` or `numpy.random` was drawn from while episodes started side by side, so some groups may not "
    "have shared their start. From now on, starts take turns. To avoid that, draw from self.np_random."
)
_SHARED_STEPS = (
    "The global `random` or `numpy.random` was drawn from while steps overlapped, so this run will not repeat exactly. "
    "Draw from self.np_random, or set rollout.repeatable=true to make slow steps take turns too."
)


@dataclass
class _Calls:
    """What an environment's starts, or its steps, have shown so far."""

    tried: bool = False
    draws: bool = False
    patience: float = _PATIENCE_S
    hung: bool = False
    """The latest ran out of time. The others should not queue up to hang one by one."""


@dataclass
class RandomUse:
    """One for all the episodes of an environment."""

    starts: _Calls = field(default_factory=_Calls)
    steps: _Calls = field(default_factory=_Calls)
    warned: set[str] = field(default_factory=set)

    def saw_draw(self, calls: _Calls) -> bool:
        """Whether it is put down to these calls. During a start, it may have been a step's."""
        if calls is self.starts and self.steps.draws and self.steps.patience <= 0:
            return False
        if not calls.draws:
            calls.draws, calls.patience = True, _PATIENCE_S
        return True

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning(message)


@dataclass
class _Turn:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    set_aside: Any = None
    """The process's own state, while an episode's is in its place."""

    def process_state(self) -> Any:
        return self.set_aside or _state()


_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, _Turn] = WeakKeyDictionary()


class OwnRandom:
    """Makes the calls of one episode's environment."""

    def __init__(self, episode: Episode, use: RandomUse) -> None:
        self._episode, self._use, self._settings = episode, use, episode._cfg.rollout
        self._turn = _turns.setdefault(asyncio.get_running_loop(), _Turn())
        self._stream: Any = None
        self.env: Any = None

    async def start(self, make: Callable[[], Any], reset: Callable[[Any], Awaitable[Any]]) -> Any:
        """Make `env`, and return what resetting it gives."""

        async def both() -> Any:
            self.env = await self._episode.call(make)
            return await reset(self.env)

        return await self._run(self._use.starts, both)

    async def step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.env is None:  # Tools without an environment have no seed to follow.
            return await self._episode.call(step, *args, **kwargs)
        return await self._run(self._use.steps, lambda: self._episode.call(step, *args, **kwargs))

    async def _run(self, calls: _Calls, call: Callable[[], Awaitable[Any]]) -> Any:
        if not self._settings.isolate_random:
            return await call()
        with ExitStack() as held:
            if self._takes_turns(calls):
                await self._take_turn(calls, held)
            before = self._turn.process_state()
            try:
                result, calls.hung = await call(), False
                return result
            except (TimeoutError, asyncio.CancelledError):
                calls.hung = True
                raise
            finally:
                if not _same(before, self._turn.process_state()) and self._use.saw_draw(calls):
                    self._use.warn_once(_SHARED_STARTS if calls is self._use.starts else _SHARED_STEPS)

    def _takes_turns(self, calls: _Calls) -> bool:
        return calls.patience > 0 or self._however_slow(calls)

    def _however_slow(self, calls: _Calls) -> bool:
        starts = self._use.starts
        return (calls is starts or self._settings.repeatable) and (not calls.tried or calls.draws or starts.draws)

    async def _take_turn(self, calls: _Calls, held: ExitStack) -> None:
        """Until `held` is closed, which a slow call does not wait for."""
        with self._episode._queued():
            await self._turn.lock.acquire()
        held.callback(self._turn.lock.release)
        if not self._takes_turns(calls):  # The calls ahead have proved slow.
            held.close()
            return
        held.enter_context(self._own_stream(calls))

        def give_way() -> None:
            self._check_stream(calls)
            if calls.hung or not self._however_slow(calls):
                held.close()

        seconds = _LONGEST_S if self._however_slow(calls) else min(calls.patience, _LONGEST_S)
        held.callback(asyncio.get_running_loop().call_later(seconds, give_way).cancel)

    @contextmanager
    def _own_stream(self, calls: _Calls) -> Iterator[None]:
        self._stream = self._stream or _seeded(self._episode.seed)
        self._turn.set_aside = _exchange(self._stream)
        began, overhead = time.perf_counter(), self._episode._overhead_s
        try:
            yield
        finally:
            spent = time.perf_counter() - began
            self._check_stream(calls)
            self._stream, self._turn.set_aside = _exchange(self._turn.set_aside), None
            if calls.draws:  # A busy machine must not make quick calls pass for slow ones.
                spent -= self._episode._overhead_s - overhead + _PATIENCE_PER_CALL_S
            if calls.tried or calls is self._use.steps:  # The first start may have had to import something.
                calls.patience -= spent
            calls.tried = True
            if calls is self._use.starts and calls.draws and calls.patience <= 0:
                self._use.warn_once(_SLOW_STARTS)

    def _check_stream(self, calls: _Calls) -> None:
        if not calls.draws and not _same(self._stream, _state()):
            self._use.saw_draw(calls)


def _seeded(seed: int) -> Any:
    # Not the seed itself, or an environment that only calls random.seed(seed) would leave no trace.
    return random.Random(f"{seed}").getstate(), np.random.RandomState([seed % 2**32, 1]).get_state()


def _state() -> Any:
    return random.getstate(), np.random.get_state()


def _exchange(state: Any) -> Any:
    before = _state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before


def _same(first: Any, second: Any) -> bool:
    return first[0] == second[0] and first[1][2:] == second[1][2:] and np.array_equal(first[1][1], second[1][1])
