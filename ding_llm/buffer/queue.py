"""The in-memory queue."""

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..config import ConfigLike, load_config
from ..data.experience import Experience, is_group
from ..errors import InputError


class BufferShortage(Exception):
    """The buffer holds less than was asked for. Nothing was taken."""


@dataclass
class BufferedData:
    data: Any
    meta: dict[str, Any] = field(default_factory=dict)


class GroupQueue:
    """First in, first out. An item is a whole group of experiences, and is handed out once."""

    def __init__(self, capacity: int = 10_000) -> None:
        self.capacity = capacity
        self._items: deque[BufferedData] = deque()
        self._lock = threading.Lock()

    def push(self, data: Any, meta: dict[str, Any] | None = None) -> None:
        with self._lock:
            # Within one process nobody could make room while we wait, and dropping would lose data.
            if len(self._items) >= self.capacity:
                raise InputError(
                    f"The buffer is full ({self.capacity} groups): more is collected than trained on. "
                    "Raise train.groups_per_batch or buffer.capacity_groups."
                )
            self._items.append(BufferedData(data, meta or {}))

    def sample(self, size: int) -> list[BufferedData]:
        """Take the `size` oldest items."""
        with self._lock:
            if len(self._items) < size:
                raise BufferShortage(f"{size} groups were asked for, and {len(self._items)} are waiting.")
            return [self._items.popleft() for _ in range(size)]

    def count(self) -> int:
        return len(self._items)

    def state_dict(self) -> dict[str, Any]:
        with self._lock:
            return {"items": [_item_state(item) for item in self._items]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._items = deque(map(_item_from_state, state["items"]))


def _item_state(item: BufferedData) -> dict[str, Any]:
    if is_group(item.data):
        return {"group": [each.state_dict() for each in item.data], "meta": item.meta}
    return {"data": item.data, "meta": item.meta}


def _item_from_state(state: dict[str, Any]) -> BufferedData:
    data = [Experience.from_state_dict(each) for each in state["group"]] if "group" in state else state["data"]
    return BufferedData(data, state["meta"])


def experience_buffer(cfg: ConfigLike) -> GroupQueue:
    """The buffer that the config describes."""
    return GroupQueue(load_config(cfg).buffer.capacity_groups)
