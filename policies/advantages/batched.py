"""Group advantages on a padded batch, where a KL penalty can be part of the reward."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ding_llm.errors import positive

from .base import ADVANTAGE_FN, TokenAdvantageFn, TokenOutput, baseline_and_std
from .grouped import ASYMREGroupAdvantage, OPMDGroupAdvantage


def by_group(of_group: Callable[[np.ndarray], np.ndarray], token_level_rewards: Tensor, group: Tensor) -> Tensor:
    """Advantages [B, T] from a function of each group's summed rewards."""
    rewards = token_level_rewards.double().sum(1).cpu().numpy()
    group_ids = group.cpu().numpy()
    scalars = np.zeros_like(rewards)
    order = np.argsort(group_ids, kind="stable")
    _, starts, sizes = np.unique(group_ids[order], return_index=True, return_counts=True)
    for start, size in zip(starts, sizes, strict=True):
        rows = order[start : start + size]
        scalars[rows] = of_group(rewards[rows])
    return torch.from_numpy(scalars).to(group.device)[:, None].expand_as(token_level_rewards)


@ADVANTAGE_FN.register_module("grpo_verl")
class GRPOAdvantageFn(TokenAdvantageFn):
    """(R - mean) / (std + epsilon) within each group."""

    def __init__(self, epsilon: float = 1e-6, zero_lone_rewards: bool = True) -> None:
        self.epsilon = positive("epsilon", epsilon)
        self.zero_lone_rewards = zero_lone_rewards

    def compute(self, token_level_rewards: Tensor, group: Tensor) -> TokenOutput:
        return {"advantages": by_group(self.of_group, token_level_rewards, group)}, {}

    def of_group(self, rewards: np.ndarray) -> np.ndarray:
        mean, std = baseline_and_std(rewards, self.zero_lone_rewards)
        return (rewards - mean) / (std + self.epsilon)


@ADVANTAGE_FN.register_module("rloo")
class RLOOAdvantageFn(TokenAdvantageFn):
    """The reward less the mean of the group's others."""

    def __init__(self, zero_lone_rewards: bool = True) -> None:
        self.zero_lone_rewards = zero_lone_rewards

    def compute(self, token_level_rewards: Tensor, group: Tensor) -> TokenOutput:
        return {"advantages": by_group(self._of_group, token_level_rewards, group)}, {}

    def _of_group(self, rewards: np.ndarray) -> np.ndarray:
        size = len(rewards)
        mean, _ = baseline_and_std(rewards, self.zero_lone_rewards)
        return (rewards - mean) * size / max(size - 1, 1)


@ADVANTAGE_FN.register_module("opmd_verl")
class OPMDAdvantageFn(TokenAdvantageFn):
    """`OPMDGroupAdvantage` on a padded batch."""

    def __init__(self, opmd_baseline: str = "mean", tau: float = 1.0, zero_lone_rewards: bool = True) -> None:
        self._on_lists = OPMDGroupAdvantage(opmd_baseline, tau, zero_lone_rewards)

    def compute(self, token_level_rewards: Tensor, group: Tensor) -> TokenOutput:
        advantages = by_group(lambda rewards: self._on_lists.of_group(rewards)[0], token_level_rewards, group)
        return {"advantages": advantages}, {}


@ADVANTAGE_FN.register_module("asymre_verl")
class ASYMREAdvantageFn(TokenAdvantageFn):
    """`ASYMREGroupAdvantage` on a padded batch."""

    def __init__(self, baseline_shift: float = -0.1, zero_lone_rewards: bool = True) -> None:
        self._on_lists = ASYMREGroupAdvantage(baseline_shift, zero_lone_rewards)

    def compute(self, token_level_rewards: Tensor, group: Tensor) -> TokenOutput:
        advantages = by_group(lambda rewards: self._on_lists.of_group(rewards)[0], token_level_rewards, group)
        return {"advantages": advantages}, {}
