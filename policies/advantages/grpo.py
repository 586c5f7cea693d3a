"""GRPO: a reward relative to the others of its group."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np

from ding_llm.data import Experience
from ding_llm.errors import one_of, positive

from .base import (
    ADVANTAGE_FN,
    AdvantageFn,
    AdvantageOutput,
    Seeded,
    assign,
    baseline_and_std,
    mean_and_std,
    rewards_of,
    scored_groups,
    summarise,
)


@ADVANTAGE_FN.register_module("grpo")
class GRPOGroupedAdvantage(Seeded, AdvantageFn):
    """(R - mean) / (std + epsilon) within each group.

    A group of one has no baseline. It gets advantage 0, or without `zero_lone_rewards` its reward.
    """

    def __init__(
        self,
        epsilon: float = 1e-6,
        std_threshold: float | None = None,
        duplicate_experiences: bool = False,
        rank_penalty: float | None = None,
        std_cal_level: str = "group",
        zero_lone_rewards: bool = True,
        seed: int = 0,
    ) -> None:
        self.epsilon = positive("epsilon", epsilon)
        self.std_threshold = std_threshold
        self.duplicate_experiences = duplicate_experiences
        self.rank_penalty = rank_penalty
        self.std_cal_level = one_of("std_cal_level", std_cal_level, ("group", "batch"))
        self.zero_lone_rewards = zero_lone_rewards
        self._rng = np.random.default_rng(seed)

    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        groups = scored_groups(experiences)
        all_rewards = rewards_of(experience for group in groups for experience in group)
        batch_std = mean_and_std(all_rewards)[1] if len(all_rewards) > 1 else 1.0
        kept = []
        per_group = []
        filtered = 0
        for group in groups:
            rewards = self._penalised_rewards(group)
            mean, std = baseline_and_std(rewards, self.zero_lone_rewards)
            per_group.append({"reward_mean": mean, "reward_std": std})
            if self.std_threshold is not None and (len(group) == 1 or std <= self.std_threshold):
                filtered += len(group)
                continue
            scale = batch_std if self.std_cal_level == "batch" else std
            assign(group, (rewards - mean) / (scale + self.epsilon))
            kept.append(group)
        if self.duplicate_experiences and kept:
            kept += [deepcopy(kept[index]) for index in self._rng.integers(len(kept), size=len(groups) - len(kept))]
        metrics = summarise(per_group) | {"filtered_count": filtered}
        return [experience for group in kept for experience in group], metrics

    def _penalised_rewards(self, group: list[Experience]) -> np.ndarray:
        """The rewards, less a share for the likelier replies."""
        if not self.rank_penalty:
            return rewards_of(group)
        likelihood = [reply.per_token("logprobs")[reply.action_mask].mean() for reply in group]
        rank = np.argsort(np.argsort(likelihood, kind="stable"))
        return rewards_of(group) * (1 - self.rank_penalty * rank / len(group))
