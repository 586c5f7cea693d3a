"""Operators filter and reshape scored experiences."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from math import isfinite
from numbers import Real
from operator import add, mul, sub, truediv
from statistics import fmean
from typing import Any, TypeAlias

import numpy as np

from ding_llm._core.plugins import Registry
from ding_llm.config.schema import OperatorConfig
from ding_llm.data import Experience, group_experiences
from ding_llm.data.chat.messages import text_of
from ding_llm.data.episodes import last_rows, with_earlier_rows
from ding_llm.data.images import digests_in
from ding_llm.errors import InputError, as_pair, one_of

from .data_juicer import DataJuicer

Processed: TypeAlias = tuple[list[Experience], dict[str, Any]]

EXPERIENCE_OPERATORS = Registry("operator")
_ARITHMETIC = {"ADD": add, "SUB": sub, "MUL": mul, "DIV": truediv}


class ExperienceOperator(ABC):
    """A filter or mapper of scored experiences. Of an episode it gets the last row, and the others follow that one."""

    takes_all_rows = False
    """If true, it gets every row of an episode instead."""

    @abstractmethod
    def process(self, exps: list[Experience]) -> Processed:
        """The experiences that go on, and metrics."""

    def close(self) -> None:  # noqa: B027
        pass

    @classmethod
    def create_operators(cls, configs: Iterable[OperatorConfig | Mapping[str, Any]]) -> list["ExperienceOperator"]:
        validated = [OperatorConfig.model_validate(config) for config in configs]
        return [EXPERIENCE_OPERATORS.build(config.name, config.args) for config in validated]


@EXPERIENCE_OPERATORS.register_module("reward_filter")
class RewardFilter(ExperienceOperator):
    """Keeps the replies whose reward reaches the threshold. An unscored one does not."""

    def __init__(self, threshold: float = 0.0) -> None:
        self.threshold = threshold

    def process(self, exps: list[Experience]) -> Processed:
        kept = [row for row in exps if row.scored and (row.reward or 0) >= self.threshold]
        return kept, {"filtered_count": len(exps) - len(kept)}


@EXPERIENCE_OPERATORS.register_module("reward_std_filter")
class RewardSTDFilter(ExperienceOperator):
    """Keeps the groups that have two or more rewards, with a population deviation above the threshold."""

    def __init__(self, threshold: float = 0.0) -> None:
        self.threshold = threshold

    def process(self, exps: list[Experience]) -> Processed:
        kept = []
        for group in group_experiences(exps):
            rewards = np.array([row.reward for row in group if row.scored], float)
            # Shifted, so that equal rewards give exactly 0.
            if len(rewards) > 1 and (rewards - rewards[0]).std() > self.threshold:
                kept += group
        return kept, {"filtered_count": len(exps) - len(kept)}


@EXPERIENCE_OPERATORS.register_module("reward_shaping_mapper")
class RewardShapingMapper(ExperienceOperator):
    """For each {stats_key, op_type, weight} in turn, combines the reward with `weight * info[stats_key]`."""

    def __init__(self, reward_shaping_configs: list[dict[str, Any]] | None = None) -> None:
        self._steps = []
        for config in reward_shaping_configs or []:
            for key in config:
                one_of("key of a reward shaping config:", key, ("stats_key", "op_type", "weight"))
            if "stats_key" not in config:
                raise InputError("Each reward shaping config needs a stats_key, which names an entry of `info`.")
            op_type = one_of("op_type", str(config.get("op_type", "ADD")).upper(), _ARITHMETIC)
            self._steps.append((config["stats_key"], _ARITHMETIC[op_type], float(config.get("weight", 1.0))))

    def process(self, exps: list[Experience]) -> Processed:
        changes = []
        skipped = 0
        for row in exps:
            if not row.scored:
                continue
            reward = before = row.reward or 0.0
            for key, combine, weight in self._steps:
                value = row.info.get(key)
                if value is not None and not isinstance(value, int | float | np.number):
                    raise InputError(f"Cannot shape a reward by info[{key!r}], which is {value!r:.40}. Name a number.")
                if value is None or not isfinite(value) or (combine is truediv and weight * value == 0):
                    skipped += 1
                else:
                    reward = combine(reward, weight * float(value))
            row.info = {"raw_reward": before, "unshaped_reward": before} | row.info
            row.reward = reward
            changes.append(reward - before)
        changes = changes or [0.0]
        return exps, {
            "reward_diff/mean": fmean(changes),
            "reward_diff/min": min(changes),
            "reward_diff/max": max(changes),
            "shaping_skipped_count": skipped,
        }


@EXPERIENCE_OPERATORS.register_module("pass_rate_calculator")
class PassRateCalculator(ExperienceOperator):
    """Reports each problem's mean reward, before any shaping, as `selector_metric` for `TasksetScheduler.update`."""

    def process(self, exps: list[Experience]) -> Processed:
        rewards = defaultdict(list)
        for row in exps:
            problem = _taskset_and_index(row)
            if problem and row.scored:
                rewards[problem].append(row.raw_reward or 0.0)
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


def _taskset_and_index(experience: Experience) -> tuple[int, int] | None:
    if task_index := experience.info.get("task_index"):
        return task_index["taskset_id"], task_index["index"]
    if experience.problem:
        return experience.problem.taskset, experience.problem.index
    return None


@EXPERIENCE_OPERATORS.register_module("data_juicer")
class DataJuicerOperator(ExperienceOperator):
    """Runs Data-Juicer's filters on each reply's text, and copies their statistics to its `info`."""

    def __init__(
        self,
        service_config: Any = None,
        operators: list[dict[str, Any]] | None = None,
        config_path: str | None = None,
        np: int = 4,
    ) -> None:
        for key, value in dict(service_config or {}).items():
            one_of("key of service_config:", key, ("server_url", "auto_start", "port"))
            if key != "auto_start" and value is not None:
                raise InputError(f"Data-Juicer runs in a child process, not on a server. Unset service_config.{key}.")
        self._juicer = DataJuicer(operators, config_path, np, edits_allowed=False)

    def process(self, exps: list[Experience]) -> Processed:
        began = time.perf_counter()
        texts = [{"text": row.completion} for row in exps]
        columns = [{"prompt": as_text(row.problem.prompt) if row.problem else "", "reward": row.reward} for row in exps]
        kept = []
        for index, _, statistics in self._juicer.run(texts, columns, [digests_in(row.images) for row in exps]):
            exps[index].info |= statistics
            kept.append(exps[index])
        return kept, {
            "filtered_count": len(exps) - len(kept),
            "time/dj_process_experience": time.perf_counter() - began,
        }

    def close(self) -> None:
        self._juicer.close()


def as_text(prompt: Any) -> str:
    """A prompt as one string, with a line for each message."""
    if isinstance(prompt, list):
        return "\n".join(text_of(message.get("content")) for message in prompt)
    return str(prompt)


def operator_name(operator: Any) -> str:
    return getattr(operator, "__name__", type(operator).__name__)


def run_operators(operators: Sequence[Any], exps: list[Experience]) -> Processed:
    """Run operators or plain functions in turn. Their metrics are merged, with counts added up and each one's time."""
    metrics: dict[str, Any] = {}
    for number, operator in enumerate(operators):
        began = time.perf_counter()
        exps, operator_metrics = _run_operator(operator, exps)
        for name, value in operator_metrics.items():
            metrics[name] = metrics.get(name, 0) + value if name.endswith("_count") else value
        metrics[f"time/experience_pipeline/operator/{number}_{operator_name(operator)}"] = time.perf_counter() - began
    return exps, metrics


def _run_operator(operator: Any, exps: list[Experience]) -> Processed:
    if isinstance(operator, ExperienceOperator) and operator.takes_all_rows:
        return operator.process(exps)
    process = operator.process if hasattr(operator, "process") else operator
    kept, metrics = as_pair(process(last_rows(exps)), "An operator", "experiences, metrics")
    return with_earlier_rows(kept, exps), metrics


def close_operators(operators: Iterable[Any]) -> None:
    """Close each that can be closed, even if another fails to."""
    with ExitStack() as closing:
        for operator in operators:
            if hasattr(operator, "close"):
                closing.callback(operator.close)


def pipeline_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Those metrics of the operators that are numbers, under the names that they are logged by."""
    numbers = {name: value for name, value in metrics.items() if isinstance(value, Real)}
    return {
        name if name.startswith("time/") else f"experience_pipeline/{name}": value for name, value in numbers.items()
    }
