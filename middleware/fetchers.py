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
from ding_llm.buffer.curriculum.scheduler import Taskset, TasksetScheduler, load_tasksets
from ding_llm.buffer.curriculum.selectors import SelectorConfig, SequentialSelector, ShuffleSelector
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data import Problem
from ding_llm.data.batch import as_batch
from ding_llm.data.fingerprint import fingerprint
from ding_llm.data.offline import OfflineDataset
from ding_llm.data.problems import ProblemSource
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, OfflineRLContext, OnlineRLContext, Role, task
from ding_llm.model.source import has_source, model_source
from ding_llm.policies import LLMPolicy

from .held_out import tasksets_without_held_out

_SAME_DATA = "Use the same data, also for `eval.*`, whose rows are left out of training, or begin a new run."


class Cursor:
    """A position in the epochs of a dataset, laid end to end. Each epoch has its own seeded order."""

    def __init__(self, cfg: Config, size: int) -> None:
        selector_class = ShuffleSelector if cfg.data.shuffle else SequentialSelector
        self._selector = selector_class(SimpleNamespace(dataset_size=size), SelectorConfig(seed=cfg.seed))
        self.size = size

    @property
    def position(self) -> int:
        return self._selector.current_index

    def take(self) -> int:
        """The index of the next row."""
        return int(self._selector.get_indices(1)[0])

    def state_dict(self) -> dict[str, Any]:
        return self._selector.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._selector.load_state_dict(state)


class Fetcher(Middleware):
    """A middleware with a position in a dataset. It saves that position, and refuses to resume in other data."""

    _cursor: Any
    """A `Cursor`, or a `TasksetScheduler`."""
    tokenizer_id: str | None = None
    """That of the source which has tokenised or measured its rows. None: they do not depend on one."""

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

    def go_on_from(self, earlier: Self) -> None:
        if self._data_identity() == earlier._data_identity():
            self.load_state_dict(earlier.state_dict())
        else:
            logger.info("%s has other data or selectors than before, so it begins anew.", type(self).__name__)

    def _rows(self) -> Iterable[Any]:
        """All that it draws from, in the order that its position refers to."""
        return ()

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._rows())

    def _data_identity(self) -> Any:
        """What must be equal in two fetchers for the position of one to hold in the other."""
        selectors = self._cursor.selectors if isinstance(self._cursor, TasksetScheduler) else []
        return self._cursor.size, self._fingerprint, [(type(selector), selector.dataset_size) for selector in selectors]


class EpochFetcher(Fetcher):
    """A fetcher that draws `per_step` rows in each step, and ends the run after `epochs`."""

    per_step: int

    def __init__(self, cfg: ConfigLike) -> None:
        self._cfg = load_config(cfg)
        self._overrides: dict[str, Any] = {}

    @property
    def epochs(self) -> int | None:
        """`data.epochs`, unless it has been set here. None is no end."""
        epochs: int | None = self._overrides.get("epochs", self._cfg.data.epochs)
        return epochs

    @epochs.setter
    def epochs(self, epochs: int | None) -> None:
        self._overrides["epochs"] = epochs

    @property
    def steps(self) -> int | None:
        """The length of the run: to `train.steps` or `data.epochs`, whichever is set and comes first."""
        limits = [self._cfg.train.steps, self._steps_for(self.epochs or 0)]
        return min(filter(None, limits), default=None)

    def _steps_for(self, epochs: int) -> int:
        """The steps that so many epochs take, if a draw may span two of them."""
        size: int = self._cursor.size
        return ceil(epochs * size / self.per_step)

    def _next_count(self) -> int:
        """The size of this step's draw. If that is the last, it ends the run."""
        if self.epochs is None:
            return self.per_step
        left: int = self.epochs * self._cursor.size - self._cursor.position
        if left > self.per_step:
            return self.per_step
        task.finish = True
        return max(left, 0)


def fitting_problems(cfg: Config, problems: list[Problem]) -> list[Problem]:
    """The problems whose prompts fit. Tokenising them all now lets a bad one stop the run before the weights load."""
    return model_source(cfg).encoder(cfg).fitting(problems) if has_source(cfg) else problems


def tokenizer_id_of(cfg: Config) -> str:
    return model_source(cfg).tokenizer_id if has_source(cfg) else ""


def check_tokenizer(policy: Any, user: Any, tokenizer_id: str | None) -> None:
    """Refuse a middleware whose rows have met another tokenizer than the one that the policy was given."""
    if isinstance(policy, LLMPolicy) and tokenizer_id not in (None, policy.models.tokenizer_id):
        raise InputError(
            f"The rows of {type(user).__name__} were read with another tokenizer than the policy's. "
            "Make the policy first, and then the data and the middleware from policy.cfg."
        )


class problem_fetcher(EpochFetcher):
    """Puts the next `rollout.prompts_per_step` problems in `ctx.problems`, and ends the run after `data.epochs`.

    `dataset` is anything that `load_problems` reads, a `range` of reset seeds, or a list of `Taskset`s; by default,
    `data.path`, `data.tasksets` or `data.seeds`. The selectors are those of its `scheduler`.
    """

    roles = (Role.COLLECTOR,)
    writes = ("problems",)

    def __init__(self, cfg: ConfigLike, dataset: ProblemSource | list[Taskset] | None = None) -> None:
        super().__init__(cfg)
        given = _as_tasksets(self._cfg, dataset)
        for_training = tasksets_without_held_out(self._cfg, given)
        tasksets = [replace(taskset, dataset=fitting_problems(self._cfg, taskset.dataset)) for taskset in for_training]
        if self._cfg.data.max_prompt_tokens:
            self.tokenizer_id = tokenizer_id_of(self._cfg)
        self._held_out = _count_problems(given) - _count_problems(for_training)
        self._dropped = _count_problems(for_training) - _count_problems(tasksets)
        # Peers that fetch from the same data must neither sample the same replies nor share group names.
        self._peer_offset = (task.router.node_id or 0) << 32 if task.router.link else 0
        if self._peer_offset:
            for taskset in tasksets:
                taskset.task_selector = copy(taskset.task_selector)
                taskset.task_selector.seed += self._peer_offset
        self.scheduler = self._cursor = TasksetScheduler({}, self._cfg, tasksets)
        self.per_step = self._cfg.rollout.prompts_per_step
        self.gets_feedback = False
        if len(tasksets) == 1:
            self.scheduler.selectors[0].require_enough(self.per_step)

    def __call__(self, ctx: OnlineRLContext) -> None:
        scheduler = self.scheduler
        if not self.gets_feedback and any(selector.takes_feedback for selector in scheduler.selectors):
            raise InputError("This selector needs pass rates. Use selector_feedback(fetcher) after reward_mapper.")
        problems = scheduler.draw(self._next_count())
        if self._peer_offset:
            problems = [replace(problem, draw=(problem.draw or 0) + self._peer_offset) for problem in problems]
        ctx.problems = problems
        ctx.info_for_logging |= {"epoch": scheduler.position / scheduler.size, "dropped_prompts": self._dropped}
        if self._held_out:
            ctx.info_for_logging["held_out_rows"] = self._held_out
        if len(scheduler.tasksets) > 1:
            for number, taskset in enumerate(scheduler.tasksets):
                drawn = sum(problem.taskset == number for problem in problems)
                ctx.info_for_logging[f"problems/{taskset.name}"] = drawn

    def on_held_out(self, evaluator: Any) -> None:
        for taskset in self.scheduler.tasksets:
            evaluator.compare_with(taskset.dataset)

    def _rows(self) -> Iterable[Any]:
        return (problem for taskset in self.scheduler.tasksets for problem in taskset.dataset)


def _as_tasksets(cfg: Config, dataset: Any) -> list[Taskset]:
    if isinstance(dataset, list) and dataset and isinstance(dataset[0], Taskset):
        return dataset
    return load_tasksets(cfg, dataset)


def _count_problems(tasksets: Iterable[Taskset]) -> int:
    return sum(taskset.dataset_size for taskset in tasksets)


class offline_data_fetcher(EpochFetcher):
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
        super().__init__(cfg)
        self.dataset = dataset
        if isinstance(dataset, OfflineDataset):
            self.tokenizer_id = dataset.tokenizer_id
        self._collate = collate_fn
        self._cursor = Cursor(self._cfg, len(dataset))

    @property
    def per_step(self) -> int:
        """`train.rows_per_batch`, unless it has been set here."""
        per_step: int = self._overrides.get("per_step", self._cfg.train.rows_per_batch)
        return per_step

    @per_step.setter
    def per_step(self, per_step: int) -> None:
        self._overrides["per_step"] = per_step

    def __call__(self, ctx: OfflineRLContext) -> None:
        size = len(self.dataset)
        epoch, offset = divmod(self._cursor.position, size)
        if epoch and not offset:
            ctx.train_epoch += 1
        count = min(self.per_step, size - offset)
        rows = [self.dataset[self._cursor.take()] for _ in range(count)]
        ctx.train_data = as_batch(rows, ctx.total_step) if self._collate is None else self._collate(rows)
        ctx.info_for_logging["epoch"] = self._cursor.position / size
        if isinstance(self.dataset, OfflineDataset):
            ctx.info_for_logging |= {"dropped_rows": self.dataset.dropped, "truncated_rows": self.dataset.truncated}
            if self.dataset.held_out:
                ctx.info_for_logging["held_out_rows"] = self.dataset.held_out
        ctx.trained_env_step += count
        if self.epochs and self._cursor.position >= self.epochs * size:
            task.finish = True

    def on_held_out(self, evaluator: Any) -> None:
        if isinstance(self.dataset, OfflineDataset):
            evaluator.compare_with(self.dataset)

    def _steps_for(self, epochs: int) -> int:
        """The steps that so many epochs take, as no batch spans two of them."""
        return epochs * ceil(len(self.dataset) / self.per_step)

    def _rows(self) -> Iterable[Any]:
        """The dataset, unless it makes its items on demand, as they may then differ each time."""
        is_stored = isinstance(self.dataset, list | tuple | np.ndarray | torch.Tensor)
        return self.dataset if is_stored or hasattr(self.dataset, "column_names") else ()
