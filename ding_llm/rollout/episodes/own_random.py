"""Gives each episode of an environment its own stream of the global `random` and `numpy.random`.

There is only one global state, so calls can have their episode's stream only by taking turns. The rule: calls that
draw take turns. To find out whether they do, an environment's starts take turns for a short trial, and so do its steps.
A step that is slow gives its turn up, unless `rollout.repeatable` is set.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ding_llm._core.log import logger

from .runner import EpisodeRunner

_TRIAL_S = 0.25
_SLOW_S = 0.1
_SERIAL = (
    "The environment is slow and draws from the global `random` or `numpy.random`, so its calls run one at a time. "
    "Draw from self.np_random, or set rollout.isolate_random=false."
)
_SHARED = (
    "The global `random` or `numpy.random` was drawn from while the environment's calls overlapped, so this run will "
    "not repeat exactly, and some groups may not have shared their start. Draw from self.np_random, or set "
    "rollout.repeatable=true to make slow steps take turns too."
)


class RandomUse:
    """What is known of one environment. All its episodes share this."""

    def __init__(self) -> None:
        self.turns_left_s = {"start": _TRIAL_S, "step": _TRIAL_S}
        """For how much longer each kind of call takes turns: for ever, once one has drawn."""
        self.last_start_hung = False
        """Slow starts then give their turn up too, so that they do not queue up to hang one by one."""
        self.warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            self.warned.add(message)
            logger.warning(message)


@dataclass
class _Turn:
    lock: asyncio.Lock
    set_aside: Any = None
    """The process's own state, while an episode's is in its place."""


_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, _Turn] = WeakKeyDictionary()


class OwnRandom:
    """Makes the calls of one episode's environment."""

    def __init__(self, runner: EpisodeRunner, use: RandomUse) -> None:
        self._runner = runner
        self._use = use
        self._turns_left_s = use.turns_left_s
        self._turn = _turns.setdefault(asyncio.get_running_loop(), _Turn(asyncio.Lock()))
        self._rng_state: Any = None

    async def start(self, make_and_reset: Callable[[], Awaitable[Any]]) -> Any:
        try:
            result = await self._run("start", make_and_reset)
        except (TimeoutError, asyncio.CancelledError):
            self._use.last_start_hung = True
            raise
        self._use.last_start_hung = False
        if self._runner.settings.repeatable and self._turns_left_s["start"] == inf:
            self._turns_left_s["step"] = inf  # Its steps may first draw long after their trial.
        return result

    async def step(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await self._run("step", partial(self._runner.call, fn, *args, **kwargs))

    async def _run(self, kind: str, call: Callable[[], Awaitable[Any]]) -> Any:
        if not self._runner.settings.isolate_random:
            return await call()
        with ExitStack() as turn:
            if self._turns_left_s[kind] > 0:
                await self._take_turn(kind, turn)
            known_to_draw = self._turns_left_s[kind] == inf
            process_state = self._process_state()
            began = time.perf_counter()
            result = await call()
            if known_to_draw and self._turns_left_s[kind] == inf and time.perf_counter() - began > _SLOW_S:
                self._use.warn_once(_SERIAL)
            if not _same(process_state, self._process_state()):
                # A new trial shows who drew. Starts get only one, as a slow start holds the others up.
                if kind == "step" or _SHARED not in self._use.warned:
                    self._turns_left_s[kind] = max(self._turns_left_s[kind], _TRIAL_S)
                self._use.warn_once(_SHARED)
            return result

    def _process_state(self) -> Any:
        return self._turn.set_aside or _global_state()

    async def _take_turn(self, kind: str, turn: ExitStack) -> None:
        """Wait for the turn, and hold it until `turn` is closed."""

        def give_up() -> None:
            turn.close()
            if kind == "step":
                self._turns_left_s[kind] = 0

        with self._runner.clock.paused():
            await self._turn.lock.acquire()
        turn.callback(self._turn.lock.release)
        if self._turns_left_s[kind] <= 0:  # The trial ended during the wait.
            turn.close()
            return
        turn.enter_context(self._own_stream(kind))
        may_give_up = self._use.last_start_hung if kind == "start" else not self._runner.settings.repeatable
        if may_give_up:
            turn.callback(asyncio.get_running_loop().call_later(_TRIAL_S, give_up).cancel)

    @contextmanager
    def _own_stream(self, kind: str) -> Iterator[None]:
        state_before = self._rng_state or _seeded_state(self._runner.group_seed)
        self._turn.set_aside = _swap_state(state_before)
        began = time.perf_counter()
        try:
            yield
        finally:
            self._rng_state = _swap_state(self._turn.set_aside)
            self._turn.set_aside = None
            if _same(state_before, self._rng_state):
                self._turns_left_s[kind] -= time.perf_counter() - began
            else:
                self._turns_left_s[kind] = inf


def _seeded_state(seed: int) -> Any:
    # Not the seed itself, or an environment that only calls random.seed(seed) would leave no trace.
    return random.Random(f"{seed}").getstate(), np.random.RandomState([seed % 2**32, 1]).get_state()


def _global_state() -> Any:
    return random.getstate(), np.random.get_state()


def _swap_state(state: Any) -> Any:
    before = _global_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before


def _same(first: Any, second: Any) -> bool:
    first_python, (_, first_key, *first_rest) = first
    second_python, (_, second_key, *second_rest) = second
    return first_python == second_python and first_rest == second_rest and np.array_equal(first_key, second_key)
