"""The engine's side of an episode: its requests, limits, record and outcome."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from math import inf, isfinite
from typing import Any, NoReturn, TypeAlias

from ding_llm._core.alarm_watch import running_user_code, watch_alarms
from ding_llm._core.failures import describe
from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.data.episodes import ENVIRONMENTS
from ding_llm.data.problems import seed_of
from ding_llm.errors import InputError
from ding_llm.model.source import ModelSource
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.options import Sampling
from ding_llm.rollout.sampler import sample_seed

from .clock import EpisodeClock
from .history import History, Messages
from .rows import Turn, place_turns, to_rows
from .step_thread import StepThreads

Complete: TypeAlias = Callable[[Request], Awaitable[Completion]]


class _LimitReached(BaseException):
    """Ends a workflow. It is no `Exception`, so that it passes the workflow's own handlers."""


class EpisodeRunner:
    """Plays one workflow on the event loop, and records it. The workflow reaches it through its `Episode`."""

    def __init__(
        self,
        cfg: Config,
        source: ModelSource,
        problem: Problem,
        sample_index: int,
        sampling: Sampling,
        returns_reward: bool,
    ) -> None:
        """`returns_reward`: the workflow is the user's, and may give its reward only at its end."""
        self.settings = cfg.rollout
        self.source = source
        self.problem = problem
        self.sample_index = sample_index
        self.sampling = sampling
        self.context_tokens = min(cfg.rollout.max_episode_tokens or inf, source.context_tokens or inf)
        self.history = History(source.encoder(cfg), source.stop_ids, problem)
        self.clock = EpisodeClock(cfg.rollout, on_timeout=partial(self._interrupt, "timeout"), on_stall=self._stalled)
        self.turns: list[Turn] = []
        self.side_conversation: Messages | None = None
        """The messages of the latest reply, unless that was a reply to the episode's own."""
        self.completion: str | None = None
        """The reply that rewards score, where that need not be the last of `turns`."""
        self.environment: Any = None
        """An environment in TRL's form, which rewards get as one of their `environments`."""
        self.end_reason: str | None = None
        self.error: BaseException | None = None
        self._cfg = cfg
        self._owes_reward = returns_reward
        self._fatal_error: Exception | None = None
        self._threads = StepThreads()

    @property
    def group_seed(self) -> int:
        given = seed_of(self.problem.row, self.problem.where)
        return self.derived_seed() % 2**31 if given is None else given

    @property
    def has_reply(self) -> bool:
        return any(turn.completion for turn in self.turns)

    async def play(self, workflow: Callable[[], Awaitable[Any]], complete: Complete) -> None:
        """Run the workflow to its end, with `complete` for its requests. Whatever it raises is kept as `error`.

        Only the error of `stop_run` is raised.
        """
        self._complete = complete
        self._task = asyncio.current_task()
        self.clock.start()
        with watch_alarms() as alarms:
            try:
                reward = await workflow()
                self._owes_reward = False
                if reward is not None:
                    self.add_reward(reward)
                if not self.end_reason and not self.has_reply:
                    raise InputError("The workflow asked for no reply. Await episode.reply() in it.")
            except BaseException as error:
                self.error = self.error or self._failure_in(error)
            finally:
                self.clock.stop()
                self._threads.close()
        if self._fatal_error:
            raise self._fatal_error
        if alarms.refused_at:  # Also if the code has caught Python's error, as its reward may stem from that.
            fix = "Turn that limit off, as rollout.step_timeout_s takes its place."
            self.error = alarms.error("An environment, tool or workflow", fix)

    async def sample(self, prompt: list[int], options: Mapping[str, Any], state: Any, messages: Any = None) -> Turn:
        """Sample one reply and record it. If the episode has met a limit, end its workflow instead.

        `options` go over the episode's own. `messages` are those that the prompt shows.
        """
        sampling = self.sampling.for_reply(options, "a reply's arguments")
        number = len(self.turns)
        room = self.context_tokens - len(prompt)
        if number >= self.settings.max_turns:
            self.end("max_turns")
        elif room < 1:
            self.end("length")
        if self.end_reason:
            raise _LimitReached
        # The first reply has the seed that it would have in `single_turn`.
        seed = self.derived_seed(self.sample_index, number) if number else self.derived_seed(self.sample_index)
        images = self.history.image_spans(prompt, messages or [])
        request = sampling.request(self.source, prompt, messages, self.history.stop_ids, images)
        turn = Turn(replace(request, seed=seed, max_new_tokens=int(min(request.max_new_tokens, room))), repr(state))
        self.turns.append(turn)
        turn.completion = await self.complete(turn.request)
        if turn.completion.finish_reason == "length" and self.settings.on_truncation != "score":
            self.end("length")  # Its outcome is settled, so further turns would be wasted.
        return turn

    async def complete(self, request: Request) -> Completion:
        """Have the engine sample a request. Its `session` may number a branch, which then has a KV cache of its own."""
        with self.clock.sampling():
            return await self._complete(request)

    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function on one of the episode's threads. If it returns an awaitable, await that on the loop."""
        timeout_s = self.settings.step_timeout_s
        thread = self._threads.take()
        running = thread.submit(partial(fn, *args, **kwargs))
        try:
            async with self.clock.step_limit() as deadline:
                result = await running
                if not inspect.isawaitable(result):
                    return result
                with running_user_code():
                    return await result
        except TimeoutError:
            if not deadline.expired():
                raise
            error = TimeoutError(f"{getattr(fn, '__name__', 'A call')} took over rollout.step_timeout_s={timeout_s:g}.")
            if running.cancelled():
                error.add_note(f"It was here:\n{thread.stack()}")
            raise error from None
        finally:
            self._threads.give_back(thread, hung=running.cancelled())

    def add_reward(self, reward: float) -> None:
        value = reward.item() if hasattr(reward, "item") else reward
        if not hasattr(value, "__float__") or not isfinite(value):
            raise InputError(f"The reward {reward!r:.40} is not a finite number. Give one, or raise an error.")
        answered = [turn for turn in self.turns if turn.completion]
        if not answered:
            raise InputError("There is no reply to reward. Await episode.reply() first.")
        answered[-1].reward = (answered[-1].reward or 0.0) + float(value)

    def end(self, reason: str) -> None:
        """Allow no further replies. The first reason stays."""
        self.end_reason = self.end_reason or reason

    def cut_off(self, reason: str) -> NoReturn:
        """From within the workflow: end it at a limit."""
        self.end(reason)
        raise _LimitReached

    def stop_run(self, error: Exception) -> None:
        """End the episode and the run, for a fault that has spoilt other episodes too."""
        if not self._fatal_error:
            self._fatal_error = error
            self._interrupt("error")

    def rows(self, messages: Messages, info: dict[str, Any]) -> list[Experience]:
        """The finished episode as experiences, with the `messages` and `info` that its workflow left."""
        reason = self.end_reason
        if self.error:
            reason = "error"
            info = info | {"error": describe(self.error)}
        elif self._owes_reward:
            info = info | {"cut_off": True}
        rows = to_rows(self._cfg, self.source.tokenizer, self.problem, self.sample_index, self.turns, reason, info)
        rows[-1].messages = self.side_conversation or messages
        place_turns(rows, self.turns)
        if self.completion is not None:
            rows[-1].completion = self.completion
        if self.environment is not None:
            ENVIRONMENTS[rows[-1]] = self.environment
        return rows

    def derived_seed(self, *keys: int) -> int:
        return sample_seed(self.sampling.seed, self.problem.index, self.problem.draw or 0, *keys)

    def _failure_in(self, error: BaseException) -> BaseException | None:
        """What a workflow raised, without what only ended it at a limit."""
        if isinstance(error, BaseExceptionGroup):
            return error.split(_LimitReached)[1]
        if isinstance(error, _LimitReached) or (isinstance(error, asyncio.CancelledError) and self.end_reason):
            return None
        return error

    def _stalled(self) -> None:
        timeout_s = self.settings.step_timeout_s
        self.error = TimeoutError(f"The workflow waited over rollout.step_timeout_s={timeout_s:g} between two replies.")
        self._interrupt("error")

    def _interrupt(self, reason: str) -> None:
        self.end(reason)
        assert self._task
        self._task.cancel()
