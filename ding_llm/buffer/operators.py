"""Operators filter and reshape scored experiences."""

import operator
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import isfinite
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ding_llm._core.plugins import Registry
from ding_llm.config.schema import OperatorConfig
from ding_llm.data import Experience, group_experiences
from ding_llm.data.episodes import last_rows, with_earlier_rows
from ding_llm.errors import InputError, as_pair, one_of
from ding_llm.policies.advantages.rows import estimate

from .config import DataJuicerServiceConfig
from .data_juicer import DataJuicer

Processed: TypeAlias = tuple[list[Experience], dict[str, Any]]

EXPERIENCE_OPERATORS = Registry("operator")
_ARITHMETIC = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul, "DIV": operator.truediv}


class ExperienceOperator(ABC):
    @abstractmethod
    def process(self, exps: list[Experience]) -> Processed:
        """The experiences that go on, and metrics."""

    def close(self) -> None:  # noqa: B027
        pass

    @classmethod
    def create_operators(cls, configs: Iterable[OperatorConfig | Mapping[str, Any]]) -> list["ExperienceOperator"]:
        settings = [OperatorConfig.model_validate(each) for each in configs]
        return [EXPERIENCE_OPERATORS.build(each.name, each.args) for each in settings]


@EXPERIENCE_OPERATORS.register_module("reward_filter")
class RewardFilter(ExperienceOperator):
    """Keeps the replies whose reward reaches the threshold. An unscored one does not."""

    def __init__(self, threshold: float = 0.0) -> None:
        self.threshold = threshold

    def process(self, exps: list[Experience]) -> Processed:
        kept = [each for each in exps if each.scored and (each.reward or 0) >= self.threshold]
        return kept, {"filtered_count": len(exps) - len(kept)}


@EXPERIENCE_OPERATORS.register_module("reward_std_filter")
class RewardSTDFilter(ExperienceOperator):
    """Keeps the groups that have two or more rewards, with a population deviation above the threshold."""

    def __init__(self, threshold: float = 0.0) -> None:
        self.threshold = threshold

    def process(self, exps: list[Experience]) -> Processed:
        kept = []
        for group in group_experiences(exps):
            rewards = np.array([each.reward for each in group if each.scored], float)
            # Shifted, so that equal rewards give exactly 0.
            if len(rewards) > 1 and (rewards - rewards[0]).std() > self.threshold:
                kept += group
        return kept, {"filtered_count": len(exps) - len(kept)}


@EXPERIENCE_OPERATORS.register_module("reward_shaping_mapper")
class RewardShapingMapper(ExperienceOperator):
    """For each {stats_key, op_type, weight} in turn, combines the reward with `weight * info[stats_key]`."""

    def __init__(self, reward_shaping_configs: list[dict[str, Any]] | None = None) -> None:
        self._steps = []
        for each in reward_shaping_configs or []:
            for key in each:
                one_of("key of a reward shaping config:", key, ("stats_key", "op_type", "weight"))
            if "stats_key" not in each:
                raise InputError("Each reward shaping config needs a stats_key, which names an entry of `info`.")
            combine = _ARITHMETIC[one_of("op_type", str(each.get("op_type", "ADD")).upper(), _ARITHMETIC)]
            self._steps.append((each["stats_key"], combine, float(each.get("weight", 1.0))))

    def process(self, exps: list[Experience]) -> Processed:
        changes, skipped = [], 0
        for each in (each for each in exps if each.scored):
            reward = before = each.reward or 0.0
            for key, combine, weight in self._steps:
                value = each.info.get(key)
                if value is not None and not isinstance(value, int | float | np.number):
                    raise InputError(f"Cannot shape a reward by info[{key!r}], which is {value!r:.40}. Name a number.")
                if value is None or not isfinite(value) or (combine is operator.truediv and weight * value == 0):
                    skipped += 1
                else:
                    reward = combine(reward, weight * float(value))
            each.info = {"raw_reward": before, "unshaped_reward": before} | each.info
            each.reward = reward
            changes.append(reward - before)
        summary = {name: reduce(changes or [0.0]) for name, reduce in (("mean", fmean), ("min", min), ("max", max))}
        return exps, {f"reward_diff/{name}": value for name, value in summary.items()} | {
            "shaping_skipped_count": skipped
        }


@EXPERIENCE_OPERATORS.register_module("pass_rate_calculator")
class PassRateCalculator(ExperienceOperator):
    """Reports each problem's mean reward, before any shaping, as `selector_metric` for `TasksetScheduler.update`."""

    def process(self, exps: list[Experience]) -> Processed:
        rewards = defaultdict(list)
        for each in exps:
            named = each.info.get("task_index")
            problem = (
                (named["taskset_id"], named["index"])
                if named
                else each.problem and (each.problem.taskset, each.problem.index)
            )
            if problem and each.scored:
                rewards[problem].append(each.raw_reward or 0.0)
        feedback: dict[int, dict[str, list[Any]]] = {}
        for (taskset, index), values in rewards.items():
            entry = feedback.setdefault(taskset, {"indices": [], "values": []})
            entry["indices"].append(index)
            entry["values"].append(fmean(values))
        rates = np.array([rate for entry in feedback.values() for rate in entry["values"]])
        above, below = rates > 1 / 16 + 0.001, rates < 15 / 16 - 0.001
        shares = {
            "valid_ratio": (rates > 0) & (rates < 1),
            ">0_ratio": rates > 0,
            "<1_ratio": rates < 1,
            ">1_16_ratio": above,
            "<15_16_ratio": below,
            "strict_valid_ratio": above & below,
        }
        metrics = {f"selection/{name}": int(hits.sum()) / max(len(rates), 1) for name, hits in shares.items()}
        return exps, {"selector_metric": feedback, **metrics}


@EXPERIENCE_OPERATORS.register_module("data_juicer")
class DataJuicerOperator(ExperienceOperator):
    """Runs Data-Juicer's filters on each reply's text, and copies their statistics to its `info`."""

    def __init__(
        self,
        service_config: DataJuicerServiceConfig | None = None,
        operators: list[dict[str, Any]] | None = None,
        config_path: str | None = None,
        np: int = 4,
    ) -> None:
        DataJuicerServiceConfig.model_validate(service_config or {})
        self._juicer = DataJuicer(operators, config_path, np, edits_allowed=False)

    def process(self, exps: list[Experience]) -> Processed:
        began, kept = time.perf_counter(), []
        columns = [
            {"prompt": as_text(each.problem.prompt) if each.problem else "", "reward": each.reward} for each in exps
        ]
        for index, _, statistics in self._juicer.run([{"text": each.completion} for each in exps], columns):
            exps[index].info |= statistics
            kept.append(exps[index])
        return kept, {
            "filtered_count": len(exps) - len(kept),
            "time/dj_process_experience": time.perf_counter() - began,
        }

    def close(self) -> None:
        self._juicer.close()


def as_text(prompt: Any) -> str:
    return "\n".join(str(each.get("content") or "") for each in prompt) if isinstance(prompt, list) else str(prompt)


class Estimator(NamedTuple):
    """Marks the advantage function among a pipeline's operators."""

    fn: Callable[..., Any]


def _unscored(exps: list[Experience]) -> int:
    return sum(not each.scored for each in last_rows(exps))


def run_operators(operators: Sequence[Any], exps: list[Experience]) -> Processed:
    """Their metrics are merged, with counts added up, and each one's seconds are under `time/`."""
    metrics: dict[str, Any] = {}
    for number, each in enumerate(operators):
        began = time.perf_counter()
        if isinstance(each, Estimator):
            unscored = _unscored(exps)
            exps, own = estimate(each.fn, exps)
            own = own | {"unscored_count": unscored - _unscored(exps)}
        else:  # An operator keeps, drops or reshapes a whole episode by its last row.
            kept, own = as_pair(getattr(each, "process", each)(last_rows(exps)), "An operator", "experiences, metrics")
            exps = with_earlier_rows(kept, exps)
        for name, value in own.items():
            metrics[name] = metrics.get(name, 0) + value if name.endswith("_count") else value
        each = each.fn if isinstance(each, Estimator) else each
        name = getattr(each, "__name__", type(each).__name__)
        metrics[f"time/experience_pipeline/operator/{number}_{name}"] = time.perf_counter() - began
    return exps, metrics
