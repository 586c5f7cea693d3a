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
        by_episode = defaultdict(list)
        for step in group:
            by_episode[step.episode].append(step)
        episodes = (sorted(steps, key=lambda step: step.step) for steps in by_episode.values())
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
        self.epsilon = positive("epsilon", epsilon)
        self.enable_step_norm = enable_step_norm
        self.std_cal_level = one_of("std_cal_level", std_cal_level, ("group", "batch"))
        self.std_threshold = std_threshold
        self.zero_lone_rewards = zero_lone_rewards

    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        groups = _episodes(experiences)
        final_rewards = [rewards_of(episode[-1] for episode in episodes) for episodes in groups]
        batch_std = baseline_and_std(np.concatenate(final_rewards), zero_lone=False)[1] if final_rewards else 1.0
        kept = []
        per_group = []
        skipped_sizes = []
        for episodes, rewards in zip(groups, final_rewards, strict=True):
            mean, std = baseline_and_std(rewards, self.zero_lone_rewards)
            per_group.append({"reward_mean": mean, "reward_std": std})
            if self.std_threshold is not None and (len(rewards) == 1 or std <= self.std_threshold):
                skipped_sizes.append(sum(map(len, episodes)))
                continue
            scale = batch_std if self.std_cal_level == "batch" else std
            scalars = (rewards - mean) / (scale + self.epsilon)
            for episode, scalar in zip(episodes, scalars, strict=True):
                per_step = scalar / len(episode) if self.enable_step_norm else scalar
                assign(episode, [per_step] * len(episode))
                kept += episode
        return kept, summarise(per_group) | {
            "experience_count": len(kept),
            "filtered_count": sum(skipped_sizes),
            "skipped_group_ratio": len(skipped_sizes) / max(len(groups), 1),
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
        self.omega = omega
        self.gamma = fraction("gamma", gamma)
        self.fnorm = one_of("fnorm", fnorm, ("none", "std"))
        self.epsilon = positive("epsilon", epsilon)
        self.step_reward_key = step_reward_key
        self.env_state_hash_key = env_state_hash_key
        self.zero_lone_rewards = zero_lone_rewards

    def __call__(self, experiences: Sequence[Experience]) -> AdvantageOutput:
        episode_advantage: dict[Experience, float] = {}
        # For each group and state, the return of every step that began there.
        anchors: dict[Any, dict[Experience, float]] = defaultdict(dict)
        per_group = []
        for episodes in _episodes(experiences):
            rewards = [self._step_rewards(episode) for episode in episodes]
            scalars, mean, scale = self._standardised([sum(step_rewards) for step_rewards in rewards])
            per_group.append({"episode_reward_mean": mean, "episode_reward_std": scale})
            for episode, step_rewards, scalar in zip(episodes, rewards, scalars, strict=True):
                # From the last step to the first.
                returns_to_go = accumulate(reversed(step_rewards), lambda later, reward: reward + self.gamma * later)
                for step, value in zip(reversed(episode), returns_to_go, strict=True):
                    episode_advantage[step] = scalar
                    state = step.info.get(self.env_state_hash_key)
                    if state is not None:
                        anchors[step.group, state][step] = value
        step_advantage = dict.fromkeys(episode_advantage, 0.0)
        shared = [returns for returns in anchors.values() if len(returns) > 1]
        for returns in shared:
            scalars, _, _ = self._standardised(list(returns.values()))
            step_advantage.update(zip(returns, scalars, strict=True))
        kept = [step for step in experiences if step in episode_advantage]
        assign(kept, [episode_advantage[step] + self.omega * step_advantage[step] for step in kept])
        return kept, summarise(per_group, "gigpo") | {
            "gigpo/anchor_groups_total": len(anchors),
            "gigpo/anchor_groups_size_gt1": len(shared),
            "gigpo/anchor_group_hit_ratio": len(shared) / max(len(anchors), 1),
            "gigpo/mean_abs_A_E": sum(map(abs, episode_advantage.values())) / max(len(kept), 1),
            "gigpo/mean_abs_A_S": sum(map(abs, step_advantage.values())) / max(len(kept), 1),
            "experience_count": len(kept),
        }

    def _step_rewards(self, episode: list[Experience]) -> list[float]:
        """The reward of each step. If no step has one, the last gets the episode's."""
        given = [step.info.get(self.step_reward_key) for step in episode]
        if all(reward is None for reward in given):
            given[-1] = episode[-1].reward
        return [float(reward or 0) for reward in given]

    def _standardised(self, values: list[float]) -> tuple[list[float], float, float]:
        mean, std = baseline_and_std(np.array(values), self.zero_lone_rewards)
        scale = std if self.fnorm == "std" else 1.0
        return [(value - mean) / (scale + self.epsilon) for value in values], mean, scale
