"""Async training: the problems of later steps go to the collectors while the learner trains on this one."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from math import ceil, inf
from typing import Any

from ding_llm._core.log import Reminder, logger
from ding_llm.config import Config
from ding_llm.data import Problem
from ding_llm.framework import Context, Middleware, OnlineRLContext, task
from ding_llm.framework.chain import Declared, declared_writes, walk
from ding_llm.framework.halves import Stack, Step, discard, push, unwind
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.collection import Collection, GroupSampler

from .collectors import Collectors, Submission, ends_on_learner


@dataclass
class PendingStep:
    """A step whose problems have been fetched, and which the learner has not reached yet."""

    fields: dict[str, Any]
    """What the fetch steps put in the context, such as `problems`."""
    metrics: dict[str, Any]
    """What they put in `info_for_logging`."""
    is_last: bool
    """They set `task.finish`, as the data has ended."""
    ctx: OnlineRLContext | None = None
    """The context that they ran on. A step that comes from a checkpoint has none."""
    backward_halves: Stack = field(default_factory=list)
    submission: Submission | None = None

    def finish(self, ctx: OnlineRLContext) -> None:
        """Run the fetch steps' backward halves. They hold their own context, so `ctx` is copied into it, and back."""
        if self.ctx is None or not self.backward_halves:
            return
        _set_fields(self.ctx, vars(ctx))
        unwind(self.backward_halves)
        _set_fields(ctx, vars(self.ctx))


class CollectAhead(Middleware):
    """Fetches problems `steps_ahead` steps early, has the collectors sample them, and gives each step its results.

    `rollout_collector` builds it when `distributed.collectors` is set. It takes two kinds of step out of the chain:

    - the fetch steps before the collector, which it runs early. They stay on the learner, so that one scheduler sees
      all feedback, and the job of a collector that dies is only redone;
    - the `per_group` steps after the collector, such as `reward_mapper`, which each collector runs on its groups.

    The queue holds at most `steps_ahead + 1` steps, which bounds both the staleness of samples and their memory. With
    `steps_ahead` at 0, the fetch steps stay in the chain, and the collector calls `collect_now` instead.
    """

    def __init__(self, cfg: Config, policy: LLMPolicy, sampler: GroupSampler) -> None:
        # Each batch raises the version, so a step's last batch is the stalest.
        self.steps_ahead = max((cfg.distributed.max_staleness + 1) // cfg.train.batches_per_step - 1, 0)
        # While the learner trains, `steps_ahead` steps share the collectors.
        self._jobs_per_step = ceil(cfg.distributed.collectors / max(self.steps_ahead, 1))
        self._cfg = cfg
        self._policy = policy
        self._collectors = Collectors(cfg, policy, sampler)
        self._fetch_steps: list[Step] = []
        self._queue: deque[PendingStep] = deque()
        self._stale_samples = 0
        self._stale_warning = Reminder()
        self._is_in_run = False

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        """Choose its children among the steps before and after the collector."""
        self._fetch_steps = _fetch_steps(before) if self.steps_ahead else []
        per_group_steps = _per_group_steps(after)
        self._collectors.set_per_group_steps(per_group_steps)
        self.children = [*self._fetch_steps, *per_group_steps]
        return self.children

    @contextmanager
    def around_run(self, ctx: Context) -> Iterator[None]:
        """Give the children back when the run ends, as the user may replace them or their settings before the next."""
        self._collectors.stop_if_outdated()
        self._is_in_run = True
        try:
            yield
        finally:
            self._is_in_run = False
            self._fetch_steps = []
            self.children = []

    def collectors_for(self, policy: LLMPolicy) -> Collectors | None:
        """Its collectors, if they sample from this policy, and the task is sure to stop them in the end."""
        is_open = self._is_in_run or self._collectors.are_running
        return self._collectors if policy is self._policy and is_open else None

    @property
    def fetches_ahead(self) -> bool:
        """Whether it runs the fetch steps. If not, the problems are those of the context."""
        return bool(self._fetch_steps) and task.is_looping

    def __call__(self, ctx: OnlineRLContext) -> Iterator[None]:
        """One async step. The rest of the chain trains at the `yield`, while the collectors work on the queue."""
        step, collection = self.next_step(ctx)
        try:
            collection.write_to(ctx)
            yield
            step.finish(ctx)
        finally:
            discard(step.backward_halves)

    def next_step(self, ctx: OnlineRLContext) -> tuple[PendingStep, Collection]:
        """Top up the queue, wait for its first step, and take that out. Its problems go into `ctx`."""
        self._collectors.publish_weights(ctx)
        self._resubmit_lost_steps(ctx)
        self._fill_queue(ctx)

        step = self._queue[0]
        assert step.submission is not None
        collection = self._collectors.gather(step.submission)
        _set_fields(ctx, step.fields)
        if self._is_too_stale(collection):
            collection = self._collect_again(ctx, collection)

        self._queue.popleft()  # Only now, so that an interrupted wait loses nothing.
        ctx.info_for_logging |= step.metrics
        if step.is_last:
            task.finish = True
        return step, collection

    def collect_now(self, ctx: OnlineRLContext) -> Collection:
        """Have the collectors sample `ctx.problems` with the present weights, and wait. The queue has no part in it."""
        if self._cfg.distributed.max_staleness and not self._collectors.are_running:
            logger.warning(
                "Collectors and learner take turns. To overlap, they need a fetcher before rollout_collector in "
                "the same chain, and distributed.max_staleness of at least 2 * train.batches_per_step - 1."
            )
        self._collectors.publish_weights(ctx)
        return self._collectors.collect(ctx)

    def metrics(self) -> dict[str, Any]:
        return self._collectors.metrics() | {"collectors/stale_samples": self._stale_samples}

    def undo_parts(self) -> Sequence[Any]:
        return []  # Its state is part of the collector's.

    def state_dict(self) -> dict[str, Any]:
        """The problems that have been fetched and not trained on. Their samples are not waited for."""
        queued = [{"fields": step.fields, "metrics": step.metrics, "is_last": step.is_last} for step in self._queue]
        # "orders" is the queue's key in the stored format.
        return {"orders": queued, "stale_samples": self._stale_samples, "epochs": self._cfg.data.epochs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._queue = deque(PendingStep(**saved) for saved in state["orders"])
        self._stale_samples = state["stale_samples"]
        if state["epochs"] != self._cfg.data.epochs:  # The data now ends elsewhere.
            for step in self._queue:
                step.is_last = False

    def close(self) -> None:
        unused = sum(len(step.fields.get("problems") or ()) for step in self._queue)
        if unused:
            logger.warning("%d problems had been drawn ahead and not trained on. A resumed run takes them up.", unused)
        discard([step.backward_halves for step in self._queue])
        self._queue.clear()
        self._collectors.stop()

    def _fill_queue(self, ctx: OnlineRLContext) -> None:
        """Fetch and submit steps, until the queue is full or holds the run's last step."""
        while not self._queue or self._has_room(ctx):
            step = self._fetch_next(ctx)
            self._queue.append(step)
            assert step.ctx is not None
            step.submission = self._collectors.submit(step.ctx, self._jobs_per_step)

    def _has_room(self, ctx: OnlineRLContext) -> bool:
        is_full = len(self._queue) > self.steps_ahead
        holds_last_step = self._queue[-1].is_last or ctx.total_step + len(self._queue) > task.last_step
        return not is_full and not holds_last_step

    def _fetch_next(self, ctx: OnlineRLContext) -> PendingStep:
        """Run the fetch steps' forward halves for the step after the queue's last, on a context of its own."""
        later = self._next_context(ctx)
        before = dict(vars(later))
        backward_halves: Stack = []
        try:
            with task.looking_ahead() as ahead:
                for step in self._fetch_steps:
                    push(backward_halves, task.as_used(step), later)
        except BaseException:
            discard(backward_halves)
            raise
        fields = {name: value for name, value in vars(later).items() if name not in before or value is not before[name]}
        fields["collect_kwargs"] = later.collect_kwargs  # It may have been changed in place.
        fields.pop("info_for_logging", None)
        return PendingStep(fields, later.info_for_logging, ahead.finish, later, backward_halves)

    def _next_context(self, ctx: OnlineRLContext) -> OnlineRLContext:
        """A copy of `ctx` for the step after the queue's last, with the kept fields as the queued steps left them."""
        later = copy.copy(ctx)
        for step in self._queue:
            _set_fields(later, {name: value for name, value in step.fields.items() if name in ctx.kept_keys})
        later.total_step = ctx.total_step + len(self._queue)
        later.problems = None
        later.info_for_logging = {}
        later.collect_kwargs = dict(ctx.collect_kwargs)
        return later

    def _resubmit_lost_steps(self, ctx: OnlineRLContext) -> None:
        """Submit the queued steps that no collector has, as after a resume or a stop of the collectors."""
        for offset, step in enumerate(self._queue):
            if self._collectors.still_hold(step.submission):
                continue
            if step.ctx is None:
                restore_settings(step.fields.get("problems") or [], self._fetch_steps[0])
            later = copy.copy(ctx)
            _set_fields(later, step.fields)
            later.total_step = ctx.total_step + offset
            step.submission = self._collectors.submit(later, self._jobs_per_step)

    def _is_too_stale(self, collection: Collection) -> bool:
        return self._policy.version - _oldest_version(collection) > self._cfg.distributed.max_staleness

    def _collect_again(self, ctx: OnlineRLContext, stale: Collection) -> Collection:
        """Sample the problems with the present weights. The chain has trained more often than the config says."""
        self._stale_samples += stale.metrics["samples"]
        self._stale_warning.warn(
            "The samples of step %d were beyond distributed.max_staleness, and are sampled again. "
            "Set train.batches_per_step to the number of batches that a step trains on.",
            ctx.total_step + 1,
        )
        return self._collectors.collect(ctx)


def collectors_of(policy: LLMPolicy) -> Collectors | None:
    """The collectors that sample from this policy in the task's chain, if there are any."""
    found = (step.collectors_for(policy) for step in walk(task.chain) if isinstance(step, CollectAhead))
    return next(filter(None, found), None)


def restore_settings(problems: Sequence[Problem], fetcher: Step) -> None:
    """Give stored problems the settings of their task sets. A checkpoint holds no secrets, and must not choose code."""
    for problem in problems:
        settings: dict[str, Any] = {}
        if hasattr(fetcher, "scheduler"):
            settings |= fetcher.scheduler.tasksets[problem.taskset].dataset[problem.index].settings or {}
        for key, value in (problem.settings or {}).items():
            if key in ("repeat_times", "rollout_args"):
                settings[key] = value
        problem.settings = settings or None


def _fetch_steps(before: Sequence[Step]) -> list[Step]:
    """Of the steps before the collector: the last fetcher, and those after it that may change its problems.

    If no step declares that it writes `problems`, they are the plain functions right before the collector.
    """
    fetchers = [index for index, step in enumerate(before) if "problems" in (declared_writes(step) or ())]
    if not fetchers:
        plain_functions = takewhile(lambda step: declared_writes(step) is None, reversed(before))
        return list(plain_functions)[::-1]
    fetcher, *later_steps = before[fetchers[-1] :]
    return [fetcher, *filter(_may_change_problems, later_steps)]


def _may_change_problems(step: Step) -> bool:
    return not isinstance(step, Declared) or step.writes is None or "problems" in step.reads


def _per_group_steps(after: Sequence[Step]) -> list[Step]:
    """Those at the start of the steps after the collector. None may run whole before an earlier one has ended."""
    steps = list(takewhile(lambda step: getattr(step, "per_group", False), after))
    whole = list(takewhile(lambda step: not ends_on_learner(step), steps))
    return [*whole, *takewhile(ends_on_learner, steps[len(whole) :])]


def _oldest_version(collection: Collection) -> float:
    """The oldest version of the weights that sampled any token; infinite if there is none."""
    by_row = [row.versions[row.action_mask] for row in collection.rollouts if row.versions is not None]
    return min((int(versions.min()) for versions in by_row if versions.size), default=inf)


def _set_fields(ctx: Context, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        setattr(ctx, name, value)
