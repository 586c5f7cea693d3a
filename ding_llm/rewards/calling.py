"""Calls one reward function on many episodes, so that a failure costs only the replies that cause it."""

import asyncio
import inspect
import threading
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from types import SimpleNamespace
from typing import Any

from .. import background
from ..config import Config
from ..errors import InputError
from ..failures import FailureWatch
from .function import Function, Rows, Score
from .model import RewardModel
from .symbolic import load_math_verify, math_verify_reward
from .workers import Workers

_TIMEOUT_S, _MATH_TIMEOUT_S = 30.0, 10.0


class Caller:
    def __init__(self, cfg: Config, function: Function, workers: Workers) -> None:
        self.function, self._cfg, self._workers = function, cfg, workers
        self._watch = FailureWatch(f"The reward {function.name}", "replies", cfg.max_failed_steps)
        self._is_math = function.fn is math_verify_reward
        if self._is_math:
            load_math_verify()
        if cfg.reward_workers == 0 and cfg.reward_timeout_s:
            raise InputError("Only a process can be stopped at reward_timeout_s. Set reward_workers to 1 or more.")

    def score(
        self, episodes: Sequence[Rows], train_iter: int, whole_step: bool
    ) -> tuple[list[Score], dict[str, list[float]]]:
        """A call that fails is made again for each group in it, and then for each reply."""
        from transformers import TrainerState

        state: Any = TrainerState(global_step=train_iter, max_steps=self._cfg.train.steps or 0)
        remote, parts = self._needs_process(), [list(range(len(episodes)))]
        if remote:
            state = SimpleNamespace(**vars(state))  # The class would cost each worker seconds of imports.
        if self.function.one_at_a_time:
            parts = [[at] for at in parts[0]]
        elif remote:  # A hang then holds up one group's time, not the batch's.
            parts = _groups(parts[0], episodes)
        scores = [Score()] * len(episodes)
        metrics: dict[str, list[float]] = defaultdict(list)
        while parts:
            calls = [self.function.arguments([episodes[at] for at in part], state) for part in parts]
            outcomes = self._in_workers(calls, parts) if remote else self._here(calls)
            tried, parts = parts, []
            for part, outcome in zip(tried, outcomes, strict=True):
                if not isinstance(outcome, BaseException):
                    own, logged = self.function.scores(outcome[0], outcome[1], len(part))
                    for at, score in zip(part, own, strict=True):
                        scores[at] = score
                    for name, values in logged.items():
                        metrics[name] += values
                elif len(part) == 1:
                    scores[part[0]] = Score(error=outcome)
                else:
                    groups = _groups(part, episodes)
                    parts += groups if len(groups) > 1 else [[at] for at in part]
        self._watch.record([each.error for each in scores if each.error], len(scores), whole_step)
        return scores, metrics

    def _needs_process(self) -> bool:
        fn, cfg = self.function.fn, self._cfg
        if isinstance(fn, RewardModel):  # It cannot hang on a reply, and each worker would load a copy.
            return False
        if cfg.reward_workers is not None:
            return cfg.reward_workers > 0
        off_main = threading.current_thread() is not threading.main_thread() or inspect.iscoroutinefunction(fn)
        return bool(cfg.reward_timeout_s) or self._is_math or (off_main and _calls_math_verify(fn))

    def _in_workers(self, calls: list[Any], parts: list[list[int]]) -> list[Any]:
        each = self._cfg.reward_timeout_s or (_MATH_TIMEOUT_S if self._is_math else _TIMEOUT_S)
        jobs = [(call, each * len(part)) for call, part in zip(calls, parts, strict=True)]
        return self._workers.run(self.function.fn, _warm_up if self._is_math else None, jobs)

    def _here(self, calls: list[Any]) -> list[Any]:
        results: list[Any] = []
        for arguments, _ in calls:
            try:
                results.append(self.function.fn(**arguments))
            except InputError:
                raise
            except Exception as error:
                results.append(error)
        if any(map(inspect.isawaitable, results)):
            results = background.finish(_all_of(results))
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


def _calls_math_verify(fn: Any) -> bool:
    """It sets signals, so off the main thread it raises, and a handler in the reward would make that a 0."""
    fn = inspect.unwrap(getattr(fn, "func", fn))
    homes = (
        value.__name__ if inspect.ismodule(value) else value.__module__
        for value in list(getattr(fn, "__globals__", {}).values())
        if inspect.ismodule(value) or inspect.isfunction(value)
    )
    names = [*homes, *getattr(getattr(fn, "__code__", None), "co_names", ())]
    return any(str(each).partition(".")[0] == "math_verify" for each in names)
