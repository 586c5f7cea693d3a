"""The part of a collector that runs where the engine is."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from ding_llm.config import Config
from ding_llm.data.episodes import own_return
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Workflows

from .rewards import reward_metrics
from .share import Share, rollout_metrics


@dataclass
class Sampler:
    cfg: Config
    policy: LLMPolicy
    workflows: Workflows

    def __call__(self, ctx: Any) -> Share:
        began = time.perf_counter()
        options = self.cfg.rollout.model_dump(include={"samples_per_prompt", "temperature", "max_new_tokens"})
        by_options = defaultdict(list)
        for problem in ctx.problems or []:
            own = problem.settings or {}
            repeats = {"samples_per_prompt": own["repeat_times"]} if "repeat_times" in own else {}
            key = tuple((options | repeats | own.get("rollout_args", {}) | ctx.collect_kwargs).items())
            by_options[key].append(problem)
        rollouts = [
            each
            for key, problems in by_options.items()
            for each in self.policy.rollout(problems, **dict(key), **self.workflows.as_argument())
        ]
        ctx.workflows, metrics = self.workflows, rollout_metrics(rollouts, time.perf_counter() - began)
        if own_return(rollouts) is not None:
            metrics |= reward_metrics(rollouts)
        return Share(rollouts, list(rollouts), metrics)
