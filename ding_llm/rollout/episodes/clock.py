"""The deadlines of an episode."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from ding_llm.config.schema import RolloutConfig


class EpisodeClock:
    """Runs on the episode's event loop.

    It calls `on_timeout` once the episode has taken `rollout.episode_timeout_s`, and `on_stall` whenever its workflow
    has spent `rollout.step_timeout_s` outside the waits that it is told of.
    """

    def __init__(self, settings: RolloutConfig, on_timeout: Callable[[], None], on_stall: Callable[[], None]) -> None:
        self._settings = settings
        self._on_timeout = on_timeout
        self._on_stall = on_stall
        self._deadline: asyncio.TimerHandle | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._step_limits: set[asyncio.Timeout] = set()
        self._waits = 0
        self._open_requests = 0
        self._running = False

    def start(self) -> None:
        self._running = True
        if self._settings.episode_timeout_s:
            self._set_deadline(self._settings.episode_timeout_s)
        self._reset_watchdog()

    def stop(self) -> None:
        self._running = False
        if self._deadline:
            self._deadline.cancel()
        self._reset_watchdog()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Rest the watchdog during a wait that has a limit of its own."""
        self._waits += 1
        self._reset_watchdog()
        try:
            yield
        finally:
            self._waits -= 1
            self._reset_watchdog()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Rest the watchdog and each `step_limit` during a wait for the engine."""
        self._open_requests += 1
        self._reset_step_limits()
        try:
            with self.waiting():
                yield
        finally:
            self._open_requests -= 1
            self._reset_step_limits()

    @asynccontextmanager
    async def step_limit(self) -> AsyncIterator[asyncio.Timeout]:
        """Raise `TimeoutError` once the block has spent `rollout.step_timeout_s` without asking for a reply."""
        with self.waiting():
            async with asyncio.timeout_at(self._step_deadline()) as limit:
                self._step_limits.add(limit)
                try:
                    yield limit
                finally:
                    self._step_limits.remove(limit)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the episode's deadline and the watchdog during a wait for other episodes."""
        remaining_s = 0.0
        if self._deadline:
            remaining_s = self._deadline.when() - asyncio.get_running_loop().time()
            if remaining_s > 0:
                self._deadline.cancel()
        try:
            with self.waiting():
                yield
        finally:
            if remaining_s > 0:
                self._set_deadline(remaining_s)

    def _step_deadline(self) -> float | None:
        return None if self._open_requests else asyncio.get_running_loop().time() + self._settings.step_timeout_s

    def _reset_step_limits(self) -> None:
        for limit in self._step_limits:
            if not limit.expired():
                limit.reschedule(self._step_deadline())

    def _set_deadline(self, seconds: float) -> None:
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._on_timeout)

    def _reset_watchdog(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if self._running and not self._waits:
            self._watchdog = asyncio.get_running_loop().call_later(self._settings.step_timeout_s, self._stalled)

    def _stalled(self) -> None:
        self._on_stall()
        self._reset_watchdog()  # The workflow's clean-up may hang as well.
