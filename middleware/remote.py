"""Hands a step's problems to the collectors, some steps ahead if that is allowed, and gathers what they return."""

import copy
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile
from math import ceil, inf
from typing import Any

from ding_llm.config import Config
from ding_llm.distributed.pool import Pool
from ding_llm.distributed.verdicts import Judge, Report, reports
from ding_llm.failures import withheld
from ding_llm.framework import OnlineRLContext, Role, task
from ding_llm.framework.chain import Declared, declared_writes
from ding_llm.framework.halves import Stack, Step, name_of, push, unwind
from ding_llm.log import Reminder, logger
from ding_llm.policies import LLMPolicy

from .share import Share


@dataclass
class _Work:
    """What a collector does with some problems."""

    sample: Callable[[Any], Share]
    followers: Sequence[Step]

    def __call__(self, fields: dict[str, Any]) -> tuple[Share, list[Report]]:
        with withheld() as records:
            share = self.sample(ctx := OnlineRLContext(**fields))
            ctx.rollouts, ctx.trajectories, ctx.info_for_logging = share.rollouts, share.trajectories, share.metrics
            stack: Stack = []
            for step in self.followers:
                push(stack, step, ctx)
            unwind(stack)
        share = Share(ctx.rollouts, ctx.trajectories, ctx.info_for_logging)
        return share, reports(records, f"collector {task.router.node_id}")

    def close(self) -> None:
        for step in self.followers:
            getattr(step, "close", bool)()


@dataclass
class _Order:
    answers: list[Future[Any]] | None
    """None: it comes from a checkpoint, and has yet to go out again."""
    fields: dict[str, Any]
    """What the steps that drew its problems put in the context."""
    metrics: dict[str, Any]
    is_last: bool


class RemoteCollection:
    """The problems are drawn here, on the learner, so one scheduler sees all feedback and a lost share is only redone.

    A step's order goes out `ahead` steps early. That bounds both the lag of its weights and the memory of all orders.
    """

    def __init__(self, cfg: Config, policy: LLMPolicy, sample: Callable[[Any], Share]) -> None:
        self._cfg, self._policy, self._sample = cfg, policy, sample
        # A step's last batch is the stalest.
        self._ahead = max((cfg.distributed.max_staleness + 1) // cfg.train.batches_per_step - 1, 0)
        # While the learner trains, `ahead` orders share the collectors.
        self._shares_per_order = ceil(cfg.distributed.collectors / max(self._ahead, 1))
        self.feeders: Sequence[Step] = ()
        """The steps that draw problems, if they are run from here."""
        self._followers: Sequence[Step] = ()
        self._orders: deque[_Order] = deque()
        self._pool: Pool | None = None
        self._stale_samples, self._waited = 0, 0.0
        self._judge, self._reminder = Judge(), Reminder()

    def take_over(self, before: Sequence[Step], after: Sequence[Step]) -> Sequence[Step]:
        if self._pool is None:
            self._followers = list(takewhile(lambda each: getattr(each, "per_group", False), after))
            self.feeders = _feeders(before) if self._ahead else ()
        return [*self.feeders, *self._followers]

    def __call__(self, ctx: Any) -> Share:
        self._started().publish()
        if not self.feeders:
            return self._collect_now(ctx)
        orders = self._orders
        for ahead, order in enumerate(orders):
            if order.answers is None:
                vars(later := copy.copy(ctx)).update(order.fields, total_step=ctx.total_step + ahead)
                order.answers = self._submit(later, self._shares_per_order)
        while not orders or (
            len(orders) <= self._ahead and not orders[-1].is_last and ctx.total_step + len(orders) <= task.last_step
        ):
            orders.append(self._order(ctx, len(orders)))
        share = self._gathered(orders[0].answers or [])
        order = orders.popleft()  # Only now, so that an interrupted wait loses nothing.
        vars(ctx).update(order.fields)
        ctx.info_for_logging |= order.metrics
        task.finish |= order.is_last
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
        return {"orders": orders, "stale_samples": self._stale_samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._orders = deque(_Order(None, **each) for each in state["orders"])
        self._stale_samples = state["stale_samples"]

    def close(self) -> None:
        if left := sum(len(each.fields.get("problems") or ()) for each in self._orders):
            logger.warning("%d problems had been drawn ahead and not trained on. A resumed run takes them up.", left)
        self._orders.clear()
        pool, self._pool, self.feeders, self._followers = self._pool, None, (), ()
        if pool:
            pool.close()

    def _started(self) -> Pool:
        if self._pool is None:
            settings = self._cfg.distributed
            if settings.max_staleness and not self.feeders:
                logger.warning(
                    "Collectors and learner take turns. To overlap, they need a fetcher before rollout_collector in "
                    "the same chain, and distributed.max_staleness of at least 2 * train.batches_per_step - 1."
                )
            followers = "".join(f" and run {name_of(each)}" for each in self._followers)
            logger.info("Starting %d collector(s), which sample%s.", settings.collectors, followers)
            work = _Work(self._sample, self._followers)
            self._pool = Pool(self._cfg, self._policy, Role.COLLECTOR, settings.collectors, work)
        return self._pool

    def _order(self, ctx: Any, ahead: int) -> _Order:
        """Run the feeders for a later step, on a context of its own."""
        later = copy.copy(ctx)
        later.total_step, later.problems, later.info_for_logging = ctx.total_step + ahead, None, {}
        later.collect_kwargs, start, finished = dict(ctx.collect_kwargs), dict(vars(later)), task.finish
        task.finish = False
        try:
            for step in self.feeders:
                task.forward(step, later, async_mode=False)
            is_last = task.finish
        finally:
            task.finish = finished
        fields = {name: value for name, value in vars(later).items() if name not in start or value is not start[name]}
        fields["collect_kwargs"] = later.collect_kwargs
        fields.pop("info_for_logging", None)
        return _Order(self._submit(later, self._shares_per_order), fields, later.info_for_logging, is_last)

    def _collect_now(self, ctx: Any) -> Share:
        return self._gathered(self._submit(ctx, self._cfg.distributed.collectors))

    def _submit(self, ctx: Any, shares: int) -> list[Future[Any]]:
        drawn = self._policy._drawn(ctx.problems or [])
        shares = min(shares, len(drawn))
        fields = {name: getattr(ctx, name) for name in ("total_step", "train_iter", "collect_kwargs")}
        parts = (drawn[len(drawn) * at // shares : len(drawn) * (at + 1) // shares] for at in range(shares))
        return [self._started().submit(fields | {"problems": part}) for part in parts]

    def _gathered(self, answers: list[Future[Any]]) -> Share:
        began = time.perf_counter()
        results = self._started().results(answers)
        self._waited += time.perf_counter() - began
        self._judge([failures for _, failures in results])
        return Share.joined([share for share, _ in results], side_by_side=True)


def _feeders(before: Sequence[Step]) -> list[Step]:
    """The last fetcher, and the steps after it that may change the problems. Without one, the last plain functions."""
    fetchers = [at for at, each in enumerate(before) if "problems" in (declared_writes(each) or ())]
    if not fetchers:
        return list(takewhile(lambda each: declared_writes(each) is None, reversed(before)))[::-1]
    fetcher, *rest = before[fetchers[-1] :]
    return [fetcher] + [
        each for each in rest if not isinstance(each, Declared) or each.writes is None or "problems" in each.reads
    ]


def _oldest_version(share: Share) -> float:
    known = [each.versions[each.action_mask] for each in share.rollouts if each.versions is not None]
    return min((int(each.min()) for each in known if each.size), default=inf)
