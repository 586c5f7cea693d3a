"""What a comparison finds, as plain records."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from .intervals import Estimate
from .run import Run
from .uncertainty import More

Verdict: TypeAlias = Literal["better", "worse", "undecided", "incomparable"]


class Point(NamedTuple):
    """A setting's score in one evaluation."""

    step: float
    seconds: float | None
    """The time of training, without that of evaluations, as a mean over the seeds."""
    score: Estimate


@dataclass(frozen=True, eq=False)
class Setting:
    """The runs that differ only in their seeds."""

    name: str
    """A letter."""
    label: str
    values: dict[str, Any]
    """The keys that set it apart from the others."""
    runs: list[Run] = field(repr=False)
    seeds: list[int]
    """Empty for a model that was only evaluated."""
    score: Estimate
    run_scores: list[float]
    set_scores: dict[str, float]
    """Empty unless there are several held-out sets."""
    steps: list[int]
    """For each run, the step of the evaluation that is compared."""
    curve: list[Point] = field(repr=False)
    left_out: list[Run] = field(repr=False)
    """Its runs that did not finish, or have no score."""


class Flip(NamedTuple):
    """A problem whose mean reward differs between two settings by more than half of the rewards' range."""

    eval_set: str
    prompt: str
    answer: str | None
    reward: float
    other_reward: float
    reply: str
    """The end of a typical reply."""
    other_reply: str


@dataclass(frozen=True, eq=False)
class Difference:
    """How `setting` does against `other`."""

    setting: Setting = field(repr=False)
    other: Setting = field(repr=False)
    verdict: Verdict
    estimate: Estimate | None
    """`setting`'s score minus `other`'s; None if they are incomparable."""
    text: str
    """The verdict in sentences."""
    needs: list[More] = field(default_factory=list)
    """If it is undecided, the ways to decide it. One of them is enough."""
    flips: list[Flip] = field(default_factory=list, repr=False)
    """The largest first."""
