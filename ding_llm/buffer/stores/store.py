"""The interface of every store. No method waits: a full or an empty store says so, and the caller decides."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ding_llm.data.experience import Experience, group_experiences, is_group
from ding_llm.errors import InputError
from ding_llm.scrub import hide_forms


class BufferShortage(Exception):
    """The buffer holds less than was asked for. Nothing was taken."""


@dataclass
class BufferedData:
    """One item of a store: as a rule a whole group of experiences, which is never split."""

    data: Any
    meta: dict[str, Any] = field(default_factory=dict)

    def rows(self) -> list[Any]:
        return list(self.data) if is_group(self.data) else [self.data]

    def version(self) -> int | None:
        """The policy version of the group's oldest token; None if the item is no group."""
        return min(row.model_version for row in self.data) if is_group(self.data) else None

    def state_dict(self) -> dict[str, Any]:
        if is_group(self.data):
            return {"group": [row.state_dict() for row in self.data], "meta": self.meta}
        return {"data": self.data, "meta": self.meta}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> "BufferedData":
        data = [Experience.from_state_dict(row) for row in state["group"]] if "group" in state else state["data"]
        return cls(data, state["meta"])


class Demand(NamedTuple):
    """What a reader asks a store for."""

    size: int
    in_rows: bool = False
    """Count experiences rather than groups. The last group may take the total beyond `size`."""
    partial: bool = False
    """Accept less than `size`."""
    min_version: int = 0

    def items_needed(self, sizes: Iterable[int]) -> int:
        """How many of the next items, which have these sizes, make the batch; 0 if there are too few."""
        count = total = 0
        for size in sizes:
            count += 1
            total += size if self.in_rows else 1
            if total >= self.size:
                return count
        return count if self.partial else 0


EVERYTHING = Demand(2**62, partial=True)


def as_items(data: Sequence[Any]) -> list[BufferedData]:
    """One item for each group of experiences, or else for each element."""
    return [BufferedData(item) for item in (group_experiences(data) if is_group(data) else data)]


def is_database_url(path: str) -> bool:
    return path.startswith(("sqlite:///", "postgresql://", "postgres://", "postgresql+", "mysql://"))


def is_json_file(path: str) -> bool:
    return path.endswith((".json", ".jsonl"))


class WriterCount:
    """Counts a store's writers. It closes when the last of them leaves, and opens again if a new one acquires it."""

    def __init__(self) -> None:
        self.count = 0
        self.closed = False
        self._lock = threading.Lock()

    def add(self, change: int) -> int:
        with self._lock:
            self.count = max(self.count + change, 0)
            self.closed = self.count == 0
            return self.count


class Store(ABC):
    """Holds groups between their writers and their readers. A chain needs only `push_all`, `count` and `sample`."""

    reuses = False
    """Whether an item can be handed out more than once."""

    def __init__(self, name: str) -> None:
        self.name = hide_forms(name)
        self._counts: Counter[str] = Counter()

    # Writing and reading

    @abstractmethod
    def offer(self, items: list[BufferedData]) -> bool:
        """Add all of the items, or none if there is no room. Returns whether it added them."""

    @abstractmethod
    def take(self, demand: Demand) -> list[BufferedData]:
        """The next items, or none if there are too few."""

    @abstractmethod
    def count(self, min_version: int = 0) -> int:
        """The number of items that could be taken now."""

    def push(self, data: Any, meta: dict[str, Any] | None = None) -> None:
        self.push_all([BufferedData(data, meta or {})])

    def push_all(self, items: list[BufferedData]) -> None:
        """Add the items, or raise: within one process nobody could make room, and dropping would lose data."""
        if not self.offer(items):
            raise InputError(
                f"The buffer is full ({self.count()} groups): more is collected than trained on. "
                "Raise train.groups_per_batch or buffer.capacity_groups."
            )

    def sample(self, size: int, min_version: int = 0) -> list[BufferedData]:
        """The next `size` items. Raises `BufferShortage` if there are too few."""
        if size == 0:
            return []
        items = self.take(Demand(size, min_version=min_version))
        if not items:
            raise BufferShortage(f"{size} groups were asked for, and {self.count(min_version)} are waiting.")
        return items

    def acknowledge(self) -> None:  # noqa: B027
        """Say that all that was taken has been dealt with. Only a store that outlives this process needs to know."""

    def put_back(self, items: list[BufferedData]) -> None:  # noqa: B027
        """Undo a `take` whose items nobody saw. Only a store whose readers share one position needs to."""

    def statistics(self) -> dict[str, int]:
        """Running counts of the groups that were dropped or reused."""
        return dict(self._counts)

    # The end of the data

    @abstractmethod
    def acquire(self) -> int:
        """Count one more writer, and return their number."""

    @abstractmethod
    def release(self) -> int:
        """Count one writer less, and return their number. At 0 the store closes."""

    @abstractmethod
    def complete(self) -> bool:
        """Whether nothing more will arrive."""

    def check_end(self) -> None:  # noqa: B027
        """Raise if the data has run out because of a failure."""

    def disconnect(self) -> None:  # noqa: B027
        """Let go of any connection. What was taken but not acknowledged is offered again."""

    def _closed_error(self) -> RuntimeError:
        return RuntimeError(f"The store {self.name} is closed, as its last writer has left. acquire() opens it again.")

    # Saving and undoing

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The state. It is cheap enough to take before every step, as its large parts are `Deferred`."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back to a state. For one that this very object gave, that undoes only what it has done since."""

    def mark(self) -> dict[str, Any]:
        """How much has been written, for `rewind`. Only a store that outlives this process needs to know."""
        return {}

    def rewind(self, mark: dict[str, Any]) -> None:  # noqa: B027
        """Take out what the run wrote after the mark, as it will write that again."""

    def hand_over(self, successor: "Store") -> bool:
        """Give the groups that would be lost with this object to the store that replaces it. Returns whether it did."""
        return False
