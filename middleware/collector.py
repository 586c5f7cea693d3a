"""Middleware that sample replies and score them."""

import time
from statistics import fmean, pstdev
from typing import Any

from ding_llm.config import ConfigLike, load_config
from ding_llm.framework import Middleware, Role
from ding_llm.log import Reminder
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.scorer import RewardFn, Scorer


class rollout_collector(Middleware):
    """Samples a group of replies to each of `ctx.problems`. `ctx.collect_kwargs` go to `policy.rollout`."""

    roles = (Role.COLLECTOR,)
    reads = ("problems",)
    writes = ("trajectories", "rollouts")

    def __init__(self, cfg: ConfigLike, policy: LLMPolicy) -> None:
        self._cfg, self._policy = load_config(cfg), policy

    def __call__(self, ctx: Any) -> None:
        began = time.perf_counter()
        options = self._cfg.rollout.model_dump(include={"samples_per_prompt", "temperature", "max_new_tokens"})
        experiences = self._policy.rollout(ctx.problems or [], **options | ctx.collect_kwargs)
        ctx.trajectories, ctx.rollouts = experiences, list(experiences)
        ctx.trajectory_end_idx = list(range(len(experiences)))
        ctx.env_step += len(experiences)
        ctx.env_episode += len(experiences)
        if experiences:
            tokens = sum(int(each.action_mask.sum()) for each in experiences)
            ctx.info_for_logging |= {
                "samples": len(experiences),
                "sampled_tokens": tokens,
                "mean_completion_tokens": tokens / len(experiences),
                "sampled_entropy": -sum(float(each.per_token("logprobs").sum()) for each in experiences) / tokens,
                "truncated": sum(each.truncated for each in experiences),
                "rollout_time": time.perf_counter() - began,
            }


class reward_mapper(Middleware):
    """Scores `ctx.trajectories` with a function of TRL's signature; by default, the one that `reward` names."""

    roles = (Role.COLLECTOR,)
    reads = ("trajectories",)
    writes = ("trajectories.reward",)

    def __init__(self, cfg: ConfigLike, reward: RewardFn | str | None = None) -> None:
        self._scorer = Scorer(load_config(cfg), reward)
        self._reminder = Reminder()

    def __call__(self, ctx: Any) -> None:
        if not ctx.trajectories:
            return
        logged = self._scorer.score(ctx.trajectories, ctx.train_iter)
        rewards = [each.reward for each in ctx.trajectories if each.scored]
        unscored = len(ctx.trajectories) - len(rewards)
        ctx.info_for_logging |= {
            **{f"rewards/{name}": value for name, value in logged.items()},
            "reward": fmean(rewards) if rewards else None,
            "reward_std": pstdev(rewards) if rewards else None,
            "unscored": unscored,
        }
        if unscored:
            self._reminder.warn(
                "%d of %d replies have no score and are not trained on.", unscored, len(ctx.trajectories)
            )
