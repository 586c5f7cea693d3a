"""Advantages for episodes of several steps, each of which is one experience."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ding_llm.data import Experience, group_experiences
from ding_llm.errors import fraction, one_of, positive

from .base import ADVANTAGE_FN, AdvantageFn, AdvantageOutput, assign, baseline_and_std, rewards_of, summarise


def _episodes(experiences: Iterable[Experience]) -> list[list[list[Experience]]]:
    """For each group its episodes, with the steps in order. An episode whose last step is unscored is left out."""
    groups = []
    for group in group_experiences(experiences):
        steps = defaultdict(list)
        for each in group:
            steps[each.episode].append(each)
        episodes = (sorted(each, key=lambda step: step.step) for each in steps.values())
        if scored := [episode for episode in episodes if episode[-1].scored]:
            groups.append(scored)
    return groups


@ADVANTAGE_FN.register_module("step_wise_grpo")
class StepWiseGRPOAdvantageFn(AdvantageFn):
    """GRPO over the reward of each episode's last step, given to all of its steps."""

    takes_episodes = True

    def __init__(
        self,
        epsilon: float = 1e-6,
        enable_step_norm: bool = False,
        std_cal_level: str = "group",
        std_threshold: float | None = None,
        zero_lone_rewards: bool = True,
    ) -> None:
        self.epsilon, self.enable_step_norm = positive("epsilon", epsilon), enable_step_norm
        self.std_cal_level = one_of("std_cal_level", std_cal_level, ("group", "batch"))
        self.std_threshold, self.zero_lone_rewards = std_threshold, zero_lone_rewards

    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        groups = _episodes(experiences)
        finals = [rewards_of(episode[-1] for episode in episodes) for episodes in groups]
        batch_std = baseline_and_std(np.concatenate(finals), False)[1] if finals else 1.0
        kept, per_group, skipped = [], [], []
        for episodes, rewards in zip(groups, finals, strict=True):
            mean, std = baseline_and_std(rewards, self.zero_lone_rewards)
            per_group.append({"reward_mean": mean, "reward_std": std})
            if self.std_threshold is not None and (len(rewards) == 1 or std <= self.std_threshold):
                skipped.append(sum(map(len, episodes)))
                continue
            scalars = (rewards - mean) / ((batch_std if self.std_cal_level == "batch" else std) + self.epsilon)
            for episode, scalar in zip(episodes, scalars, strict=True):
                assign(episode, [scalar / len(episode) if self.enable_step_norm else scalar] * len(episode))
                kept += episode
        return kept, summarise(per_group) | {
            "experience_count": len(kept),
            "filtered_count": sum(skipped),
            "skipped_group_ratio": len(skipped) / max(len(groups), 1),
        }


@ADVANTAGE_FN.register_module("gigpo")
class GiGPOAdvantageFn(AdvantageFn):
    """The episode's advantage, plus omega times that of the step among the group's steps from the same state."""

    takes_episodes = True

    def __init__(
        self,
        omega: float = 1.0,
        gamma: float = 1.0,
        fnorm: str = "none",
        epsilon: float = 1e-6,
        step_reward_key: str = "step_reward",
        env_state_hash_key: str = "env_state_hash",
        zero_lone_rewards: bool = True,
    ) -> None:
        self.omega, self.gamma = omega, fraction("gamma", gamma)
        self.fnorm, self.epsilon = one_of("fnorm", fnorm, ("none", "std")), positive("epsilon", epsilon)
        self.step_reward_key, self.env_state_hash_key = step_reward_key, env_state_hash_key
        self.zero_lone_rewards = zero_lone_rewards

    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        of_episode: dict[Experience, float] = {}
        anchors: dict[Any, dict[Experience, float]] = defaultdict(dict)
        per_group = []
        for episodes in _episodes(experiences):
            rewards = [self._step_rewards(episode) for episode in episodes]
            scalars, mean, scale = self._standardised([sum(each) for each in rewards])
            per_group.append({"episode_reward_mean": mean, "episode_reward_std": scale})
            for episode, own, scalar in zip(episodes, rewards, scalars, strict=True):
                to_go = accumulate(reversed(own), lambda later, reward: reward + self.gamma * later)
                for step, value in zip(reversed(episode), to_go, strict=True):
                    of_episode[step] = scalar
                    if (state := step.info.get(self.env_state_hash_key)) is not None:
                        anchors[step.group, state][step] = value
        of_step = dict.fromkeys(of_episode, 0.0)
        shared = [returns for returns in anchors.values() if len(returns) > 1]
        for returns in shared:
            of_step.update(zip(returns, self._standardised(list(returns.values()))[0], strict=True))
        kept = [each for each in experiences if each in of_episode]
        assign(kept, [of_episode[each] + self.omega * of_step[each] for each in kept])
        return kept, summarise(per_group, "gigpo") | {
            "gigpo/anchor_groups_total": len(anchors),
            "gigpo/anchor_groups_size_gt1": len(shared),
            "gigpo/anchor_group_hit_ratio": len(shared) / max(len(anchors), 1),
            "gigpo/mean_abs_A_E": sum(map(abs, of_episode.values())) / max(len(kept), 1),
            "gigpo/mean_abs_A_S": sum(map(abs, of_step.values())) / max(len(kept), 1),
            "experience_count": len(kept),
        }

    def _step_rewards(self, episode: list[Experience]) -> list[float]:
        given = [step.info.get(self.step_reward_key) for step in episode]
        if all(each is None for each in given):
            given[-1] = episode[-1].reward
        return [float(each or 0) for each in given]

    def _standardised(self, values: list[float]) -> tuple[list[float], float, float]:
        mean, std = baseline_and_std(np.array(values), self.zero_lone_rewards)
        scale = std if self.fnorm == "std" else 1.0
        return [(each - mean) / (scale + self.epsilon) for each in values], mean, scale
