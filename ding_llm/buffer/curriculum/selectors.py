"""Selectors choose which problems of a task set come next."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import Field, ValidationError

from ding_llm._core.plugins import Registry
from ding_llm.config.schema import Count, Section, Weight, Whole
from ding_llm.data import Problem
from ding_llm.data.columns import as_number, find_column
from ding_llm.errors import InputError, one_of

from .estimators import InterpolationBetaPREstimator

SELECTORS = Registry("selector")


class SelectorConfig(Section):
    """The selector of one task set. A run derives it from `data`."""

    selector_type: str = "sequential"
    seed: Whole = 42
    feature_keys: list[str] = Field(default_factory=list)
    kwargs: dict[str, Any] = Field(default_factory=dict)


class BaseSelector(ABC):
    """Draws indices into `data_source`, which has `dataset` and `dataset_size`. A subclass defines `choose`.

    A draw depends only on the seed, the position and the feedback so far.
    """

    takes_feedback = False
    draws_distinct = False
    """Whether a draw never holds a problem twice, and so cannot be larger than the task set."""

    def __init__(self, data_source: Any, config: SelectorConfig) -> None:
        self.data_source = data_source
        self.config = config
        self.dataset_size: int = data_source.dataset_size
        self.current_index = 0

    def get_indices(self, batch_size: int, return_extra_info: bool = False) -> Any:
        """The next indices. With `return_extra_info`, also a dict of what they were chosen by."""
        self.require_enough(batch_size)
        indices = np.asarray(self.choose(batch_size), int)
        if indices.shape != (batch_size,) or not ((indices >= 0) & (indices < self.dataset_size)).all():
            raise InputError(
                f"{type(self).__name__}.choose must return {batch_size} indices below {self.dataset_size}, "
                f"not {indices.tolist()!s:.60}."
            )
        extra = {"indices": indices.tolist(), **self._describe(indices)} if return_extra_info else None
        self.current_index += batch_size
        return indices.tolist() if extra is None else (indices.tolist(), extra)

    @abstractmethod
    def choose(self, batch_size: int) -> Sequence[int] | np.ndarray:
        """The next indices. `current_index` is how many were drawn before."""

    def update(self, indices: Sequence[int], values: Sequence[float]) -> None:  # noqa: B027
        """Take the pass rates of some problems."""

    def state_dict(self) -> dict[str, Any]:
        return {"current_index": self.current_index}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.current_index = state["current_index"]

    def _describe(self, indices: np.ndarray) -> dict[str, Any]:
        return {}

    def _positions(self, batch_size: int) -> np.ndarray:
        return np.arange(self.current_index, self.current_index + batch_size)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(self.config.seed + self.current_index)

    def require_enough(self, batch_size: int) -> None:
        if self.draws_distinct and batch_size > self.dataset_size:
            raise InputError(
                f"{type(self).__name__} cannot draw {batch_size} different problems from {self.dataset_size}. "
                "Lower rollout.prompts_per_step, or use the selector shuffle."
            )

    def _features(self) -> np.ndarray:
        """The values of `feature_keys` as an array [problems, keys]."""
        dataset = self.data_source.dataset
        if isinstance(dataset, Mapping):
            dataset = [dict(zip(dataset, values, strict=True)) for values in zip(*dataset.values(), strict=True)]
        rows = [
            (item.where, item.row) if isinstance(item, Problem) else (f"row {index}", item)
            for index, item in enumerate(dataset)
        ]
        _, first_row = rows[0]
        columns = list(first_row)
        keys = [str(find_column("The task set", columns, "feature_keys", key)) for key in self.config.feature_keys]
        return np.array([[as_number(row.get(key), where, key) for key in keys] for where, row in rows])


@SELECTORS.register_module("sequential")
class SequentialSelector(BaseSelector):
    """Every problem once in each epoch, in the order of the data."""

    def choose(self, batch_size: int) -> np.ndarray:
        return self._positions(batch_size) % self.dataset_size


@SELECTORS.register_module("shuffle")
class ShuffleSelector(BaseSelector):
    """Every problem once in each epoch, in a new order."""

    _epoch = -1

    def choose(self, batch_size: int) -> list[int]:
        chosen = []
        for position in self._positions(batch_size).tolist():
            epoch, offset = divmod(position, self.dataset_size)
            if epoch != self._epoch:
                self._order = np.random.default_rng(self.config.seed + epoch).permutation(self.dataset_size)
                self._epoch = epoch
            chosen.append(self._order[offset])
        return chosen


@SELECTORS.register_module("random")
class RandomSelector(BaseSelector):
    """Different problems within a draw, whatever the earlier draws were."""

    draws_distinct = True

    def choose(self, batch_size: int) -> np.ndarray:
        return self._rng().choice(self.dataset_size, batch_size, replace=False)


@SELECTORS.register_module("offline_easy2hard")
class OfflineEasy2HardSelector(BaseSelector):
    """From the highest features down, so they must say how easy a problem is, as pass rates do."""

    def __init__(self, data_source: Any, config: SelectorConfig) -> None:
        super().__init__(data_source, config)
        if not config.feature_keys:
            raise InputError("offline_easy2hard needs columns to sort by. Set feature_keys.")
        self._values = self._features()
        self._order = np.lexsort(self._values.T[::-1])[::-1]

    def choose(self, batch_size: int) -> np.ndarray:
        return self._order[self._positions(batch_size) % self.dataset_size]

    def _describe(self, indices: np.ndarray) -> dict[str, Any]:
        return {f"feat{number}": column.tolist() for number, column in enumerate(self._values[indices].T, 1)}


class _DifficultyArgs(Section):
    m: Count = 16
    lamb: float = 0.2
    rho: float = 0.2
    adaptive_rho: bool = False
    do_sample: bool = True
    target_reward: float = 0.5  # Half-solved problems teach the most.
    tau: Weight = 0.0


@SELECTORS.register_module("difficulty_based")
class DifficultyBasedSelector(BaseSelector):
    """Prefers the problems whose estimated pass rate is nearest `target_reward`; with `tau` 0, it takes only those."""

    takes_feedback = draws_distinct = True

    def __init__(self, data_source: Any, config: SelectorConfig) -> None:
        super().__init__(data_source, config)
        if len(config.feature_keys) != 2:
            raise InputError("difficulty_based needs two feature_keys: the pass rates of a weak and of a strong model.")
        for key in config.kwargs:
            one_of("argument of difficulty_based:", key, _DifficultyArgs.model_fields)
        try:
            self._args = args = _DifficultyArgs(**config.kwargs)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"difficulty_based: {first['loc'][0]}: {first['msg']}.") from None
        features = self._features()
        if features.min() < 0 or features.max() > 1:
            raise InputError(
                f"{config.feature_keys} must be pass rates from 0 to 1, not {features.min():g} to {features.max():g}."
            )
        self.diff_estimator = InterpolationBetaPREstimator(
            features, args.m, args.lamb, args.rho, adaptive_rho=args.adaptive_rho
        )

    def get_scores(self) -> np.ndarray:
        """For each problem, minus the distance of its pass rate from the target."""
        pass_rates = self.diff_estimator.predict_pr(self._rng(), do_sample=self._args.do_sample)
        return -np.abs(self._args.target_reward - pass_rates)

    def choose(self, batch_size: int) -> np.ndarray:
        keys = self.get_scores()
        if self._args.tau:  # Gumbel top-k: the largest keys are draws from the softmax without replacement.
            keys = keys / self._args.tau + self._rng().spawn(1)[0].gumbel(size=len(keys))
        best = np.flatnonzero(keys >= np.partition(keys, -batch_size)[-batch_size])
        return best[np.argsort(-keys[best], kind="stable")[:batch_size]]

    def update(self, indices: Sequence[int], values: Sequence[float]) -> None:
        self.diff_estimator.update(indices, values)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"estimator": self.diff_estimator.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.diff_estimator.load_state_dict(state["estimator"])

    def _describe(self, indices: np.ndarray) -> dict[str, Any]:
        estimator = self.diff_estimator
        arrays = {
            "scores": self.get_scores(),
            "alphas": estimator.alphas,
            "betas": estimator.betas,
            "point": estimator.predict_pr(),
        }
        return {name: values[indices].tolist() for name, values in arrays.items()}
