"""The queue that hands groups out by priority, and more than once."""

import time
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from math import isnan
from typing import Any, NamedTuple

from ding_llm._core.log import Reminder
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.data.experience import is_group
from ding_llm.errors import InputError, as_pair
from ding_llm.storage.codec import DeferredList

from .queue import Entry, QueueStore
from .store import BufferedData


class _Cooling(NamedTuple):
    """A group that has been used, and is waiting to return."""

    due: float
    item: BufferedData


class ReplayQueue(QueueStore):
    """The highest priority first, and the oldest among equals. It is never full: the lowest priority makes room.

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
        self.reuse_cooldown_time = reuse_cooldown_time
        self.reuses = reuse_cooldown_time is not None
        self.priority_fn = PRIORITY_FUNC.build(priority_fn, priority_fn_args or {})
        self._entries: list[Entry] = []  # Sorted, with the next one last.
        self._cooling: deque[_Cooling] = deque()
        self._reminder = Reminder()

    def put_back(self, items: list[BufferedData]) -> None:
        with self._lock:
            if self.reuses and not self.complete():  # They return by themselves.
                return
            for item in items:
                self._insert(_with_uses_added(item, -1))

    def _fits(self, items: list[BufferedData]) -> bool:
        if not all(is_group(item.data) for item in items):
            raise InputError("Replay needs groups of experiences. Turn it off for other data.")
        return True

    def _add(self, items: list[BufferedData]) -> None:
        self._refresh(0)
        for item in items:
            self._insert(_deep_copy(item))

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
                self._count_eviction(item)
                return
            oldest_of_lowest = bisect_right(self._entries, lowest, key=lambda entry: entry.priority) - 1
            self._count_eviction(self._entries.pop(oldest_of_lowest).item)
        insort(self._entries, self._new_entry(item, priority))

    def _count_eviction(self, item: BufferedData) -> None:
        self._counts["evicted_groups"] += 1
        if not _use_count(item):
            self._counts["evicted_unused_groups"] += 1
            self._reminder.warn("Replay is full, and dropped a group that was never used. Raise its capacity.")

    def _refresh(self, min_version: int) -> None:
        """Take back the groups that have cooled down, and then drop the stale ones."""
        if self.complete():
            self._cooling.clear()
        while self._cooling and self._cooling[0].due <= time.monotonic():
            self._insert(self._cooling.popleft().item)
        super()._refresh(min_version)

    def _in_order(self) -> Iterable[Entry]:
        return reversed(self._entries)

    def _pop(self, count: int) -> list[BufferedData]:
        items = [self._entries.pop().item for _ in range(count)]
        if items:
            self._counts["reused_groups"] += sum(_use_count(item) > 0 for item in items)
        used = [_with_uses_added(item, 1) for item in items]
        if self.reuse_cooldown_time is None or self.complete():
            return used
        due = time.monotonic() + self.reuse_cooldown_time
        self._cooling += [_Cooling(due, item) for item in used]
        return [_deep_copy(item) for item in used]

    def _keep_only(self, wanted: Callable[[Entry], bool]) -> None:
        self._entries = list(filter(wanted, self._entries))

    def _size(self) -> int:
        return len(self._entries)

    def _contents(self) -> dict[str, Any]:
        return {
            "items": DeferredList(tuple(self._in_order()), _saved_entry),
            "cooling": DeferredList(tuple(self._cooling), _saved_cooling),
            "priority_fn": self.priority_fn.state_dict() if hasattr(self.priority_fn, "state_dict") else {},
        }

    def _load_contents(self, state: dict[str, Any]) -> None:
        if isinstance(state["items"], DeferredList):
            self._entries = list(reversed(state["items"].items))
            self._cooling = deque(state["cooling"].items)
        else:
            now = time.monotonic()
            restore = BufferedData.from_state_dict
            self._entries = sorted(self._new_entry(restore(item), priority) for priority, item in state["items"])
            self._cooling = deque(_Cooling(now + seconds, restore(item)) for seconds, item in state["cooling"])
        if state["priority_fn"]:
            self.priority_fn.load_state_dict(state["priority_fn"])


def _saved_entry(entry: Entry) -> tuple[float, dict[str, Any]]:
    return entry.priority, entry.item.state_dict()


def _saved_cooling(cooling: _Cooling) -> tuple[float, dict[str, Any]]:
    """The seconds that are left, and the group."""
    return max(cooling.due - time.monotonic(), 0.0), cooling.item.state_dict()


def _use_count(item: BufferedData) -> int:
    count: int = item.data[0].info.get("use_count", 0)
    return count


def _with_uses_added(item: BufferedData, change: int) -> BufferedData:
    """A shallow copy with other use counts. The item itself stays as it is, as an earlier state may hold it."""
    rows = [copy(row) for row in item.data]
    for row in rows:
        row.info = row.info | {"use_count": row.info.get("use_count", 0) + change}
    return BufferedData(rows, item.meta)


def _deep_copy(item: BufferedData) -> BufferedData:
    return BufferedData([row.copy() for row in item.data], dict(item.meta))
