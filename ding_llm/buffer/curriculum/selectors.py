"""Selectors choose which problems of a task set come next."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from ding_llm._core.plugins import Registry
from ding_llm.buffer.config import TaskSelectorConfig
from ding_llm.config.schema import Count, Section, Weight
from ding_llm.data import Problem
from ding_llm.data.columns import as_number, find_column
from ding_llm.errors import InputError, one_of

from .estimators import InterpolationBetaPREstimator

SELECTORS = Registry("selector")


class BaseSelector(ABC):
    """`data_source` has `dataset` and `dataset_size`. A draw depends only on seed, position and feedback."""

    takes_feedback = False
    draws_distinct = False
    """Whether a draw never holds a problem twice, and so cannot be larger than the task set."""

    def __init__(self, data_source: Any, config: TaskSelectorConfig) -> None:
        self.data_source, self.config = data_source, config
        self.dataset_size: int = data_source.dataset_size
        self.current_index = 0

    def get_indices(self, batch_size: int, return_extra_info: bool = False) -> Any:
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
        """[problems, feature keys]."""
        dataset = self.data_source.dataset
        if isinstance(dataset, Mapping):
            dataset = [dict(zip(dataset, values, strict=True)) for values in zip(*dataset.values(), strict=True)]
        rows = [
            (each.where, each.row) if isinstance(each, Problem) else (f"row {at}", each)
            for at, each in enumerate(dataset)
        ]
        keys = [
            str(find_column("The task set", list(rows[0][1]), "feature_keys", key)) for key in self.config.feature_keys
        ]
        return np.array([[as_number(row.get(key), where, key) for key in keys] for where, row in rows])


@SELECTORS.register_module("sequential")
class SequentialSelector(BaseSelector):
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
                self._epoch, self._order = (
                    epoch,
                    np.random.default_rng(self.config.seed + epoch).permutation(self.dataset_size),
                )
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

    def __init__(self, data_source: Any, config: TaskSelectorConfig) -> None:
        super().__init__(data_source, config)
        if not config.feature_keys:
            raise InputError("offline_easy2hard needs columns to sort by. Set feature_keys.")
        self._values = self._features()
        self._order = np.lexsort(self._values.T[::-1])[::-1]

    def choose(self, batch_size: int) -> np.ndarray:
        return self._order[self._positions(batch_size) % self.dataset_size]

    def _describe(self, indices: np.ndarray) -> dict[str, Any]:
        return {f"feat{at}": column.tolist() for at, column in enumerate(self._values[indices].T, 1)}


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

    def __init__(self, data_source: Any, config: TaskSelectorConfig) -> None:
        super().__init__(data_source, config)
        if len(config.feature_keys) != 2:
            raise InputError("difficulty_based needs two feature_keys: the pass rates of a weak and of a strong model.")
        for key in config.kwargs:
            one_of("argument of difficulty_based:", key, _DifficultyArgs.model_fields)
        try:
            self._args = args = _DifficultyArgs(**config.kwargs)
        except ValidationError as error:
            raise InputError(f"difficulty_based: {error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
        features = self._features()
        if features.min() < 0 or features.max() > 1:
            raise InputError(
                f"{config.feature_keys} must be pass rates from 0 to 1, not {features.min():g} to {features.max():g}."
            )
        self.diff_estimator = InterpolationBetaPREstimator(
            features, args.m, args.lamb, args.rho, adaptive_rho=args.adaptive_rho
        )

    def get_scores(self) -> np.ndarray:
        return -np.abs(
            self._args.target_reward - self.diff_estimator.predict_pr(self._rng(), do_sample=self._args.do_sample)
        )

    def choose(self, batch_size: int) -> np.ndarray:
        keys = self.get_scores()
        if self._args.tau:  # The largest of these are draws from the softmax without replacement, at any tau.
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
