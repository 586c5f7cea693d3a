"""The message that tells collectors how far the learner has come."""

from typing import NamedTuple

from ding_llm.framework import Context


class LearnerCounters(NamedTuple):
    """The counters of the learner's context."""

    total_step: int
    train_iter: int
    policy_version: int
    env_step: int
    env_episode: int

    @classmethod
    def of(cls, ctx: Context) -> "LearnerCounters":
        return cls(*(getattr(ctx, name, 0) for name in cls._fields))
