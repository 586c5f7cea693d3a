"""Middleware that samples replies."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ding_llm.config import ConfigLike, load_config
from ding_llm.data import Experience
from ding_llm.framework import Middleware, Role
from ding_llm.policies import LLMPolicy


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
        by_options = defaultdict(list)
        for problem in ctx.problems or []:
            own = problem.settings or {}
            repeats = {"samples_per_prompt": own["repeat_times"]} if "repeat_times" in own else {}
            by_options[tuple((options | repeats | own.get("rollout_args", {}) | ctx.collect_kwargs).items())].append(
                problem
            )
        experiences = [
            each for key, problems in by_options.items() for each in self._policy.rollout(problems, **dict(key))
        ]
        ctx.policy_version = getattr(self._policy, "version", ctx.policy_version)
        ctx.trajectories, ctx.rollouts = experiences, list(experiences)
        ctx.trajectory_end_idx = list(range(len(experiences)))
        ctx.env_step += len(experiences)
        ctx.env_episode += len(experiences)
        ctx.info_for_logging |= rollout_metrics(experiences, time.perf_counter() - began)


def rollout_metrics(experiences: Sequence[Experience], seconds: float) -> dict[str, float]:
    if not experiences:
        return {}
    tokens = sum(int(each.action_mask.sum()) for each in experiences)
    surprise = -sum(float(each.logprobs.sum()) for each in experiences if each.logprobs is not None)
    return {
        "samples": len(experiences),
        "sampled_tokens": tokens,
        "mean_completion_tokens": tokens / len(experiences),
        "sampled_entropy": surprise / max(tokens, 1),
        "truncated": sum(each.truncated for each in experiences),
        "rollout_time": seconds,
    }
