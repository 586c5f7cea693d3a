"""Calls one reward function on many episodes, so that a failure costs only the replies that cause it."""

import asyncio
import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from ding_llm._core import background
from ding_llm._core.alarm_watch import running_user_code, watch_alarms
from ding_llm._core.failures import FailureWatch, describe
from ding_llm._core.log import Reminder, logger
from ding_llm._core.rate_limits import (
    MAX_FRUITLESS_ROUNDS,
    MAX_RETRY_AFTER_S,
    Gate,
    NotCalledError,
    backoff,
    retry_after,
)
from ding_llm.config import Config
from ding_llm.errors import InputError

from .chat_client import is_transient
from .function import Call, Function, Rows, Score
from .model import RewardModel
from .symbolic import load_math_verify, math_verify_reward
from .workers import Workers

_TIMEOUT_S = 30.0
_MATH_TIMEOUT_S = 10.0
# So many single replies must hang, after a step's first call did, for the rest to be given up.
_PROBES = 4
_CONCURRENCY = 16
_JUDGE_RETRIES = 2
# After a refusal the next may come soon, so a round prepares only so many calls for each that may run at once.
_CALLS_PER_SLOT = 8


class Caller:
    """Calls a function in this process or in `workers`. A batch is a list of the indices of one call's episodes."""

    def __init__(self, cfg: Config, function: Function, workers: Workers, key: str = "") -> None:
        self.function = function
        self.watch = FailureWatch(f"The reward {function.name}", "replies", cfg.max_failed_steps, key)
        self._cfg = cfg
        self._workers = workers
        self._is_math = function.fn is math_verify_reward
        self._sets_alarms = False
        self._has_told_of_groups = False
        self._concurrency = _concurrency_here(cfg) if function.is_async else _CONCURRENCY
        self._reminder = Reminder()
        if self._is_math:
            load_math_verify()
        if cfg.reward_workers == 0 and cfg.reward_timeout_s:
            raise InputError("Only a process can be stopped at reward_timeout_s. Set reward_workers to 1 or more.")

    def score(self, episodes: Sequence[Rows], train_iter: int) -> list[Score]:
        """Score the episodes. A call that fails is made again for each group, and then for each reply."""
        scores = [Score()] * len(episodes)
        attempt = partial(self._attempt, episodes, train_iter, scores)
        indices = list(range(len(episodes)))
        if self.function.one_at_a_time:
            batches = [[index] for index in indices]
        elif self._takes_groups(len(episodes)):
            batches = _by_group(indices, episodes)
        else:
            batches = [indices]
        failed = attempt(batches, stop_at_hang=len(episodes) > 2 * _PROBES)
        for retry in range(1, _JUDGE_RETRIES + 1):
            failed_for_now = [batch for batch in failed if is_transient(scores[batch[0]].error)]
            if not failed_for_now:
                break
            time.sleep(backoff(retry + 1))
            failed = [batch for batch in failed if batch not in failed_for_now] + attempt(failed_for_now)
        if self.function.ranks:  # A part of a group has no ranking.
            return scores
        groups = [group for batch in failed for group in _by_group(batch, episodes)]
        if len(groups) > len(failed):
            failed = attempt(groups)
        failed_groups = [group for group in failed if len(group) > 1]
        attempt([[index] for group in failed_groups for index in group])
        # What a reply gets alone cannot stand, as the reward may be relative within its group.
        survivors = [[index for index in group if not scores[index].error] for group in failed_groups]
        attempt([group for group in survivors if len(group) > 1])
        return scores

    def _attempt(
        self,
        episodes: Sequence[Rows],
        train_iter: int,
        scores: list[Score],
        batches: list[list[int]],
        stop_at_hang: bool = False,
    ) -> list[list[int]]:
        """Call for each batch and enter its scores. Returns the failed batches that are worth another try in parts.

        It goes in rounds. One ends when a busy server refuses a call, and the next begins after a wait.
        """
        failed = []
        queue = batches
        round_size = len(queue)
        fruitless_rounds = 0
        while queue:
            current, queue = queue[:round_size], queue[round_size:]
            inputs = [[episodes[index] for index in batch] for batch in current]
            outcomes = self._call(inputs, train_iter, stop_at_hang)
            stop_at_hang = False
            if None in outcomes and (timeout := self._probe_for_hangs(episodes, train_iter)):
                scores[:] = [Score(error=timeout)] * len(scores)
                return []
            held_back, refused, refusals = [], [], []
            for batch, outcome in zip(current, outcomes, strict=True):
                if outcome is None or isinstance(outcome, NotCalledError):
                    held_back.append(batch)
                elif retry_after(outcome) is not None:
                    refused += _by_group(batch, episodes)  # A whole step may be more than the server ever takes.
                    refusals.append(outcome)
                else:
                    self._enter(outcome, batch, scores)
                    if isinstance(outcome, BaseException):
                        failed.append(batch)
            queue = held_back + queue + refused  # One that is always refused must not hold up the others.
            round_size = _CALLS_PER_SLOT * self._concurrency if refusals else len(queue)
            fruitless_rounds = fruitless_rounds + 1 if len(held_back) + len(refusals) == len(current) else 0
            if refusals and (error := self._wait_out(refusals, fruitless_rounds)):
                self._enter(error, [index for batch in queue for index in batch], scores)
                return []
        return failed

    def _enter(self, outcome: Any, batch: list[int], scores: list[Score]) -> None:
        if isinstance(outcome, BaseException):
            batch_scores = [Score(error=outcome)] * len(batch)
        else:
            result, logged = outcome
            batch_scores = self.function.scores(result, logged, len(batch))
        for index, score in zip(batch, batch_scores, strict=True):
            scores[index] = score

    def _wait_out(self, refusals: list[Exception], fruitless_rounds: int) -> Exception | None:
        """Wait until the server may be asked again. If that is of no use, returns the error of the remaining calls."""
        refusal = max(refusals, key=lambda error: retry_after(error) or 0.0)
        asked_s = retry_after(refusal) or 0.0
        if asked_s > MAX_RETRY_AFTER_S:
            refusal.add_note(f"The server asks for a wait of {asked_s:.0f} s; the most is {MAX_RETRY_AFTER_S:.0f} s.")
            return refusal
        if fruitless_rounds >= MAX_FRUITLESS_ROUNDS:
            refusal.add_note(f"The server took no call in {fruitless_rounds} rounds. Check its quota.")
            return refusal
        self._reminder.warn(
            "The reward %s waits for its server. If that is frequent, lower reward_concurrency. %s",
            self.function.name,
            describe(refusal),
        )
        time.sleep(max(asked_s, backoff(fruitless_rounds)))
        return None

    def _probe_for_hangs(self, episodes: Sequence[Rows], train_iter: int) -> TimeoutError | None:
        """Try single replies from across the step. Returns the last one's error if they all hang."""
        probes = episodes[:: -(len(episodes) // _PROBES)][:_PROBES]
        outcomes = self._call([[episode] for episode in probes], train_iter)
        if not all(isinstance(outcome, TimeoutError) for outcome in outcomes):
            return None
        timeout: TimeoutError = outcomes[-1]
        timeout.add_note(f"So were the first call and {_PROBES} single replies; the rest were not tried.")
        return timeout

    def _call(self, inputs: list[list[Rows]], train_iter: int, stop_at_hang: bool = False) -> list[Any]:
        """For each call's episodes, (result, log) or an exception; None if `stop_at_hang` left it untried."""
        from transformers import TrainerState

        state = TrainerState(global_step=train_iter, max_steps=self._cfg.train.steps or 0)
        # A user's function may send a request for each of its replies at once. The judge sends one at a time.
        requests_per_call = 1 if self.function.is_judge else max(map(len, inputs))
        slots = max(self._concurrency // requests_per_call, 1)
        if not self._needs_process():
            outcomes = self._call_here([self.function.arguments(episodes, state) for episodes in inputs], slots)
            if outcomes is not None:
                return outcomes
        plain_state = SimpleNamespace(**vars(state))  # The class would cost each worker seconds of imports.
        timeout_s = self._cfg.reward_timeout_s or (_MATH_TIMEOUT_S if self._is_math else _TIMEOUT_S)
        jobs = [(self.function.arguments(episodes, plain_state), timeout_s * len(episodes)) for episodes in inputs]
        overlap = slots if self.function.is_async else None
        return self._workers.run(self.function.fn, self._preparation(), jobs, overlap, stop_at_hang)

    def _call_here(self, calls: list[Call], slots: int) -> list[Any] | None:
        """The outcomes in this process. None if the function set an alarm off the main thread, and needs a worker's."""
        if self.function.is_built_in:
            return _outcomes(self.function.fn, calls, slots)
        with watch_alarms() as alarms, running_user_code():
            outcomes = _outcomes(self.function.fn, calls, slots)
        if not alarms.refused_at:
            return outcomes
        name = self.function.name
        if self._cfg.reward_workers == 0:
            raise alarms.error(f"The reward {name}", "Unset reward_workers, or turn that limit off.")
        logger.info("The reward %s uses signal.alarm off the main thread, so it moves to a worker process.", name)
        self._sets_alarms = True
        return None

    def _takes_groups(self, replies: int) -> bool:
        """Whether a function of lists is called for each group, and not once for all these replies."""
        # In a worker, a hang then holds up one group's time, not the whole step's.
        if self.function.ranks or self._needs_process():
            return True
        is_over_limit = self.function.is_async and replies > self._concurrency
        if is_over_limit and self._cfg.reward_concurrency is None and not self._has_told_of_groups:
            self._has_told_of_groups = True
            logger.warning(
                "The async reward %s is called for each group, with up to %d replies under way. If it compares groups, "
                "raise reward_concurrency until a step's replies fit, and it gets them in one call. Any value ends "
                "this message.",
                self.function.name,
                self._concurrency,
            )
        return is_over_limit

    def _needs_process(self) -> bool:
        if self.function.is_judge:  # It has a time limit of its own.
            return False
        if isinstance(self.function.fn, RewardModel):  # It cannot hang on a reply, and each worker would load a copy.
            return False
        if self._cfg.reward_workers is not None:
            return self._cfg.reward_workers > 0
        return bool(self._cfg.reward_timeout_s) or self._is_math or self._sets_alarms

    def _preparation(self) -> Callable[[], Any] | None:
        """What a worker does before its first deadline. math-verify takes seconds to load."""
        if self._is_math:
            return _warm_up_math_verify
        if self._sets_alarms and "math_verify" in sys.modules:
            return partial(import_module, "math_verify")
        return None


def _concurrency_here(cfg: Config) -> int:
    """This process's share of `reward_concurrency`. Collectors and an evaluation may all score at the same time."""
    if cfg.reward_concurrency is None:
        return _CONCURRENCY
    roles = cfg.distributed
    processes = max(roles.collectors, 1)
    if roles.evaluator or (roles.collectors and cfg.evaluates):
        processes += 1
    if cfg.reward_concurrency < processes:
        raise InputError(
            f"{processes} processes score at the same time. Set reward_concurrency to {processes} or more."
        )
    return cfg.reward_concurrency // processes


def _outcomes(fn: Callable[..., Any], calls: list[Call], slots: int) -> list[Any]:
    """Make the calls, of which `slots` async ones overlap. Returns each one's (result, log) or exception."""
    gate = Gate(slots)
    results: list[Any] = []
    for arguments, _ in calls:
        try:
            results.append(gate.call(fn, arguments))
        except (InputError, KeyboardInterrupt):
            raise
        except BaseException as error:  # sys.exit() too, which must not pass for the end of the run.
            results.append(error)
    if any(map(inspect.isawaitable, results)):
        results = background.finish(_await_all(results))
    for result in results:
        if isinstance(result, InputError | KeyboardInterrupt):
            raise result
    return [
        result if isinstance(result, BaseException) else (result, logged)
        for result, (_, logged) in zip(results, calls, strict=True)
    ]


async def _await_all(results: list[Any]) -> list[Any]:
    awaitables = [result if inspect.isawaitable(result) else asyncio.sleep(0, result) for result in results]
    with running_user_code():
        return await asyncio.gather(*awaitables, return_exceptions=True)


def _by_group(indices: list[int], episodes: Sequence[Rows]) -> list[list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[episodes[index][0].group].append(index)
    return list(groups.values())


def _warm_up_math_verify() -> None:
    math_verify_reward(["$\\frac{1}{2}$"], ["0.5"])
