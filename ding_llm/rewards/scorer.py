"""Calls a reward function in the way that TRL does."""

import asyncio
import inspect
import threading
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from math import isfinite
from statistics import fmean
from typing import Any, TypeAlias

from ..config import Config
from ..data import Experience, Problem
from ..data.columns import matching, normal
from ..errors import InputError
from ..plugins import Registry
from .numeric import numeric_reward, reference_number

RewardFn: TypeAlias = Callable[..., Any]

REWARD_FN = Registry("reward")
REWARD_FN.register_module("numeric")(numeric_reward)

_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_loop: asyncio.AbstractEventLoop | None = None


class Scorer:
    """Gives experiences their rewards, with one call of each function per batch. A problem may name its own."""

    def __init__(self, cfg: Config, reward: RewardFn | str | None = None) -> None:
        self._cfg, self._default = cfg, _Function(cfg, (cfg.reward or "numeric") if reward is None else reward, {})
        self.fn = self._default.fn
        self._others: dict[str, _Function] = {}

    def check(self, problems: Sequence[Problem]) -> None:
        """Refuse problems that their function cannot score, which needs no model."""
        shares = defaultdict(list)
        for problem in problems:
            shares[self._function_of(problem)].append(problem)
        for function, share in shares.items():
            function.check(share)

    def score(self, experiences: Sequence[Experience], train_iter: int = 0) -> dict[str, float]:
        """Set each `reward`, following `rollout.on_truncation`. Returns what the functions gave to `log_metric`."""
        shares = defaultdict(list)
        for each in experiences:
            shares[self._function_of(each.problem)].append(each)
        return {name: value for fn, share in shares.items() for name, value in fn.score(share, train_iter).items()}

    def _function_of(self, problem: Problem | None) -> "_Function":
        own = (problem and problem.settings) or {}
        name, args = own.get("reward_fn"), own.get("reward_fn_args", {})
        if not name and not args:
            return self._default
        if (key := repr((name, args))) not in self._others:
            self._others[key] = _Function(self._cfg, name or self.fn, args)
        return self._others[key]


class _Function:
    def __init__(self, cfg: Config, reward: RewardFn | str, args: dict[str, Any]) -> None:
        self._args = args
        self.fn: RewardFn = REWARD_FN.get(reward) if isinstance(reward, str) else reward
        if not callable(self.fn):
            raise InputError(f"A reward is a function, a name or `file.py:function`, not {type(reward).__name__}.")
        self._cfg = cfg
        self._name = getattr(self.fn, "__name__", type(self.fn).__name__)
        parameters = inspect.signature(self.fn).parameters.values()
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self._named = {
            each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        }

    def check(self, problems: Sequence[Problem]) -> None:
        columns = list(dict.fromkeys(key for problem in problems for key in problem.row))
        if self.fn is numeric_reward:
            _check_answers(problems, columns, self._cfg.data.answer_key)
            return
        for name, parameter in self._named.items():
            if (
                parameter.default is parameter.empty
                and name not in (*_SUPPLIED, *columns, *self._args)
                and not matching(columns, [normal(name)])
            ):
                raise InputError(
                    f"The reward {self._name} needs {name!r}, which is neither a column ({', '.join(columns)}) "
                    f"nor one of {', '.join(_SUPPLIED)}. Rename the argument, or give it a default."
                )

    def score(self, experiences: Sequence[Experience], train_iter: int = 0) -> dict[str, float]:
        from transformers import TrainerState

        policy = self._cfg.rollout.on_truncation
        for each in experiences:
            each.info = {key: value for key, value in each.info.items() if key not in ("raw_reward", "unshaped_reward")}
            each.reward = 0.0 if each.truncated and policy == "zero" else None
        batch = [each for each in experiences if not each.truncated or policy == "score"]
        if not batch:
            return {}
        problems = [each.problem or Problem("") for each in batch]
        self.check(problems)
        metrics: dict[str, list[float]] = defaultdict(list)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for each, value in zip(batch, self._one_each(values, len(batch), f"log_extra({column!r})"), strict=True):
                each.info[column] = value

        # Copies, so that a function which edits its arguments cannot change the dataset.
        columns = dict.fromkeys(key for problem in problems for key in problem.row)
        arguments: dict[str, Any] = {key: [deepcopy(each.row.get(key)) for each in problems] for key in columns}
        for name in self._named.keys() - arguments.keys():  # A header may be in another case, or have spaces.
            if alike := matching(list(columns), [normal(name)]):
                arguments[name] = arguments[alike[0]]
        if self.fn is numeric_reward:
            arguments["answer"] = [each.answer for each in problems]
        arguments |= self._args
        arguments |= {
            "prompts": [deepcopy(each.prompt) for each in problems],
            "completions": [
                each.completion
                if isinstance(problem.prompt, str)
                else [{"role": "assistant", "content": each.completion}]
                for each, problem in zip(batch, problems, strict=True)
            ],
            "completion_ids": [each.completion_ids for each in batch],
            "trainer_state": TrainerState(global_step=train_iter, max_steps=self._cfg.train.steps or 0),
            "log_extra": log_extra,
            "log_metric": lambda name, value: metrics[name].append(float(value)),
        }
        result = self.fn(**{key: value for key, value in arguments.items() if self._takes_any or key in self._named})
        if inspect.isawaitable(result):
            result = _await(result)
        for each, value in zip(batch, self._one_each(result, len(batch), "its result"), strict=True):
            each.reward = self._to_reward(value)
        return {name: fmean(values) for name, values in metrics.items()}

    def _one_each(self, values: Any, size: int, what: str) -> Sequence[Any]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != size:
            raise InputError(
                f"The reward {self._name} got {size} completions, so {what} must be a list of {size} values, "
                f"not {values!r:.60}."
            )
        return values

    def _to_reward(self, value: Any) -> float | None:
        try:
            return float(value) if value is not None and isfinite(value) else None
        except (TypeError, ValueError):
            raise InputError(f"The reward {self._name} returned {value!r:.60}. Return numbers, or None.") from None


def _check_answers(problems: Sequence[Problem], columns: list[str], key: str | None) -> None:
    if not columns and all(problem.answer is None for problem in problems):
        raise InputError("The numeric reward needs answers, and these problems have only prompts. Use another reward.")
    if key is None and all(problem.answer is None for problem in problems):
        raise InputError(
            f"The numeric reward needs answers, and cannot tell which of {columns} holds them. "
            "Set data.answer_key, or reward=file.py:function."
        )
    for problem in problems:
        try:
            reference_number(problem.answer)
        except ValueError as error:
            cause = "the answer is missing" if problem.answer is None else error
            raise InputError(f"{problem.where}: {cause}. Correct it, or set reward=file.py:function.") from None


def _await(result: Awaitable[Any]) -> Any:
    """Wait on another thread's event loop, as a notebook already runs one on this thread."""
    global _loop
    if _loop is None:
        # One loop for good: async clients bind their connections to the loop that first used them.
        _loop = asyncio.new_event_loop()
        threading.Thread(target=_loop.run_forever, name="ding-rewards", daemon=True).start()

    async def wait() -> Any:
        return await result

    future = asyncio.run_coroutine_threadsafe(wait(), _loop)
    try:
        return future.result()
    finally:
        future.cancel()
