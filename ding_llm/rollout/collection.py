"""Samples the groups of a step's problems, and joins the results of several collectors or rounds."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.data.episodes import own_return

from .episodes.workflows import Workflows
from .metrics import reward_metrics, rollout_metrics
from .options import controls_for


@dataclass
class Collection:
    """What was collected for some problems."""

    rollouts: list[Experience]
    """All that was sampled."""
    trajectories: list[Experience]
    """What filters have left of it."""
    metrics: dict[str, Any]

    @classmethod
    def join(cls, parts: Sequence["Collection"], concurrent: bool) -> "Collection":
        """The parts as one. `concurrent`: they were collected at the same time, not one after another.

        Metrics of the rollouts are computed afresh. Of the others, ints add up and other numbers are averaged.
        """
        rollouts = [row for part in parts for row in part.rollouts]
        trajectories = [row for part in parts for row in part.trajectories]
        metrics = joined_metrics(parts)
        seconds = [part.metrics["rollout_time"] for part in parts if "rollout_time" in part.metrics]
        metrics |= rollout_metrics(rollouts, max(seconds, default=0) if concurrent else sum(seconds))
        if "unscored" in metrics:
            metrics |= reward_metrics(rollouts)
        return cls(rollouts, trajectories, metrics)

    def write_to(self, ctx: Any) -> None:
        """Put it into a context, which this package knows only by these fields."""
        ctx.rollouts = self.rollouts
        ctx.trajectories = self.trajectories
        ctx.info_for_logging |= self.metrics


def joined_metrics(parts: Sequence[Collection]) -> dict[str, Any]:
    names = dict.fromkeys(name for part in parts for name in part.metrics)
    return {name: _joined_metric(name, parts) for name in names}


def _joined_metric(name: str, parts: Sequence[Collection]) -> Any:
    """The sum of ints, the mean of other numbers weighted by rollouts, or else the last value."""
    with_value = [part for part in parts if part.metrics.get(name) is not None]
    values = [part.metrics[name] for part in with_value]
    if not values:
        return None
    if len(values) == 1 or not all(isinstance(value, int | float) for value in values):
        return values[-1]
    if all(type(value) is int for value in values):
        return sum(values)
    return fmean(values, weights=[len(part.rollouts) or 1 for part in with_value])


@dataclass
class GroupSampler:
    """Samples a group for each problem. It runs where the engine is: in the learner's process, or in a collector."""

    cfg: Config
    policy: Any
    """An `LLMPolicy`, or anything else with its `rollout` method."""
    workflows: Workflows

    def sample(self, problems: Sequence[Problem], collect_kwargs: Mapping[str, Any]) -> Collection:
        """Call `policy.rollout` once for each set of sampling options that the problems have."""
        began = time.perf_counter()
        defaults = self.cfg.rollout.model_dump(include={"samples_per_prompt", "temperature", "max_new_tokens"})
        defaults |= controls_for(self.policy, self.cfg.rollout.model_dump())
        by_options: dict[str, tuple[dict[str, Any], list[Problem]]] = {}
        for problem in problems:
            options = {**defaults, **_own_options(problem), **collect_kwargs}
            by_options.setdefault(repr(options), (options, []))[1].append(problem)
        rollouts: list[Experience] = []
        for options, alike in by_options.values():
            rollouts += self.policy.rollout(alike, **options, **self.workflows.as_argument())
        metrics: dict[str, Any] = rollout_metrics(rollouts, time.perf_counter() - began)
        if own_return(rollouts) is not None:
            metrics |= reward_metrics(rollouts)
        return Collection(rollouts, list(rollouts), metrics)


def _own_options(problem: Problem) -> dict[str, Any]:
    """The sampling options that a problem's task set gives it."""
    settings = problem.settings or {}
    options = {}
    if "repeat_times" in settings:
        options["samples_per_prompt"] = settings["repeat_times"]
    options.update(settings.get("rollout_args", {}))
    return options
