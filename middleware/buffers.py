"""Middleware that put experiences into a buffer and take batches out."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self
from weakref import WeakValueDictionary

from ding_llm._core.log import Reminder, logger
from ding_llm.buffer.stores.store import BufferedData, BufferShortage, Store
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import group_experiences
from ding_llm.data.batch import as_batch
from ding_llm.data.experience import is_group
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role, task
from ding_llm.framework.middleware import load_members_state, members_state

# The fetcher of each buffer, by the buffer's id.
_fetched: WeakValueDictionary[int, Any] = WeakValueDictionary()


class data_pusher(Middleware):
    """Moves `ctx.trajectories`, or else `ctx.episodes`, into the buffer. Experiences go in as whole groups."""

    roles = (Role.LEARNER,)
    reads = ("trajectories|episodes",)
    writes = ()

    def __init__(self, cfg: ConfigLike, buffer_: Any, group_by_env: bool | None = None) -> None:
        self._buffer, self._group_by_env = buffer_, group_by_env

    def __call__(self, ctx: Any) -> None:
        field = "trajectories" if ctx.trajectories is not None else "episodes"
        items = getattr(ctx, field)
        if items is None:
            raise RuntimeError("data_pusher found neither ctx.trajectories nor ctx.episodes. Collect before it.")
        if is_group(items):
            items = group_experiences(items)
        if isinstance(self._buffer, Store):  # In one transaction.
            self._buffer.push_all([BufferedData(item, self._meta(item)) for item in items])
        else:
            for item in items:
                self._buffer.push(item, **{"meta": self._meta(item)} if self._group_by_env else {})
        setattr(ctx, field, None)

    def close(self) -> None:
        if isinstance(self._buffer, Store):
            self._buffer.disconnect()

    def state_dict(self) -> dict[str, Any]:
        """The buffer's, unless a fetcher saves that."""
        return {} if id(self._buffer) in _fetched else members_state([self._buffer])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state([self._buffer], state)

    def _meta(self, item: Any) -> dict[str, Any]:
        return {"env": item[0].group if is_group(item) else item.env_data_id} if self._group_by_env else {}


class offpolicy_data_fetcher(Middleware):
    """Makes `ctx.train_data` of `train.groups_per_batch` groups, or of all that wait; None if there are too few.

    It leaves out the groups beyond `buffer.max_staleness`, and logs the buffer's counts.
    `buffer_` may also be a list of (buffer, share) for one mixed batch, or a dict of buffers for a dict of batches.
    """

    roles = (Role.LEARNER,)
    writes = ("train_data",)

    def __init__(self, cfg: ConfigLike, buffer_: Any, data_shortage_warning: bool = False) -> None:
        self._cfg = load_config(cfg)
        self._size = self._cfg.train.groups_per_batch
        self._warn = data_shortage_warning
        self._keys = list(buffer_) if isinstance(buffer_, Mapping) else None
        self._sources: list[tuple[Any, int | None]]
        if isinstance(buffer_, list):
            if self._size is None:
                raise InputError("Shares of several buffers need a batch size to share. Set train.groups_per_batch.")
            # 100 * 0.29 is a hair under 29.
            self._sources = [(buffer, int(self._size * share + 1e-9)) for buffer, share in buffer_]
        else:
            self._sources = [(each, self._size) for each in (buffer_.values() if self._keys else [buffer_])]
        self._stores = [buffer for buffer, _ in self._sources if isinstance(buffer, Store)]
        self._buffers = self._stores + [buffer for buffer, _ in self._sources if not isinstance(buffer, Store)]
        _fetched.update(dict.fromkeys(map(id, self._buffers), self))
        self._stale = 0
        self._reminder = Reminder()

    def __call__(self, ctx: Any) -> None:
        limit = self._cfg.buffer.max_staleness
        bound = {} if limit is None else {"min_version": getattr(ctx, "policy_version", 0) - limit}
        for store in self._stores:
            store.acknowledge()
        try:
            parts = self._take(bound)
        except BufferShortage as shortage:
            if self._warn:
                logger.warning("There is too little data to train on in this step: %s", shortage)
            ctx.train_data = None
            return
        finally:
            self._report(ctx)
        if self._keys:
            ctx.train_data = {key: as_batch(part, ctx.total_step) for key, part in zip(self._keys, parts, strict=True)}
        else:
            ctx.train_data = as_batch([item for part in parts for item in part], ctx.total_step)

    def on_finish(self, ctx: Any) -> None:
        for store in self._stores:
            store.acknowledge()
        if left := sum(buffer.count() for buffer, _ in self._sources if not getattr(buffer, "reuses", False)):
            logger.warning("%d groups were still in the buffer when the run ended.", left)

    def close(self) -> None:
        for store in self._stores:
            store.disconnect()

    def state_dict(self) -> dict[str, Any]:
        return members_state(self._buffers)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_members_state(self._buffers, state)

    @contextmanager
    def around_run(self, ctx: Any) -> Iterator[None]:
        try:
            yield
        finally:  # A step that a notebook did not undo has trained on its batch, which must not be offered again.
            if task.host.is_interactive:
                for store in self._stores:
                    store.acknowledge()

    def go_on_from(self, earlier: Self) -> None:
        """A new queue gets the groups that wait in the last one."""
        for new, old in zip(self._stores, earlier._stores, strict=False):
            if new is not old and old.hand_over(new):
                self._stale = earlier._stale

    def _take(self, bound: dict[str, int]) -> list[list[Any]]:
        # All are checked first: what was taken from one buffer would be lost if the next fell short.
        plan = []
        for buffer, size in self._sources:
            waiting = buffer.count(**bound)
            if size is None:
                most = self._cfg.rollout.prompts_per_step if getattr(buffer, "reuses", False) else waiting
                size = max(min(waiting, most), 1)
            if waiting < size:
                raise BufferShortage(f"{size} groups are needed, and {waiting} are waiting.")
            plan.append((buffer, size))
        return [[item.data for item in buffer.sample(size, **bound)] for buffer, size in plan]

    def _report(self, ctx: Any) -> None:
        counts: Counter[str] = Counter()
        for store in self._stores:
            counts.update(store.statistics())
        ctx.info_for_logging |= {f"buffer/{name}": count for name, count in counts.items()}
        # Under replay, every group ends by going stale.
        if counts["stale_groups"] > self._stale and not any(store.reuses for store in self._stores):
            self._reminder.warn(
                "%d groups have gone stale unused. Train on more, or raise buffer.max_staleness.",
                counts["stale_groups"],
            )
        self._stale = counts["stale_groups"]
