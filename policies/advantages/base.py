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
from ding_llm.errors import InputError, as_pair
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
    """Advantages for each token, on a padded batch. The policy calls it once for each batch, without gradient.

    `compute` names the fields that it needs, and the policy provides them. One with a default may be absent.
    """

    @abstractmethod
    def compute(self, *args: Any, **kwargs: Any) -> TokenOutput:
        """New fields, `advantages` among them, and metrics. Per-token inputs are [B, T], and 0 off the mask.

        `advantages` is [B, T], or [B, 1] for one value for each row.
        """

    @classmethod
    def compute_in_trainer(cls) -> bool:
        return True

    @property
    def inputs(self) -> set[str]:
        return set(self._parameters())

    @property
    def required(self) -> set[str]:
        """The inputs that have no default."""
        return {name for name, parameter in self._parameters().items() if parameter.default is parameter.empty}

    @torch.no_grad()
    def __call__(self, experiences: Mapping[str, Tensor]) -> TokenOutput:
        mask = experiences["action_mask"]
        given = {name: experiences[name] for name in self.required | (self.inputs & set(experiences.keys()))}
        for name, values in given.items():
            if isinstance(values, Tensor) and values.shape == mask.shape:
                given[name] = select(values, mask)
        who = f"{type(self).__name__}.compute"
        fields, metrics = as_pair(self.compute(**given), who, '{"advantages": tensor}, metrics')
        _check_advantages(who, fields, mask)
        advantages = select(fields["advantages"], mask)
        returns = select(fields.get("returns", advantages), mask)
        numbers = {name: value.item() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        return {**experiences, **fields, "advantages": advantages, "returns": returns}, numbers

    def _parameters(self) -> dict[str, inspect.Parameter]:
        parameters = inspect.signature(self.compute).parameters
        catch_alls = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        return {name: parameter for name, parameter in parameters.items() if parameter.kind not in catch_alls}


def _check_advantages(who: str, fields: Any, mask: Tensor) -> None:
    """A [B] tensor is refused, as it would be taken for one value for each column whenever B equals T."""
    if not isinstance(fields, Mapping) or not isinstance(fields.get("advantages"), Tensor):
        raise InputError(f'{who} must return ({{"advantages": tensor}}, metrics).')
    for name in ("advantages", "returns"):
        values = fields.get(name)
        if isinstance(values, Tensor) and values.shape not in (mask.shape, (len(mask), 1)):
            raise InputError(
                f"{who} gives {name} of shape {list(values.shape)}, and the batch is {list(mask.shape)}. "
                "Give one for each token, or with values[:, None] one for each row."
            )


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
