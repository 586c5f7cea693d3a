"""What a workflow is given: one attempt at a problem, and the means to ask the model."""

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from math import inf, isfinite
from typing import Any

from ding_llm._core.failures import describe
from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.data.episodes import ENVIRONMENTS
from ding_llm.data.problems import seed_of
from ding_llm.errors import InputError
from ding_llm.model.source import ModelSource
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.sampler import sample_seed

from .alarms import watch_alarms
from .history import History, Messages
from .rows import Turn, shown_ids, shown_text, to_rows
from .step_thread import StepThreads


@dataclass(frozen=True)
class Reply:
    text: str
    """Without special tokens. `ding_llm.data.split_reasoning` tells its reasoning from its answer."""
    tokens: list[int]
    finish_reason: str
    """`stop` or `length`."""
    message: dict[str, Any]
    """The reply as an assistant message."""


class _Ended(BaseException):
    """A limit was reached. Not an `Exception`, so that it passes a workflow's own handlers."""


class Episode:
    """One attempt at a problem. Every reply that it asks for is recorded, and trained in the context that it had."""

    def __init__(
        self, cfg: Config, source: ModelSource, problem: Problem, sample: int, temperature: float, max_new_tokens: int
    ) -> None:
        self.problem = replace(problem, prompt=deepcopy(problem.prompt), row=deepcopy(problem.row))
        self.sample = sample
        """Its place in its group."""
        self.tokenizer = source.tokenizer
        prompt = self.problem.prompt
        self.messages: Messages = list(prompt) if isinstance(prompt, list) else []
        """The conversation, at first the problem's prompt. Add to it, or edit it."""
        if prompt and isinstance(prompt, str):
            self.messages.append({"role": "user", "content": prompt})
        self.info: dict[str, Any] = {}
        """Goes to the experience's `info`."""
        self.state: str | None = None
        """Names the state in which the next reply is made, for GiGPO. Unset: the last message does."""
        self._cfg, self._source, self._original = cfg, source, problem
        self._temperature, self._max_new_tokens = temperature, max_new_tokens
        self._history = History(source.encoder(cfg), source.stop_ids, problem)
        self._turns: list[Turn] = []
        self._latest: Messages | None = None
        self._ended: str | None = None
        self._error: BaseException | None = None
        self._environment: Any = None
        self._threads = StepThreads()
        self._clock: asyncio.TimerHandle | None = None
        self._waits = 0
        self._overhead_s = 0.0
        """What its calls have spent on their way to a thread and back."""
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def seed(self) -> int:
        """The same for the whole group: the row's `seed`, or else one for this draw of the problem."""
        problem = self._original
        given = seed_of(problem.row, problem.where)
        return sample_seed(self._cfg.seed, problem.index, problem.draw or 0) % 2**31 if given is None else given

    async def reply(self, messages: Messages | None = None, max_new_tokens: int | None = None) -> Reply:
        """Sample a reply to `self.messages` and add it to them; or to other `messages`, which stay as they are."""
        if isinstance(messages, str):
            raise InputError("reply() takes messages, not text. Pass [{'role': 'user', 'content': text}].")
        asked = list(self.messages if messages is None else messages)
        if not asked:
            raise InputError(f"{self.problem.where} has no prompt. Add a message to episode.messages before reply().")
        before, tokens = self._history.context(asked)
        reply = await self._sample(tokens, max_new_tokens, asked[-1].get("content"))
        answered = self._history.record(asked, before, tokens + reply.tokens, reply.message["content"])
        self._latest = None if messages is None else answered
        if messages is None:
            self.messages[len(answered) - 1 : len(asked)] = answered[-1:]
        return replace(reply, message=answered[-1])

    async def generate(self, tokens: Sequence[int], max_new_tokens: int | None = None) -> Reply:
        """Sample a continuation of token ids, with no template."""
        reply = await self._sample(list(map(int, tokens)), max_new_tokens, list(tokens))
        self._latest = [*self.messages, reply.message]
        return reply

    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, sync or async, while other episodes and calls go on, for up to `rollout.step_timeout_s`."""
        seconds, thread = self._cfg.rollout.step_timeout_s, self._threads.take()
        began, running = time.perf_counter(), thread.submit(partial(fn, *args, **kwargs))
        try:
            with self._waiting():
                async with asyncio.timeout(seconds) as deadline:
                    result = await running
                    self._overhead_s += time.perf_counter() - began - thread.latest_s
                    return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if not deadline.expired():
                raise
            error = TimeoutError(f"{getattr(fn, '__name__', 'A call')} took over rollout.step_timeout_s={seconds:g}.")
            if running.cancelled():
                error.add_note(f"It was here:\n{thread.stack()}")
            raise error from None
        finally:
            self._threads.give_back(thread, hung=running.cancelled())

    def add_reward(self, reward: float) -> None:
        """Add to the reward of the latest reply. The episode's reward is the sum over its replies."""
        value = reward.item() if hasattr(reward, "item") else reward
        if not hasattr(value, "__float__") or not isfinite(value):
            raise InputError(f"The reward {reward!r:.40} is not a finite number. Give one, or raise an error.")
        answered = [each for each in self._turns if each.completion]
        if not answered:
            raise InputError("There is no reply to reward. Await episode.reply() first.")
        answered[-1].reward = (answered[-1].reward or 0.0) + float(value)

    def end(self, truncated: bool = False) -> None:
        """Say how the episode ended. Otherwise it is truncated if its last reply was."""
        self._ended = self._ended or ("truncated" if truncated else "stop")

    async def _play(
        self, workflow: Callable[["Episode"], Awaitable[Any]], ask: Callable[[Request], Awaitable[Completion]]
    ) -> None:
        self._ask, self._task = ask, asyncio.current_task()
        if seconds := self._cfg.rollout.episode_timeout_s:
            self._set_clock(seconds)
        refused_alarms = watch_alarms()
        self._watch()
        try:
            if (reward := await workflow(self)) is not None:
                self.add_reward(reward)
            if not self._ended and not any(each.completion for each in self._turns):
                raise InputError("The workflow asked for no reply. Await episode.reply() in it.")
        except asyncio.CancelledError as error:
            self._error = self._error or (None if self._ended else error)
        except BaseException as error:
            rest = error.split(_Ended)[1] if isinstance(error, BaseExceptionGroup) else error
            self._error = self._error or (None if isinstance(rest, _Ended) else rest)
        finally:
            self._waits += 1  # For good, so that nothing which the workflow left running starts the watchdog again.
            for timer in filter(None, (self._clock, self._watchdog)):
                timer.cancel()
            self._threads.close()
            self._error = next(iter(refused_alarms), self._error)

    async def _sample(self, tokens: list[int], max_new_tokens: int | None, seen: Any) -> Reply:
        settings, problem, number = self._cfg.rollout, self._original, len(self._turns)
        room = min(settings.max_episode_tokens or inf, self._source.context_tokens or inf) - len(tokens)
        if self._ended or number >= settings.max_turns or room < 1:
            self._ended = self._ended or ("max_turns" if number >= settings.max_turns else "length")
            raise _Ended
        seed = sample_seed(self._cfg.seed, problem.index, problem.draw or 0, self.sample, *[number] * bool(number))
        limit = int(min(max_new_tokens or self._max_new_tokens, room))
        turn = Turn(Request(tokens, limit, self._temperature, seed, self._source.stop_ids), repr(self.state or seen))
        self._turns.append(turn)
        with self._waiting():
            turn.completion = completion = await self._ask(turn.request)
        if completion.finish_reason == "length" and settings.on_truncation != "score":
            self._ended = self._ended or "length"  # Its outcome is settled, so further turns would be wasted.
        text = shown_text(self.tokenizer, turn.request, completion, None if number else problem.prompt)
        # The chat template gets only what the model wrote, as it adds its own marks.
        content = self.tokenizer.decode(shown_ids(completion), skip_special_tokens=True)
        return Reply(text, list(completion.tokens), completion.finish_reason, {"role": "assistant", "content": content})

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Rests the watchdog during a wait that has a limit of its own."""
        self._waits += 1
        self._watch()
        try:
            yield
        finally:
            self._waits -= 1
            self._watch()

    @contextmanager
    def _queued(self) -> Iterator[None]:
        """Stops the episode's clock too, during a wait for other episodes."""
        left = self._clock.when() - asyncio.get_running_loop().time() if self._clock else 0
        if self._clock and left > 0:
            self._clock.cancel()
        try:
            with self._waiting():
                yield
        finally:
            if left > 0:
                self._set_clock(left)

    def _set_clock(self, seconds: float) -> None:
        self._clock = asyncio.get_running_loop().call_later(seconds, self._interrupt, "timeout")

    def _watch(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if not self._waits:
            self._watchdog = asyncio.get_running_loop().call_later(self._cfg.rollout.step_timeout_s, self._stalled)

    def _stalled(self) -> None:
        seconds = self._cfg.rollout.step_timeout_s
        self._error = TimeoutError(f"The workflow waited over rollout.step_timeout_s={seconds:g} between two replies.")
        self._interrupt("error")
        self._watch()  # Its clean-up may hang as well.

    def _interrupt(self, reason: str) -> None:
        self._ended = self._ended or reason
        assert self._task
        self._task.cancel()

    def _rows(self) -> list[Experience]:
        info = self.info | ({"error": describe(self._error)} if self._error else {})
        reason = "error" if self._error else self._ended
        rows = to_rows(self._cfg, self.tokenizer, self._original, self.sample, self._turns, reason, info)
        rows[-1].messages = self._latest or self.messages
        if self._environment is not None:
            ENVIRONMENTS[rows[-1]] = self._environment
        return rows
