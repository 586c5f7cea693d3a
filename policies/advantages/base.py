"""The base class of advantage functions, and the statistics that they share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.plugins import Registry, constructor_defaults
from ding_llm.data import Experience, group_experiences
from ding_llm.policies.masked import select

AdvantageOutput: TypeAlias = tuple[list[Experience], dict[str, float]]
TokenOutput: TypeAlias = tuple[dict[str, Tensor], dict[str, float]]

ADVANTAGE_FN = Registry("advantage function")


class AdvantageFn(ABC):
    takes_episodes = False
    """Set this to be given unscored steps too, if only an episode's last step needs a reward."""

    @abstractmethod
    def __call__(self, experiences: Any) -> tuple[Any, dict[str, float]]:
        """Set `advantages` on scored experiences. Returns those to train on, and metrics."""

    @classmethod
    def compute_in_trainer(cls) -> bool:
        """Whether the policy calls it on a padded batch, rather than `advantage_estimator` on experiences."""
        return False

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        """The constructor arguments that a config starts from."""
        return constructor_defaults(cls)


class GroupAdvantageFn(AdvantageFn):
    """One scalar for each reply, from the rewards of its group."""

    @abstractmethod
    def of_group(self, rewards: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """The scalars of one group, and its metrics."""

    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        groups = scored_groups(experiences)
        per_group = []
        for group in groups:
            scalars, metrics = self.of_group(rewards_of(group))
            assign(group, scalars)
            per_group.append(metrics)
        return [experience for group in groups for experience in group], summarise(per_group)


class TokenAdvantageFn(AdvantageFn):
    """Works on a padded batch. `compute` names the fields that it needs, and the policy provides them."""

    @abstractmethod
    def compute(self, *args: Any, **kwargs: Any) -> TokenOutput:
        """New fields, `advantages` among them, and metrics. Per-token inputs are [B, T], and 0 off the mask."""

    @classmethod
    def compute_in_trainer(cls) -> bool:
        return True

    @property
    def inputs(self) -> set[str]:
        return set(inspect.signature(self.compute).parameters)

    @torch.no_grad()
    def __call__(self, experiences: Mapping[str, Tensor]) -> TokenOutput:
        mask = experiences["action_mask"]
        given = {name: experiences[name] for name in self.inputs}
        masked = {name: select(values, mask) for name, values in given.items() if values.shape == mask.shape}
        fields, metrics = self.compute(**(given | masked))
        advantages = select(fields["advantages"], mask)
        returns = select(fields.get("returns", advantages), mask)
        return {**experiences, **fields, "advantages": advantages, "returns": returns}, metrics


class Seeded:
    """Holds a random stream, which a checkpoint saves."""

    _rng: np.random.Generator

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]


def scored_groups(experiences: Iterable[Experience]) -> list[list[Experience]]:
    """The experiences that have a reward, group by group."""
    return group_experiences(experience for experience in experiences if experience.scored)


def rewards_of(experiences: Iterable[Experience]) -> np.ndarray:
    return np.array([experience.reward for experience in experiences], np.float64)


def mean_and_std(values: np.ndarray, ddof: int = 1) -> tuple[float, float]:
    """The mean and std, exact for equal values: a rounding error divided by a std near 0 would look like signal."""
    if values.min() == values.max():
        return float(values[0]), 0.0
    return float(values.mean()), float(values.std(ddof=ddof))


def baseline_and_std(values: np.ndarray, zero_lone: bool, ddof: int = 1) -> tuple[float, float]:
    """As `mean_and_std`, but a lone value has std 1 and mean 0, or with `zero_lone` is its own mean."""
    if len(values) == 1:
        return (float(values[0]) if zero_lone else 0.0), 1.0
    return mean_and_std(values, ddof)


def assign(experiences: Iterable[Experience], scalars: Iterable[float]) -> None:
    """Give every action token of each experience its scalar."""
    for experience, scalar in zip(experiences, scalars, strict=True):
        experience.advantages = np.where(experience.action_mask, scalar, 0.0)


def summarise(per_group: Sequence[Mapping[str, float]], prefix: str = "group_advantages") -> dict[str, float]:
    """The mean, max and min over the groups of each of their metrics."""
    if not per_group:
        return {}
    return {
        f"{prefix}/{name}/{reduce.__name__}": float(reduce([metrics[name] for metrics in per_group]))
        for name in per_group[0]
        for reduce in (np.mean, np.max, np.min)
    }
