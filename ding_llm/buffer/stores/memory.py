"""The two orders in which a queue hands groups out: first in first out, and by priority with replay."""

import itertools
import time
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable
from math import isnan
from typing import Any

from ding_llm._core.log import Reminder
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.data.experience import is_group
from ding_llm.errors import InputError, as_pair

from .queue_base import Entry, QueueBuffer
from .store import BufferedData


class AsyncQueue(QueueBuffer):
    """First in, first out. A put waits while it is full."""

    def __init__(self, capacity: int = 10_000) -> None:
        super().__init__(capacity)
        self._entries: deque[Entry] = deque()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {"items": [each.item.state_dict() for each in self._entries], "counts": dict(self._counts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._entries = deque(self._entry(BufferedData.from_state_dict(each)) for each in state["items"])
            self._counts.clear()
            self._counts.update(state["counts"])

    def put_back(self, items: list[BufferedData]) -> None:
        with self._lock:
            self._entries.extendleft(map(self._entry, reversed(items)))

    def _fits(self, items: list[BufferedData]) -> bool:
        if len(items) > self.capacity:
            raise InputError(
                f"{len(items)} groups at once can never fit a queue of {self.capacity}. Raise its capacity."
            )
        return len(self._entries) + len(items) <= self.capacity

    def _add(self, items: list[BufferedData]) -> None:
        self._entries += [self._entry(each) for each in items]

    def _next(self) -> Iterable[Entry]:
        return self._entries

    def _remove(self, count: int) -> list[BufferedData]:
        return [self._entries.popleft().item for _ in range(count)]

    def _keep(self, wanted: Callable[[Entry], bool]) -> None:
        self._entries = deque(filter(wanted, self._entries))

    def _size(self) -> int:
        return len(self._entries)


class AsyncPriorityQueue(QueueBuffer):
    """The highest priority first, and the oldest among equals. A put never waits: the lowest priority makes room.

    A group that is handed out returns after `reuse_cooldown_time` seconds, with a new priority, until the queue closes.
    """

    def __init__(
        self,
        capacity: int = 10_000,
        reuse_cooldown_time: float | None = None,
        priority_fn: str = "linear_decay",
        priority_fn_args: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(capacity)
        self.reuse_cooldown_time, self.reuses = reuse_cooldown_time, reuse_cooldown_time is not None
        self.priority_fn = PRIORITY_FUNC.build(priority_fn, priority_fn_args or {})
        self._entries: list[Entry] = []
        self._cooling: deque[tuple[float, BufferedData]] = deque()
        self._reminder = Reminder()

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            now = time.monotonic()
            return {
                "items": [(each.priority, each.item.state_dict()) for each in reversed(self._entries)],
                "cooling": [(max(due - now, 0.0), item.state_dict()) for due, item in self._cooling],
                "priority_fn": getattr(self.priority_fn, "state_dict", dict)(),
                "counts": dict(self._counts),
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            now, restore = time.monotonic(), BufferedData.from_state_dict
            self._entries = sorted(self._entry(restore(item), priority) for priority, item in state["items"])
            self._cooling = deque((now + left, restore(item)) for left, item in state["cooling"])
            if state["priority_fn"]:
                self.priority_fn.load_state_dict(state["priority_fn"])
            self._counts.clear()
            self._counts.update(state["counts"])

    def put_back(self, items: list[BufferedData]) -> None:
        with self._lock:
            for item in items if self.complete() or not self.reuses else ():  # Otherwise they return by themselves.
                for each in item.data:
                    each.info["use_count"] -= 1
                self._insert(item)

    def _undo_point(self) -> Callable[[], None]:
        undo_queue = super()._undo_point()
        chance: Any = getattr(self.priority_fn, "state_dict", dict)()
        items = [each.item for each in self._entries] + [item for _, item in self._cooling]
        uses = [(item, item.data[0].info.get("use_count", 0)) for item in items]

        def undo() -> None:
            undo_queue()
            for item, count in uses:
                for each in item.data if item.data[0].info.get("use_count", 0) != count else ():
                    each.info["use_count"] = count
            if chance:
                self.priority_fn.load_state_dict(chance)

        return undo

    def _fits(self, items: list[BufferedData]) -> bool:
        if not all(is_group(each.data) for each in items):
            raise InputError("Replay needs groups of experiences. Turn it off for other data.")
        return True

    def _add(self, items: list[BufferedData]) -> None:
        self._refresh(0)
        for item in items:
            self._insert(_copied(item))

    def _insert(self, item: BufferedData) -> None:
        priority, wanted = as_pair(self.priority_fn(item.data), "A priority function", "priority, put_into_queue")
        if isnan(priority):
            raise InputError("The priority function gave NaN, which cannot be ranked. Return a number.")
        if not wanted:
            self._counts["retired_groups"] += 1
            return
        if len(self._entries) >= self.capacity:
            lowest = self._entries[0].priority
            if priority < lowest:
                return self._evict(item)
            self._evict(self._entries.pop(bisect_right(self._entries, lowest, key=lambda each: each.priority) - 1).item)
        insort(self._entries, self._entry(item, priority))

    def _evict(self, item: BufferedData) -> None:
        self._counts["evicted_groups"] += 1
        if not item.data[0].info.get("use_count"):
            self._counts["evicted_unused_groups"] += 1
            self._reminder.warn("Replay is full, and dropped a group that was never used. Raise its capacity.")

    def _refresh(self, min_version: int) -> None:
        if self.complete():
            self._cooling.clear()
        while self._cooling and self._cooling[0][0] <= time.monotonic():
            self._insert(self._cooling.popleft()[1])
        super()._refresh(min_version)

    def _next(self) -> Iterable[Entry]:
        return reversed(self._entries)

    def _remove(self, count: int) -> list[BufferedData]:
        items = [self._entries.pop().item for _ in range(count)]
        for item in items:
            self._counts["reused_groups"] += item.data[0].info.get("use_count", 0) > 0
            for each in item.data:
                each.info["use_count"] = each.info.get("use_count", 0) + 1
        if self.reuse_cooldown_time is None or self.complete():
            return items
        self._cooling += zip(itertools.repeat(time.monotonic() + self.reuse_cooldown_time), items, strict=False)
        return [_copied(each) for each in items]

    def _keep(self, wanted: Callable[[Entry], bool]) -> None:
        self._entries = list(filter(wanted, self._entries))

    def _size(self) -> int:
        return len(self._entries)


def _copied(item: BufferedData) -> BufferedData:
    return BufferedData([each.copy() for each in item.data], dict(item.meta))
