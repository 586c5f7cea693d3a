"""Middleware that draw from a dataset."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from math import ceil
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch

from ding_llm._core.log import logger
from ding_llm.buffer import (
    SequentialSelector,
    ShuffleSelector,
    TaskSelectorConfig,
    Taskset,
    TasksetScheduler,
    load_tasksets,
)
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data import Problem
from ding_llm.data.batch import as_batch
from ding_llm.data.fingerprint import fingerprint
from ding_llm.data.offline import OfflineDataset
from ding_llm.data.problems import ProblemSource
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role, task
from ding_llm.model.source import model_source

from .held_out import tasksets_without_held_out

_SAME_DATA = "Use the same data, also for `eval.*`, whose rows are left out of training, or begin a new run."


class Cursor:
    """A position in the epochs of a dataset, laid end to end. Each epoch has its own seeded order."""

    def __init__(self, cfg: Config, size: int) -> None:
        kind = ShuffleSelector if cfg.data.shuffle else SequentialSelector
        self._selector = kind(SimpleNamespace(dataset_size=size), TaskSelectorConfig(seed=cfg.seed))
        self.size = size
        self.state_dict, self.load_state_dict = self._selector.state_dict, self._selector.load_state_dict

    @property
    def position(self) -> int:
        return self._selector.current_index

    def take(self) -> int:
        return int(self._selector.get_indices(1)[0])


class Fetcher(Middleware):
    """Draws `_per_step` of `_size` rows in each step."""

    _cfg: Config
    _cursor: Any
    _size: int
    _per_step: int

    @property
    def steps(self) -> int | None:
        """The length of the run: to `train.steps` or `data.epochs`, whichever is set and comes first."""
        by_data = ceil((self._cfg.data.epochs or 0) * self._size / self._per_step)
        return min(filter(None, (by_data, self._cfg.train.steps)), default=None)

    def state_dict(self) -> dict[str, Any]:
        return {**self._cursor.state_dict(), "rows": self._cursor.size, "fingerprint": self._fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("rows", self._cursor.size) != self._cursor.size:
            raise InputError(
                f"{type(self).__name__} has {self._cursor.size} rows, and had {state['rows']} when it was saved. "
                + _SAME_DATA
            )
        if state.get("fingerprint", self._fingerprint) != self._fingerprint:
            raise InputError(
                f"The data of {type(self).__name__} has changed since the checkpoint: its rows have other content or "
                f"another order, so some would be trained on twice and others never. {_SAME_DATA}"
            )
        self._cursor.load_state_dict(state)

    def _rows(self) -> Iterable[Any]:
        """All that it draws from, in the order that its position refers to."""
        return ()

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._rows())

    def go_on_from(self, earlier: Self) -> None:
        if self._order() == earlier._order():
            self.load_state_dict(earlier.state_dict())
        else:
            logger.info("%s has other data or selectors than before, so it begins anew.", type(self).__name__)

    def _order(self) -> Any:
        """What a position is a position in."""
        selectors = [(type(selector), selector.dataset_size) for selector in getattr(self._cursor, "selectors", ())]
        return self._cursor.size, self._fingerprint, selectors

    def _next_count(self, position: int) -> int:
        """The size of this step's draw, which ends the run if it is the last."""
        epochs = self._cfg.data.epochs
        if epochs is None or position + self._per_step < epochs * self._size:
            return self._per_step
        task.finish = True
        return max(epochs * self._size - position, 0)


def fitting_problems(cfg: Config, problems: list[Problem]) -> list[Problem]:
    """Tokenise every prompt now, so that a bad one stops the run before the weights load."""
    return model_source(cfg).encoder(cfg).fitting(problems) if cfg.model.path else problems


class problem_fetcher(Fetcher):
    """Puts the next `rollout.prompts_per_step` problems in `ctx.problems`, and ends the run after `data.epochs`.

    `dataset` is anything that `load_problems` reads, a `range` of reset seeds, or a list of `Taskset`s; by default,
    `data.path`, `data.tasksets` or `data.seeds`. The selectors are those of its `scheduler`.
    """

    roles = (Role.COLLECTOR,)
    writes = ("problems",)

    def __init__(self, cfg: ConfigLike, dataset: ProblemSource | list[Taskset] | None = None) -> None:
        self._cfg = load_config(cfg)
        source: Any = dataset
        ready = isinstance(source, list) and source and isinstance(source[0], Taskset)
        given: list[Taskset] = source if ready else load_tasksets(self._cfg, source)
        count = sum(taskset.dataset_size for taskset in given)
        given = tasksets_without_held_out(self._cfg, given)
        self._held_out = count - sum(taskset.dataset_size for taskset in given)
        tasksets = [replace(each, dataset=fitting_problems(self._cfg, each.dataset)) for each in given]
        # Peers that fetch from the same data must neither sample the same replies nor share group names.
        self._offset = (task.router.node_id or 0) << 32 if task.router.link else 0
        for each in tasksets if self._offset else ():
            each.task_selector = copy(each.task_selector)
            each.task_selector.seed += self._offset
        self.scheduler = self._cursor = TasksetScheduler({}, self._cfg, tasksets)
        self._size, self._per_step = self.scheduler.size, self._cfg.rollout.prompts_per_step
        self._dropped = sum(each.dataset_size for each in given) - self._size
        self.gets_feedback = False
        if len(tasksets) == 1:
            self.scheduler.selectors[0].require_enough(self._per_step)

    def __call__(self, ctx: Any) -> None:
        scheduler = self.scheduler
        if not self.gets_feedback and any(each.takes_feedback for each in scheduler.selectors):
            raise InputError("This selector needs pass rates. Use selector_feedback(fetcher) after reward_mapper.")
        ctx.problems = scheduler.draw(self._next_count(scheduler.position))
        if self._offset:
            ctx.problems = [replace(each, draw=each.draw + self._offset) for each in ctx.problems]
        ctx.info_for_logging |= {"epoch": scheduler.position / self._size, "dropped_prompts": self._dropped}
        if self._held_out:
            ctx.info_for_logging["held_out_rows"] = self._held_out
        if len(scheduler.tasksets) > 1:
            for number, each in enumerate(scheduler.tasksets):
                ctx.info_for_logging[f"problems/{each.name}"] = sum(
                    problem.taskset == number for problem in ctx.problems
                )

    def on_held_out(self, evaluator: Any) -> None:
        for taskset in self.scheduler.tasksets:
            evaluator.compare_with(taskset.dataset)

    def _rows(self) -> Iterable[Any]:
        return (problem for taskset in self.scheduler.tasksets for problem in taskset.dataset)


class offline_data_fetcher(Fetcher):
    """Puts `collate_fn` of the next `train.rows_per_batch` rows in `ctx.train_data`; at an epoch's end, fewer.

    By default, the rows of an `offline_dataset` become a batch for `LLMPolicy`, and any others stay a list.
    """

    roles = (Role.LEARNER, Role.FETCHER)
    writes = ("train_data",)

    def __init__(
        self, cfg: ConfigLike, dataset: Sequence[Any], collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> None:
        if not len(dataset):
            raise InputError("The dataset has no rows. Give it at least one.")
        self._cfg = load_config(cfg)
        self._dataset, self._collate = dataset, collate_fn
        self._cursor = Cursor(self._cfg, len(dataset))

    @property
    def steps(self) -> int | None:
        """The length of the run: to `train.steps` or `data.epochs`, whichever is set and comes first."""
        by_data = (self._cfg.data.epochs or 0) * ceil(len(self._dataset) / self._cfg.train.rows_per_batch)
        return min(filter(None, (by_data, self._cfg.train.steps)), default=None)

    def __call__(self, ctx: Any) -> None:
        size = len(self._dataset)
        epoch, offset = divmod(self._cursor.position, size)
        if epoch and not offset:
            ctx.train_epoch += 1
        count = min(self._cfg.train.rows_per_batch, size - offset)
        rows = [self._dataset[self._cursor.take()] for _ in range(count)]
        ctx.train_data = as_batch(rows, ctx.total_step) if self._collate is None else self._collate(rows)
        ctx.info_for_logging["epoch"] = self._cursor.position / size
        if isinstance(self._dataset, OfflineDataset):
            ctx.info_for_logging |= {"dropped_rows": self._dataset.dropped, "truncated_rows": self._dataset.truncated}
            if self._dataset.held_out:
                ctx.info_for_logging["held_out_rows"] = self._dataset.held_out
        ctx.trained_env_step += count
        if self._cfg.data.epochs and self._cursor.position >= self._cfg.data.epochs * size:
            task.finish = True

    def on_held_out(self, evaluator: Any) -> None:
        if isinstance(self._dataset, OfflineDataset):
            evaluator.compare_with(self._dataset)

    def _rows(self) -> Iterable[Any]:
        """Nothing of a dataset that makes its items on demand, as they may differ each time."""
        is_stored = isinstance(self._dataset, list | tuple | np.ndarray | torch.Tensor)
        return self._dataset if is_stored or hasattr(self._dataset, "column_names") else ()
