"""Middleware that draw from a dataset."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.data import Problem, load_problems
from ding_llm.data.batch import as_batch
from ding_llm.data.offline import OfflineDataset
from ding_llm.data.problems import ProblemSource
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role, task
from ding_llm.model.source import model_source


class Cursor:
    """A position in the epochs of a dataset, laid end to end. Each epoch has its own seeded order."""

    def __init__(self, cfg: Config, size: int) -> None:
        self._cfg, self._size = cfg, size
        self._epoch, self._order = -1, np.arange(size)
        self.position = 0

    def take(self) -> int:
        epoch, offset = divmod(self.position, self._size)
        if self._cfg.data.shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._cfg.seed, epoch]).permutation(self._size)
        self.position += 1
        return int(self._order[offset])


class Fetcher(Middleware):
    _cursor: Cursor

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._cursor.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.position = state["position"]


def fitting_problems(cfg: Config, problems: list[Problem]) -> list[Problem]:
    """Tokenise every prompt now, so that a bad one stops the run before the weights load."""
    return model_source(cfg).encoder(cfg).fitting(problems) if cfg.model.path else problems


class problem_fetcher(Fetcher):
    """Puts the next `rollout.prompts_per_step` problems in `ctx.problems`, and ends the run after `data.epochs`.

    `dataset` is a JSONL file or a list of dicts; by default, `data.path`.
    """

    roles = (Role.COLLECTOR,)
    writes = ("problems",)

    def __init__(self, cfg: ConfigLike, dataset: ProblemSource | None = None) -> None:
        self._cfg = load_config(cfg)
        given = load_problems(self._cfg, dataset)
        self._problems = fitting_problems(self._cfg, given)
        self._dropped = len(given) - len(self._problems)
        self._cursor = Cursor(self._cfg, len(self._problems))
        epochs = self._cfg.data.epochs
        self._limit = epochs and epochs * len(self._problems)

    @property
    def steps(self) -> int | None:
        """The length of the run: to `train.steps` or `data.epochs`, whichever is set and comes first."""
        by_data = self._limit and ceil(self._limit / self._cfg.rollout.prompts_per_step)
        return min(filter(None, (by_data, self._cfg.train.steps)), default=None)

    def __call__(self, ctx: Any) -> None:
        start = self._cursor.position
        end = start + self._cfg.rollout.prompts_per_step
        if self._limit is not None and end >= self._limit:
            end, task.finish = self._limit, True
        ctx.problems = [replace(self._problems[self._cursor.take()], draw=draw) for draw in range(start, end)]
        ctx.info_for_logging |= {"epoch": end / len(self._problems), "dropped_prompts": self._dropped}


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
        ctx.trained_env_step += count
        if self._cfg.data.epochs and self._cursor.position >= self._cfg.data.epochs * size:
            task.finish = True
