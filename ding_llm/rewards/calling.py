"""Calls one reward function on many episodes, so that a failure costs only the replies that cause it."""

import asyncio
import inspect
import threading
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from ding_llm._core import background, math_threads
from ding_llm._core.failures import FailureWatch
from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import InputError

from .function import Function, Rows, Score
from .model import RewardModel
from .symbolic import load_math_verify, math_verify_reward
from .workers import Workers

_TIMEOUT_S, _MATH_TIMEOUT_S = 30.0, 10.0
# So many single replies must hang, after a step's first call did, for the rest to be given up.
_PROBES = 4


class Caller:
    def __init__(self, cfg: Config, function: Function, workers: Workers, key: str = "") -> None:
        self.function, self._cfg, self._workers = function, cfg, workers
        self.watch = FailureWatch(f"The reward {function.name}", "replies", cfg.max_failed_steps, key)
        self._is_math, self._uses_math = function.fn is math_verify_reward, False
        if self._is_math:
            load_math_verify()
        if cfg.reward_workers == 0 and cfg.reward_timeout_s:
            raise InputError("Only a process can be stopped at reward_timeout_s. Set reward_workers to 1 or more.")

    def score(self, episodes: Sequence[Rows], train_iter: int) -> list[Score]:
        """A call that fails is made again for each group in it. A group that fails goes on without the culprits."""
        scores = [Score()] * len(episodes)
        attempt = partial(self._attempt, episodes, train_iter, scores)
        parts = [list(range(len(episodes)))]
        if self.function.one_at_a_time:
            parts = [[at] for at in parts[0]]
        elif self._needs_process():  # A hang then holds up one group's time, not the batch's.
            parts = _groups(parts[0], episodes)
        failed = attempt(parts, wary=len(episodes) > 2 * _PROBES)
        if failed and len(groups := _groups(failed[0], episodes)) > 1:
            failed = attempt(groups)
        suspects = [group for group in failed if len(group) > 1]
        attempt([[at] for group in suspects for at in group])
        # What a reply gets alone cannot stand, as the reward may be relative within its group.
        attempt([rest for group in suspects if len(rest := [at for at in group if not scores[at].error]) > 1])
        return scores

    def _attempt(
        self, episodes: Sequence[Rows], train_iter: int, scores: list[Score], parts: list[list[int]], wary: bool = False
    ) -> list[list[int]]:
        """Make one call for each part and enter its scores. Returns the failed parts that are worth another try."""
        if not parts:
            return []
        outcomes = self._call([[episodes[at] for at in part] for part in parts], train_iter, wary)
        if any(each is None for each in outcomes):
            spread = [[each] for each in episodes[:: -(len(episodes) // _PROBES)][:_PROBES]]
            probes = self._call(spread, train_iter)
            if all(isinstance(each, TimeoutError) for each in probes):
                probes[-1].add_note(f"So were the first call and {_PROBES} single replies; the rest were not tried.")
                scores[:] = [Score(error=probes[-1])] * len(scores)
                return []
            left = [[episodes[at] for at in part] for part, each in zip(parts, outcomes, strict=True) if each is None]
            rest = iter(self._call(left, train_iter))
            outcomes = [next(rest) if each is None else each for each in outcomes]
        for part, outcome in zip(parts, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                own = [Score(error=outcome)] * len(part)
            else:
                own = self.function.scores(outcome[0], outcome[1], len(part))
            for at, score in zip(part, own, strict=True):
                scores[at] = score
        return [part for part in parts if scores[part[0]].error]

    def _call(self, batches: list[list[Rows]], train_iter: int, wary: bool = False) -> list[Any]:
        """For each batch, (result, log) or an exception; None if `wary` left it untried."""
        from transformers import TrainerState

        function, cfg = self.function, self._cfg
        state = TrainerState(global_step=train_iter, max_steps=cfg.train.steps or 0)
        if not self._needs_process():
            before = math_threads.watch()
            outcomes = self._here([function.arguments(each, state) for each in batches])
            if isinstance(function.fn, RewardModel) or not self._misused_math_verify(before):
                return outcomes
        plain = SimpleNamespace(**vars(state))  # The class would cost each worker seconds of imports.
        seconds = cfg.reward_timeout_s or (_MATH_TIMEOUT_S if self._is_math else _TIMEOUT_S)
        jobs = [(function.arguments(each, plain), seconds * len(each)) for each in batches]
        prepare = _warm_up if self._is_math else partial(import_module, "math_verify") if self._uses_math else None
        return self._workers.run(function.fn, prepare, jobs, overlap=function.is_async, wary=wary)

    def _needs_process(self) -> bool:
        if isinstance(self.function.fn, RewardModel):  # It cannot hang on a reply, and each worker would load a copy.
            return False
        if self._cfg.reward_workers is not None:
            return self._cfg.reward_workers > 0
        return bool(self._cfg.reward_timeout_s) or self._is_math or self._uses_math

    def _misused_math_verify(self, before: int | None) -> bool:
        """Whether the calls since `before` may have met math-verify off the main thread, and need a worker."""
        after, name = math_threads.watch(), self.function.name
        if before is None and after is not None:  # Imported by these calls, so nobody watched them.
            off_main = self.function.is_async or threading.current_thread() is not threading.main_thread()
            misused = off_main and self._cfg.reward_workers is None
        else:
            misused = after != before
        if misused and self._cfg.reward_workers == 0:
            raise InputError(
                f"The reward {name} uses math-verify off the main thread, where its time limits raise. "
                "Unset reward_workers, or pass parsing_timeout=None to `parse` and timeout_seconds=None to `verify`."
            )
        if misused:
            self._uses_math = True
            logger.info("The reward %s uses math-verify off the main thread, so it moves to a worker process.", name)
        return misused

    def _here(self, calls: list[Any]) -> list[Any]:
        results: list[Any] = []
        for arguments, _ in calls:
            try:
                results.append(self.function.fn(**arguments))
            except (InputError, KeyboardInterrupt):
                raise
            except BaseException as error:  # sys.exit() too, which must not pass for the end of the run.
                results.append(error)
        if any(map(inspect.isawaitable, results)):
            results = background.finish(_all_of(results))
        for each in results:
            if isinstance(each, InputError | KeyboardInterrupt):
                raise each
        return [
            result if isinstance(result, BaseException) else (result, logged)
            for result, (_, logged) in zip(results, calls, strict=True)
        ]


async def _all_of(results: list[Any]) -> list[Any]:
    waits = (each if inspect.isawaitable(each) else asyncio.sleep(0, each) for each in results)
    return await asyncio.gather(*waits, return_exceptions=True)


def _groups(part: list[int], episodes: Sequence[Rows]) -> list[list[int]]:
    return [list(places) for _, places in groupby(part, lambda at: episodes[at][0].group)]


def _warm_up() -> None:
    math_verify_reward(["$\\frac{1}{2}$"], ["0.5"])
