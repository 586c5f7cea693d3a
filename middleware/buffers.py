"""Middleware that put experiences into a buffer and take batches out."""

from collections.abc import Mapping
from typing import Any

from ding_llm.buffer import BufferShortage
from ding_llm.config import ConfigLike, load_config
from ding_llm.data import group_experiences
from ding_llm.data.batch import as_batch
from ding_llm.data.experience import is_group
from ding_llm.errors import InputError
from ding_llm.framework import Middleware, Role
from ding_llm.log import logger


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
        for item in items:
            if self._group_by_env:
                self._buffer.push(item, meta={"env": item[0].group if is_group(item) else item.env_data_id})
            else:
                self._buffer.push(item)
        setattr(ctx, field, None)


class offpolicy_data_fetcher(Middleware):
    """Makes `ctx.train_data` of `train.groups_per_batch` groups, or of all that wait; None if there are too few.

    `buffer_` may also be a list of (buffer, share) for one mixed batch, or a dict of buffers for a dict of batches.
    """

    roles = (Role.LEARNER,)
    writes = ("train_data",)

    def __init__(self, cfg: ConfigLike, buffer_: Any, data_shortage_warning: bool = False) -> None:
        self._size = load_config(cfg).train.groups_per_batch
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

    def __call__(self, ctx: Any) -> None:
        try:
            parts = self._take()
        except BufferShortage as shortage:
            if self._warn:
                logger.warning("There is too little data to train on in this step: %s", shortage)
            ctx.train_data = None
            return
        if self._keys:
            ctx.train_data = {key: as_batch(part, ctx.total_step) for key, part in zip(self._keys, parts, strict=True)}
        else:
            ctx.train_data = as_batch([item for part in parts for item in part], ctx.total_step)

    def on_finish(self, ctx: Any) -> None:
        if left := sum(buffer.count() for buffer, _ in self._sources):
            logger.warning("%d groups were still in the buffer when the run ended.", left)

    def _take(self) -> list[list[Any]]:
        sizes = [max(buffer.count(), 1) if size is None else size for buffer, size in self._sources]
        # All are checked first: what was taken from one buffer would be lost if the next fell short.
        for (buffer, _), size in zip(self._sources, sizes, strict=True):
            if buffer.count() < size:
                raise BufferShortage(f"{size} groups are needed, and {buffer.count()} are waiting.")
        return [
            [item.data for item in buffer.sample(size)] for (buffer, _), size in zip(self._sources, sizes, strict=True)
        ]
