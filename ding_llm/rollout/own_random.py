"""Gives each episode its own stream of the global random modules, if its environment draws from them."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..log import logger
from .episode import Episode

_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


class RandomUse:
    """What the first reset of an environment showed, for all its later episodes."""

    def __init__(self) -> None:
        self.is_global: bool | None = None


class OwnRandom:
    """Makes an environment's calls. There is only one global state, so calls that need it take turns."""

    def __init__(self, episode: Episode, use: RandomUse) -> None:
        self._episode, self._use = episode, use
        self._state: Any = None
        self.env: Any = None

    async def start(self, make: Callable[[], Any], reset: Callable[[Any], Awaitable[Any]]) -> Any:
        """Make `env`, and return what resetting it gives."""
        if self._use.is_global is not False:
            with self._episode._waiting():
                async with _lock():
                    if self._use.is_global is not False:
                        return await self._start_alone(make, reset)
        self.env = await self._episode.call(make)
        return await reset(self.env)

    async def step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._state is None or not self._episode._cfg.rollout.isolate_random:
            return await self._episode.call(step, *args, **kwargs)
        with self._episode._waiting():
            async with _lock():
                with self._swapped(self._state):
                    return await self._episode.call(step, *args, **kwargs)

    async def _start_alone(self, make: Callable[[], Any], reset: Callable[[Any], Awaitable[Any]]) -> Any:
        seed = self._episode.seed
        # Not the seed itself, or an environment that only calls random.seed(seed) would leave no trace.
        seeded = random.Random(f"{seed}").getstate(), np.random.RandomState([seed % 2**32, 1]).get_state()
        try:
            with self._swapped(seeded):
                self.env = await self._episode.call(make)
            with self._swapped(seeded):
                result = await reset(self.env)
        except TimeoutError:
            self._use.is_global = bool(self._use.is_global)  # The others should not queue up to hang one by one.
            raise
        if self._use.is_global is None:
            self._use.is_global = not _same(self._state, seeded)
            if self._use.is_global and self._episode._cfg.rollout.isolate_random:
                logger.info(
                    "The environment draws from a global random module, so its steps take turns, each episode with "
                    "its own stream. If they are slow, set rollout.isolate_random=false, or use self.np_random."
                )
        if not self._use.is_global:
            self._state = None
        return result

    @contextmanager
    def _swapped(self, state: Any) -> Iterator[None]:
        outer = _exchange(state)
        try:
            yield
        finally:
            self._state = _exchange(outer)


def _lock() -> asyncio.Lock:
    return _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())


def _exchange(state: Any) -> Any:
    before = random.getstate(), np.random.get_state()
    random.setstate(state[0])
    np.random.set_state(state[1])
    return before


def _same(first: Any, second: Any) -> bool:
    return first[0] == second[0] and all(map(np.array_equal, first[1], second[1]))
