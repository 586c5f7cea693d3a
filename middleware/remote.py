"""Hands a step's problems to the collectors, some steps ahead if that is allowed, and gathers what they return."""

import copy
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import takewhile
from math import ceil, inf
from typing import Any

from ding_llm._core.log import Reminder, logger
from ding_llm._core.names import name_of
from ding_llm.config import Config
from ding_llm.data import Problem
from ding_llm.data.episodes import ENVIRONMENTS
from ding_llm.distributed.pool import Pool
from ding_llm.distributed.verdicts import Judge
from ding_llm.framework import Role, task
from ding_llm.framework.chain import Declared, declared_writes
from ding_llm.framework.halves import Stack, Step, current_stack, discard, push
from ding_llm.policies import LLMPolicy

from .remote_work import Elsewhere, Job, Result, Work
from .sampler import Sampler
from .share import Share

_SENT = ("total_step", "train_iter", "policy_version", "env_step", "env_episode", "collect_kwargs")


@dataclass
class _Order:
    answers: list[Future[Any]] | None
    """None: it has yet to go out, perhaps again."""
    fields: dict[str, Any]
    """What the steps that drew its problems put in the context."""
    metrics: dict[str, Any]
    is_last: bool
    ctx: Any = None
    halves: Stack = field(default_factory=list)
    """The backward halves of those steps, and the context that they hold."""


class RemoteCollection:
    """The problems are drawn here, on the learner, so one scheduler sees all feedback and a lost share is only redone.

    A step's order goes out `ahead` steps early. That bounds both the lag of its weights and the memory of all orders.
    """

    def __init__(self, cfg: Config, policy: LLMPolicy, sample: Sampler) -> None:
        self._cfg, self._policy, self._sample = cfg, policy, sample
        # A step's last batch is the stalest.
        self.ahead = max((cfg.distributed.max_staleness + 1) // cfg.train.batches_per_step - 1, 0)
        # While the learner trains, `ahead` orders share the collectors.
        self._shares_per_order = ceil(cfg.distributed.collectors / max(self.ahead, 1))
        self._feeders: list[Step] = []
        self._followers: list[Step] = []
        self._published: tuple[int, ...] | None = None
        self._orders: deque[_Order] = deque()
        self._pool: Pool | None = None
        self._stale_samples, self._waited = 0, 0.0
        self._judge, self._reminder = Judge(), Reminder()

    @property
    def runs_ahead(self) -> bool:
        """Whether it draws the problems itself. Called by hand, it takes those of the context."""
        return bool(self._feeders) and task._looping

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        followers = list(takewhile(lambda each: getattr(each, "per_group", False), after))
        if followers != self._followers:
            self._stop_pool()
        self._feeders, self._followers = _feeders(before) if self.ahead else [], followers
        return [*self._feeders, *followers]

    def refresh(self) -> None:
        """Between two runs, a notebook may have changed what the collectors have a copy of."""
        if self._pool and not self._pool.is_current():
            logger.info("The config, a reward or an environment has changed, so the collectors start again.")
            self._stop_pool()

    def __call__(self, ctx: Any) -> Share:
        # The version alone would miss a policy that trains in its own way.
        moment = self._policy.version, ctx.train_iter, ctx.total_step, task.progress.runs
        if self._pool and (moment != self._published or not task._looping):
            self._pool.publish()
        self._published = moment
        self._started()
        if not self.runs_ahead:
            return self._collect_now(ctx)
        share = self._next_order(ctx)
        if self._policy.version - _oldest_version(share) <= self._cfg.distributed.max_staleness:
            return share
        self._stale_samples += share.metrics["samples"]
        self._reminder.warn(
            "The samples of step %d were beyond distributed.max_staleness, and are sampled again. "
            "Set train.batches_per_step to the number of batches that a step trains on.",
            ctx.total_step + 1,
        )
        return self._collect_now(ctx)

    def metrics(self) -> dict[str, Any]:
        pool, waited, self._waited = self._started(), self._waited, 0.0
        return {
            "collectors/wait_time": waited,
            "collectors/weight_sync_time": pool.publish_seconds + pool.load_seconds,
            "collectors/restarts": pool.restarts,
            "collectors/stale_samples": self._stale_samples,
        }

    def state_dict(self) -> dict[str, Any]:
        """The problems that have been drawn and not trained on. Their samples are not waited for."""
        orders = [{"fields": each.fields, "metrics": each.metrics, "is_last": each.is_last} for each in self._orders]
        return {"orders": orders, "stale_samples": self._stale_samples, "epochs": self._cfg.data.epochs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._orders = deque(_Order(None, **each) for each in state["orders"])
        self._stale_samples = state["stale_samples"]
        for order in self._orders:
            order.is_last &= state["epochs"] == self._cfg.data.epochs

    def close(self) -> None:
        if left := sum(len(each.fields.get("problems") or ()) for each in self._orders):
            logger.warning("%d problems had been drawn ahead and not trained on. A resumed run takes them up.", left)
        discard([each.halves for each in self._orders])
        self._orders.clear()
        self._stop_pool()

    def _stop_pool(self) -> None:
        """The orders under way go out again if another starts."""
        pool, self._pool = self._pool, None
        for order in self._orders:
            order.answers = None
        if pool:
            pool.close()

    def _started(self) -> Pool:
        if self._pool is None:
            settings = self._cfg.distributed
            if settings.max_staleness and not self._feeders:
                logger.warning(
                    "Collectors and learner take turns. To overlap, they need a fetcher before rollout_collector in "
                    "the same chain, and distributed.max_staleness of at least 2 * train.batches_per_step - 1."
                )
            followers = "".join(f" and run {name_of(each)}" for each in self._followers)
            logger.info("Starting %d collector(s), which sample%s.", settings.collectors, followers)
            work = Work(self._sample, self._followers)
            self._pool = Pool(self._cfg, self._policy, Role.COLLECTOR, settings.collectors, work)
        return self._pool

    def _next_order(self, ctx: Any) -> Share:
        orders = self._orders
        for ahead, order in enumerate(orders):
            if order.answers is None:
                if order.ctx is None:
                    _restore_settings(order.fields.get("problems") or [], self._feeders[0])
                vars(later := copy.copy(ctx)).update(order.fields, total_step=ctx.total_step + ahead)
                order.answers = self._submit(later, self._shares_per_order)
        while not orders or (
            len(orders) <= self.ahead and not orders[-1].is_last and ctx.total_step + len(orders) <= task.last_step
        ):
            orders.append(order := self._drawn(ctx))
            order.answers = self._submit(order.ctx, self._shares_per_order)
        share = self._gathered(orders[0].answers or [])
        order = orders.popleft()  # Only now, so that an interrupted wait loses nothing.
        vars(ctx).update(order.fields)
        ctx.info_for_logging |= order.metrics
        task.finish |= order.is_last
        if order.halves:  # They end in this step, and see its context.
            order.ctx.__dict__ = vars(ctx)
            current_stack.get(task._stack).append(order.halves)
        return share

    def _drawn(self, ctx: Any) -> _Order:
        """Run the feeders for the step after the last order's, on a context of its own."""
        later, halves, finished = copy.copy(ctx), list[Any](), task.finish
        for order in self._orders:
            vars(later).update({name: value for name, value in order.fields.items() if name in ctx._kept})
        later.total_step, later.problems, later.info_for_logging = ctx.total_step + len(self._orders), None, {}
        later.collect_kwargs, start, task.finish = dict(ctx.collect_kwargs), dict(vars(later)), False
        try:
            for step in self._feeders:
                push(halves, task._as_used(step), later)
            is_last = task.finish
        finally:
            task.finish = finished
        fields = {name: value for name, value in vars(later).items() if name not in start or value is not start[name]}
        fields["collect_kwargs"] = later.collect_kwargs
        fields.pop("info_for_logging", None)
        return _Order(None, fields, later.info_for_logging, is_last, later, halves)

    def _collect_now(self, ctx: Any) -> Share:
        return self._gathered(self._submit(ctx, self._cfg.distributed.collectors))

    def _submit(self, ctx: Any, shares: int) -> list[Future[Any]]:
        drawn = self._policy._drawn(ctx.problems or [])
        shares = min(shares, len(drawn))
        fields = {name: getattr(ctx, name) for name in _SENT}
        parts = (drawn[len(drawn) * at // shares : len(drawn) * (at + 1) // shares] for at in range(shares))
        jobs = (Job(fields | {"problems": part}, self._cfg.rollout, task._looping) for part in parts)
        return list(map(self._started().submit, jobs))

    def _gathered(self, answers: list[Future[Any]]) -> Share:
        began = time.perf_counter()
        try:
            results: list[Result] = self._started().results(answers)
            self._judge([each.failures for each in results])
        except Exception:
            self._stop_pool()
            raise
        self._waited += time.perf_counter() - began
        ENVIRONMENTS.update((row, Elsewhere()) for each in results for row in each.with_environment)
        return Share.joined([each.share for each in results], side_by_side=True)


def _feeders(before: Sequence[Step]) -> list[Step]:
    """The last fetcher, and the steps after it that may change the problems. Without one, the last plain functions."""
    fetchers = [at for at, each in enumerate(before) if "problems" in (declared_writes(each) or ())]
    if not fetchers:
        return list(takewhile(lambda each: declared_writes(each) is None, reversed(before)))[::-1]
    fetcher, *rest = before[fetchers[-1] :]
    return [fetcher] + [
        each for each in rest if not isinstance(each, Declared) or each.writes is None or "problems" in each.reads
    ]


def _restore_settings(stored: Sequence[Problem], fetcher: Any) -> None:
    """Takes each problem's settings from its task set. A checkpoint holds no secrets, and must not choose code."""
    for problem in stored:
        known: dict[str, Any] = {}
        if hasattr(fetcher, "scheduler"):
            known = fetcher.scheduler.tasksets[problem.taskset].dataset[problem.index].settings or {}
        own = {key: value for key, value in (problem.settings or {}).items() if key in ("repeat_times", "rollout_args")}
        problem.settings = (known | own) or None


def _oldest_version(share: Share) -> float:
    known = [each.versions[each.action_mask] for each in share.rollouts if each.versions is not None]
    return min((int(each.min()) for each in known if each.size), default=inf)
