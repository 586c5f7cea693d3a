"""The base class of advantage functions, and the statistics that they share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ding_llm.data import Experience
from ding_llm.plugins import Registry

AdvantageOutput: TypeAlias = tuple[list[Experience], dict[str, float]]

ADVANTAGE_FN = Registry("advantage function")


class AdvantageFn(ABC):
    @abstractmethod
    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        """Set `advantages` on scored experiences. Returns those to train on, and metrics."""

    @classmethod
    def default_args(cls) -> dict[str, Any]:
        """The constructor arguments that a config starts from."""
        parameters = inspect.signature(cls).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}


def rewards_of(experiences: Iterable[Experience]) -> np.ndarray:
    return np.array([each.reward for each in experiences], np.float64)


def mean_and_std(values: np.ndarray, ddof: int = 1) -> tuple[float, float]:
    """Equal values give exactly their value and 0: a rounding error divided by a std near 0 would look like signal."""
    if values.min() == values.max():
        return float(values[0]), 0.0
    return float(values.mean()), float(values.std(ddof=ddof))


def assign(experiences: Iterable[Experience], scalars: Iterable[float]) -> None:
    """Give every action token of each experience its scalar."""
    for experience, scalar in zip(experiences, scalars, strict=True):
        experience.advantages = np.where(experience.action_mask, scalar, 0.0)


def summarise(per_group: Sequence[Mapping[str, float]], prefix: str = "group_advantages") -> dict[str, float]:
    return {
        f"{prefix}/{name}/{reduce.__name__}": float(reduce([each[name] for each in per_group]))
        for name in (per_group[0] if per_group else ())
        for reduce in (np.mean, np.max, np.min)
    }
