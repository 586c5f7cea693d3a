"""Middleware that put experiences into a buffer and take batches out.

A buffer is a `Store`, or any object with `push`, `count` and `sample`, as DI-engine's buffers have.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

from ding_llm._core.log import Reminder, logger
from ding_llm.buffer.stores.store import BufferedData, BufferShortage, Store
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import group_experiences
from ding_llm.data.batch import as_batch
from ding_llm.data.experience import is_group
from ding_llm.errors import InputError
from ding_llm.framework import Context, Middleware, OnlineRLContext, RLContext, Role, task
from ding_llm.framework.middleware import load_members_state, members_state

# By the id of each buffer, the fetcher that saves its state.
_fetchers: WeakValueDictionary[int, "offpolicy_data_fetcher"] = WeakValueDictionary()


class data_pusher(Middleware):
    """Moves `ctx.trajectories`, or else `ctx.episodes`, into the buffer. Experiences go in as whole groups."""

    roles = (Role.LEARNER,)
    reads = ("trajectories|episodes",)
    writes = ()

    def __init__(self, cfg: ConfigLike, buffer_: Any, group_by_env: bool | None = None) -> None:
        self._buffer = buffer_
        self._group_by_env = group_by_env

    def __call__(self, ctx: OnlineRLContext) -> None:
        if ctx.trajectories is not None:
            self._push(ctx.trajectories)
            ctx.trajectories = None
        elif ctx.episodes is not None:
            self._push(ctx.episodes)
            ctx.episodes = None
        else:
            raise RuntimeError("data_pusher found neither ctx.trajectories nor ctx.episodes. Collect before it.")

    def close(self) -> None:
        if isinstance(self._buffer, Store):
            self._buffer.disconnect()

    def state_dict(self) -> dict[str, Any]:
        """The buffer's state, unless a fetcher saves that."""
        return {} if id(self._buffer) in _fetchers else members_state([self._buffer])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state([self._buffer], state)

    def _push(self, items: Any) -> None:
        if is_group(items):
            items = group_experiences(items)
        if isinstance(self._buffer, Store):  # In one transaction.
            self._buffer.push_all([BufferedData(item, self._meta(item)) for item in items])
            return
        for item in items:
            if self._group_by_env:
                self._buffer.push(item, meta=self._meta(item))
            else:
                self._buffer.push(item)

    def _meta(self, item: Any) -> dict[str, Any]:
        if not self._group_by_env:
            return {}
        return {"env": item[0].group if is_group(item) else item.env_data_id}


class _Source(NamedTuple):
    buffer: Any
    groups: int | None
    """How many it adds to a batch. None: all that wait."""


class offpolicy_data_fetcher(Middleware):
    """Makes `ctx.train_data` of `train.groups_per_batch` groups, or of all that wait; None if there are too few.

    It leaves out the groups beyond `buffer.max_staleness`, and logs the buffer's counts.
    `buffer_` may also be a list of (buffer, share) for one mixed batch, or a dict of buffers for a dict of batches.
    """

    roles = (Role.LEARNER,)
    writes = ("train_data",)

    def __init__(self, cfg: ConfigLike, buffer_: Any, data_shortage_warning: bool = False) -> None:
        self._cfg = load_config(cfg)
        self._warns_of_shortage = data_shortage_warning
        self._keys = list(buffer_) if isinstance(buffer_, Mapping) else None
        self._sources = _sources_of(buffer_, self._cfg.train.groups_per_batch)
        buffers = [source.buffer for source in self._sources]
        self._stores = [buffer for buffer in buffers if isinstance(buffer, Store)]
        # Checkpoints have their states in this order.
        self._buffers = self._stores + [buffer for buffer in buffers if not isinstance(buffer, Store)]
        for buffer in buffers:
            _fetchers[id(buffer)] = self
        self._stale_groups = 0
        self._reminder = Reminder()

    def __call__(self, ctx: RLContext) -> None:
        self._acknowledge()
        ctx.fetched = getattr(ctx, "fetched", None) or []
        try:
            parts = self._take(ctx)
        except BufferShortage as shortage:
            if self._warns_of_shortage:
                logger.warning("There is too little data to train on in this step: %s", shortage)
            ctx.train_data = None
            return
        finally:
            self._report(ctx)
        ctx.fetched += [row for part in parts for item in part if is_group(item) for row in item]
        if self._keys:
            ctx.train_data = {key: as_batch(part, ctx.total_step) for key, part in zip(self._keys, parts, strict=True)}
        else:
            ctx.train_data = as_batch([item for part in parts for item in part], ctx.total_step)

    @contextmanager
    def around_run(self, ctx: Context) -> Iterator[None]:
        try:
            yield
        finally:
            # A step that a notebook did not undo has trained on its batch, which must not be offered again.
            if task.host.is_interactive:
                self._acknowledge()

    def on_finish(self, ctx: Context) -> None:
        self._acknowledge()
        if left := sum(buffer.count() for buffer in self._buffers if not _reuses(buffer)):
            logger.warning("%d groups were still in the buffer when the run ended.", left)

    def close(self) -> None:
        for store in self._stores:
            store.disconnect()

    def state_dict(self) -> dict[str, Any]:
        return members_state(self._buffers)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self._buffers, state)

    def go_on_from(self, earlier: Self) -> None:
        """Give a new queue the groups that wait in the earlier one."""
        for new, old in zip(self._stores, earlier._stores, strict=False):
            if new is not old and old.hand_over(new):
                self._stale_groups = earlier._stale_groups

    def _acknowledge(self) -> None:
        for store in self._stores:
            store.acknowledge()

    def _take(self, ctx: RLContext) -> list[list[Any]]:
        """The groups of each source. All are counted first, as what one gave would be lost if the next fell short."""
        bound = {}  # Left out if there is none, as another library's buffer has no such argument.
        if self._cfg.buffer.max_staleness is not None:
            bound["min_version"] = getattr(ctx, "policy_version", 0) - self._cfg.buffer.max_staleness
        plan = []
        for buffer, groups in self._sources:
            waiting = buffer.count(**bound)
            if groups is None:
                most = self._cfg.rollout.prompts_per_step if _reuses(buffer) else waiting
                groups = max(min(waiting, most), 1)
            if waiting < groups:
                raise BufferShortage(f"{groups} groups are needed, and {waiting} are waiting.")
            plan.append((buffer, groups))
        return [[item.data for item in buffer.sample(groups, **bound)] for buffer, groups in plan]

    def _report(self, ctx: RLContext) -> None:
        counts: Counter[str] = Counter()
        for store in self._stores:
            counts.update(store.statistics())
        ctx.info_for_logging |= {f"buffer/{name}": count for name, count in counts.items()}
        # Under replay, every group ends by going stale.
        if counts["stale_groups"] > self._stale_groups and not any(store.reuses for store in self._stores):
            self._reminder.warn(
                "%d groups have gone stale unused. Train on more, or raise buffer.max_staleness.",
                counts["stale_groups"],
            )
        self._stale_groups = counts["stale_groups"]


def _sources_of(buffers: Any, groups_per_batch: int | None) -> list[_Source]:
    if isinstance(buffers, list):
        if groups_per_batch is None:
            raise InputError("Shares of several buffers need a batch size to share. Set train.groups_per_batch.")
        # The 1e-9 is there as 100 * 0.29 is a hair under 29.
        return [_Source(buffer, int(groups_per_batch * share + 1e-9)) for buffer, share in buffers]
    if isinstance(buffers, Mapping):
        return [_Source(buffer, groups_per_batch) for buffer in buffers.values()]
    return [_Source(buffers, groups_per_batch)]


def _reuses(buffer: Any) -> bool:
    return bool(getattr(buffer, "reuses", False))
