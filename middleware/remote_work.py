"""What a collector is asked, does and answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ding_llm._core.failures import withheld
from ding_llm.config.schema import RolloutConfig
from ding_llm.data import Experience
from ding_llm.data.episodes import ENVIRONMENTS
from ding_llm.distributed.verdicts import Report, reports
from ding_llm.errors import InputError
from ding_llm.framework import OnlineRLContext, task
from ding_llm.framework.halves import Stack, Step, push, unwind

from .sampler import Sampler
from .share import Share


class Job(NamedTuple):
    fields: dict[str, Any]
    """Of the context."""
    rollout: RolloutConfig
    """As it is now, which a middleware may have changed."""
    with_followers: bool


class Result(NamedTuple):
    share: Share
    failures: list[Report]
    with_environment: list[Experience]


@dataclass
class Work:
    sample: Sampler
    followers: Sequence[Step]

    def __call__(self, job: Job) -> Result:
        self.sample.cfg.rollout = job.rollout
        with withheld() as records:
            share = self.sample(ctx := OnlineRLContext(**job.fields))
            ctx.rollouts, ctx.trajectories, ctx.info_for_logging = share.rollouts, share.trajectories, share.metrics
            stack: Stack = []
            for step in self.followers if job.with_followers else ():
                push(stack, step, ctx)
            unwind(stack)
        return Result(
            Share(ctx.rollouts, ctx.trajectories, ctx.info_for_logging),
            reports(records, f"collector {task.router.node_id}"),
            [each for each in ctx.rollouts if each in ENVIRONMENTS],
        )

    def close(self) -> None:
        for step in self.followers:
            getattr(step, "close", bool)()


class Elsewhere:
    """Stands on the learner for an episode's environment, where None would pass for an episode without one."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise InputError(
            f"A reward reads `{name}` of an environment, which is in a collector. "
            "Use reward_mapper right after rollout_collector, with nothing in between, so that it runs there too."
        )
