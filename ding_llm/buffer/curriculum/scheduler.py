"""Draws problems from several task sets, each through its own selector."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ding_llm.config import ConfigLike, load_config
from ding_llm.config.checks import data_source_findings, enforce
from ding_llm.config.schema import DataConfig
from ding_llm.data import Problem
from ding_llm.data.loading import entry_data, named_entries, to_problems
from ding_llm.data.problems import ProblemSource
from ding_llm.errors import InputError

from .selectors import SELECTORS, BaseSelector, SelectorConfig
from .task_pipeline import curated_rows

_PLAIN_SELECTORS = ("sequential", "shuffle", "random")


@dataclass
class Taskset:
    """A named list of problems, and how to draw from it."""

    name: str
    dataset: list[Problem]
    task_selector: SelectorConfig

    @property
    def dataset_size(self) -> int:
        return len(self.dataset)


def load_tasksets(cfg: ConfigLike, dataset: ProblemSource | None = None) -> list[Taskset]:
    """The one task set of `dataset`, `data.path` or `data.seeds`, or those of `data.tasksets`."""
    cfg = load_config(cfg)
    if dataset is not None or not cfg.data.tasksets:
        if dataset is None and cfg.data.path is None and cfg.env:
            dataset = range(cfg.data.seeds)
        problems = to_problems(cfg, *curated_rows(cfg.data, dataset))
        return [Taskset("train", problems, selector_config(cfg.data, cfg.seed))]
    enforce(data_source_findings(cfg))
    tasksets: list[Taskset] = []
    for number, (name, entry) in enumerate(named_entries(cfg.data.tasksets).items()):
        data = entry_data(cfg, entry)
        source = None if entry.path else range(data.seeds)
        problems = to_problems(cfg, *curated_rows(data, source), entry)
        # The seeds are far apart, as a selector adds its position to its seed.
        tasksets.append(Taskset(name, problems, selector_config(data, cfg.seed + (number << 40))))
    return tasksets


def selector_config(data: DataConfig, seed: int) -> SelectorConfig:
    name = data.selector or ("shuffle" if data.shuffle else "sequential")
    args = data.selector_args
    if (name in _PLAIN_SELECTORS and (args or data.feature_keys)) or (name == "offline_easy2hard" and args):
        raise InputError(
            f"The selector {name} would ignore data.feature_keys or data.selector_args. Set data.selector."
        )
    return SelectorConfig(selector_type=name, seed=seed, feature_keys=data.feature_keys, kwargs=args)


class TasksetScheduler:
    """Mixes task sets in proportion to their sizes. `explorer_state` is an earlier `state_dict()`, or empty."""

    def __init__(
        self, explorer_state: Mapping[str, Any] | None, config: ConfigLike, tasksets: Sequence[Taskset] | None = None
    ) -> None:
        self._cfg = load_config(config)
        self.tasksets = list(load_tasksets(self._cfg) if tasksets is None else tasksets)
        if not self.tasksets or not all(taskset.dataset_size for taskset in self.tasksets):
            raise InputError("Every task set needs at least one problem.")
        self.selectors: list[BaseSelector] = [
            SELECTORS.get(taskset.task_selector.selector_type)(taskset, taskset.task_selector)
            for taskset in self.tasksets
        ]
        self.size = sum(taskset.dataset_size for taskset in self.tasksets)
        self.step = self.position = 0
        self._epoch = -1
        self._order: list[int] = []
        if explorer_state:
            self.load_state_dict(explorer_state)

    def build_orders(self, epoch: int) -> list[int]:
        """The task set that each position of an epoch draws from."""
        order = np.repeat(np.arange(len(self.tasksets)), [taskset.dataset_size for taskset in self.tasksets])
        np.random.default_rng(epoch).shuffle(order)
        return list(order.tolist())

    def read(self) -> list[Problem]:
        """`rollout.prompts_per_step` problems, until `train.steps`, or else while `data.epochs` have a whole batch."""
        size = self._cfg.rollout.prompts_per_step
        last_step = self._cfg.train.steps or (self._cfg.data.epochs or 1) * self.size // size
        if self.step >= last_step:
            raise StopIteration
        return self.draw(size)

    async def read_async(self) -> list[Problem]:
        try:
            return self.read()
        except StopIteration:
            raise StopAsyncIteration from None

    def draw(self, count: int) -> list[Problem]:
        """The next problems, without end."""
        problems: list[Problem] = []
        shares = Counter(self._taskset_at(position) for position in range(self.position, self.position + count))
        for number, share in shares.items():
            dataset = self.tasksets[number].dataset
            for index in self._select(number, share):
                draw = self.position + len(problems)
                problems.append(replace(dataset[index], index=index, taskset=number, draw=draw))
        self.step += 1
        self.position += count
        return problems

    def update(self, pipeline_metrics: dict[str, Any]) -> None:
        """Take `selector_metric` out of the metrics, and give each selector its pass rates."""
        for number, rates in pipeline_metrics.pop("selector_metric", {}).items():
            self.selectors[int(number)].update(rates["indices"], rates["values"])

    def state_dict(self) -> dict[str, Any]:
        states = [selector.state_dict() for selector in self.selectors]
        return {"taskset_states": states, "latest_iteration": self.step, "position": self.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        states = state.get("taskset_states", [])
        if states and len(states) != len(self.selectors):
            raise InputError(f"The state is of {len(states)} task sets, not {len(self.selectors)}. Use the same data.")
        for selector, saved in zip(self.selectors, states, strict=False):
            selector.load_state_dict(saved)
        self.step = state.get("latest_iteration", 0)
        self.position = state.get("position", self.step * self._cfg.rollout.prompts_per_step)

    def _select(self, number: int, count: int) -> list[int]:
        """The next `count` indices into one task set."""
        # Where two epochs meet, a small task set's share can be more than its size, which one draw may not allow.
        most = self.tasksets[number].dataset_size if len(self.tasksets) > 1 else count
        indices: list[int] = []
        for done in range(0, count, most):
            indices += self.selectors[number].get_indices(min(most, count - done))
        return indices

    def _taskset_at(self, position: int) -> int:
        epoch, offset = divmod(position, self.size)
        if epoch != self._epoch:
            self._order = self.build_orders(epoch)
            self._epoch = epoch
        return self._order[offset]
