"""The message that carries a collector's results to the learner."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from ding_llm.framework import Context
from ding_llm.rollout.collection import Collection

_DATA_FIELDS = ("trajectories", "episodes", "rollouts")


@dataclass
class Experiences:
    """What a step has left in a collector's context."""

    data: dict[str, list[Any]]
    """Those of `trajectories`, `episodes` and `rollouts` that are set."""
    trajectory_end_idx: list[int]
    metrics: dict[str, Any]
    counts: dict[str, int] = field(default_factory=dict)
    """What the collector has added to counters such as `env_step`."""

    @classmethod
    def of(cls, ctx: Context) -> "Experiences":
        data = {name: getattr(ctx, name) for name in _DATA_FIELDS if getattr(ctx, name, None) is not None}
        return cls(data, getattr(ctx, "trajectory_end_idx", None) or [], getattr(ctx, "info_for_logging", None) or {})

    def to_bytes(self) -> bytes:
        """For sending. Given the arrays themselves, Ray would hand them over read-only."""
        pickled: bytes = cloudpickle.dumps(self)
        return pickled

    @staticmethod
    def from_bytes(pickled: bytes) -> "Experiences":
        message: Experiences = pickle.loads(pickled)
        return message

    def add_counts_to(self, ctx: Context) -> None:
        for name, count in self.counts.items():
            setattr(ctx, name, getattr(ctx, name, 0) + count)

    def add_data_to(self, ctx: Context) -> None:
        """Append the data to what `ctx` has."""
        offset = len(getattr(ctx, "trajectories", None) or [])
        ends = [offset + index for index in self.trajectory_end_idx]
        ctx.trajectory_end_idx = [*getattr(ctx, "trajectory_end_idx", []), *ends]
        for name, items in self.data.items():
            setattr(ctx, name, [*(getattr(ctx, name, None) or []), *items])


def join(messages: Sequence[Experiences]) -> Collection:
    """The results of collectors that worked at the same time, as one collection."""
    parts = [
        Collection(message.data.get("rollouts", []), message.data.get("trajectories", []), message.metrics)
        for message in messages
    ]
    return Collection.join(parts, concurrent=True)
