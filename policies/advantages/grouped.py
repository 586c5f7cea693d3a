"""Advantages that need only the rewards of one group at a time."""

from collections.abc import Sequence

import numpy as np

from ding_llm.data import Experience, group_experiences
from ding_llm.errors import one_of, positive

from .base import (
    ADVANTAGE_FN,
    AdvantageFn,
    AdvantageOutput,
    GroupAdvantageFn,
    Seeded,
    assign,
    baseline_and_std,
    mean_and_std,
    rewards_of,
)


@ADVANTAGE_FN.register_module("reinforce")
class REINFORCEGroupAdvantage(GroupAdvantageFn):
    """The reward itself."""

    def of_group(self, rewards: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        return rewards, {"reward_mean": rewards.mean()}


@ADVANTAGE_FN.register_module("opmd")
class OPMDGroupAdvantage(GroupAdvantageFn):
    """The reward less the group's mean, or with `logavgexp` less tau log mean exp(R / tau)."""

    def __init__(self, opmd_baseline: str = "mean", tau: float = 1.0, zero_lone_rewards: bool = True) -> None:
        self.opmd_baseline = one_of("opmd_baseline", opmd_baseline, ("mean", "logavgexp"))
        self.tau = positive("tau", tau)
        self.zero_lone_rewards = zero_lone_rewards

    def of_group(self, rewards: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        baseline, _ = baseline_and_std(rewards, self.zero_lone_rewards)
        if self.opmd_baseline == "logavgexp" and len(rewards) > 1:
            baseline = rewards.max() + self.tau * np.log(np.exp((rewards - rewards.max()) / self.tau).mean())
        return rewards - baseline, {"group_baseline": baseline, "reward_mean": rewards.mean()}


@ADVANTAGE_FN.register_module("asymre")
class ASYMREGroupAdvantage(GroupAdvantageFn):
    """The reward less a baseline that is shifted from the group's mean."""

    def __init__(self, baseline_shift: float = -0.1, zero_lone_rewards: bool = True) -> None:
        self.baseline_shift = baseline_shift
        self.zero_lone_rewards = zero_lone_rewards

    def of_group(self, rewards: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        baseline, _ = baseline_and_std(rewards, self.zero_lone_rewards)
        if len(rewards) > 1:
            baseline += self.baseline_shift
        return rewards - baseline, {"group_baseline": baseline, "reward_mean": rewards.mean()}


@ADVANTAGE_FN.register_module("rec")
class RECGroupedAdvantage(Seeded, GroupAdvantageFn):
    """The reward less the mean. `drop="balance"` first zeroes below-average replies until they are no majority."""

    def __init__(
        self,
        epsilon: float = 1e-6,
        std_normalize: bool = False,
        drop: str | None = None,
        zero_lone_rewards: bool = True,
        seed: int = 0,
    ) -> None:
        self.epsilon = positive("epsilon", epsilon)
        self.std_normalize = std_normalize
        self.drop = one_of("drop", drop, ("balance",)) if drop else None
        self.zero_lone_rewards = zero_lone_rewards
        self._rng = np.random.default_rng(seed)

    def of_group(self, rewards: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        kept = np.ones(len(rewards), bool)
        if self.drop:
            below = np.flatnonzero(rewards < mean_and_std(rewards)[0])
            excess = max(2 * len(below) - len(rewards), 0)
            kept[self._rng.choice(below, excess, replace=False)] = False
        mean, std = baseline_and_std(rewards[kept], self.zero_lone_rewards, ddof=0)
        scalars = np.where(kept, rewards - mean, 0) / (std + self.epsilon if self.std_normalize else 1)
        return scalars, {"drop_balance": 1 - kept.mean(), "reward_mean": mean, "reward_std": std}


@ADVANTAGE_FN.register_module("raft")
class RAFTAdvantageFn(AdvantageFn):
    """Keeps the replies to imitate, at advantage 1.

    Those are the ones that reach `min_reward`, or without it the best of each group whose rewards differ.
    """

    def __init__(self, min_reward: float | None = None) -> None:
        self.min_reward = min_reward

    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        scored = [experience for experience in experiences if experience.scored]
        kept = []
        for group in group_experiences(scored):
            rewards = rewards_of(group)
            if self.min_reward is None:
                chosen = (rewards == rewards.max()) & (rewards > rewards.min())
            else:
                chosen = rewards >= self.min_reward
            kept += [group[index] for index in np.flatnonzero(chosen)]
        assign(kept, [1.0] * len(kept))
        return kept, {"filtered_count": len(scored) - len(kept)}
