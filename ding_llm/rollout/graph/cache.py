"""The keys and values of every token in use, each in a slot of its own."""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.shapes import Shapes


class _Prefix(NamedTuple):
    key: bytes
    """The tokens, in a form that sorts as they do."""
    slots: np.ndarray


class PagedCache:
    """Grows as needed, up to `budget` slots. A slot is free once no row and no remembered prefix has it."""

    def __init__(self, shapes: Shapes, dtype: torch.dtype, device: torch.device, budget: int) -> None:
        self.budget = budget
        self.capacity = 0
        self.layers: list[Tensor] = [torch.empty((0, 0), dtype=dtype, device=device) for _ in range(shapes.layers)]
        """Each is [slots, 2, kv heads, D], but empty for a layer without keys and values of its own."""
        for index, layer in shapes.cached.items():
            self.layers[index] = self.layers[index].view(0, 2, layer.kv_heads, layer.head_size)
        self._free = np.empty(0, np.int64)
        self._prefixes: dict[Hashable, _Prefix] = {}

    def remember(self, owner: Hashable, tokens: np.ndarray, slots: np.ndarray) -> None:
        """Offers these tokens' slots to later sequences that begin with them, for as long as there is room."""
        self.forget(owner)
        self._prefixes[owner] = _Prefix(_key(tokens), slots.copy())

    def forget(self, owner: Hashable) -> None:
        self._prefixes.pop(owner, None)

    def lookup(self, sequences: Sequence[np.ndarray]) -> list[np.ndarray]:
        """For each sequence, the slots of its longest beginning that is remembered."""
        prefixes = sorted(self._prefixes.values(), key=lambda prefix: prefix.key)
        keys = [prefix.key for prefix in prefixes]
        found = []
        for key in map(_key, sequences):
            place = bisect_left(keys, key)  # In sorted order, the best match is a neighbour.
            matches = [near.slots[: _common_tokens(key, near.key)] for near in prefixes[max(place - 1, 0) : place + 1]]
            found.append(max(matches, key=len, default=np.empty(0, np.int64)))
        return found

    def reserve(self, count: int, in_use: Callable[[], np.ndarray]) -> bool:
        """Makes `count` slots free, unless they exceed the budget beside those `in_use`. Old prefixes give way."""
        if len(self._free) >= count:
            return True
        busy = np.zeros(self.capacity, bool)
        busy[in_use()] = True
        needed = np.count_nonzero(busy) + count
        if needed > self.budget:
            return False
        for owner, prefix in reversed(list(self._prefixes.items())):
            added = np.count_nonzero(~busy[prefix.slots])
            if needed + added > self.budget:
                self.forget(owner)
            else:
                busy[prefix.slots] = True
                needed += added
        if needed > 0.75 * self.capacity and self.capacity < self.budget:
            self.capacity = min(2 * int(needed), self.budget)
            self._grow(self.capacity)
        self._free = np.concatenate([np.flatnonzero(~busy), np.arange(len(busy), self.capacity)])
        return True

    def take(self, count: int) -> np.ndarray:
        """Hands out slots that have been reserved."""
        taken, self._free = self._free[:count], self._free[count:]
        return taken

    def _grow(self, capacity: int) -> None:
        """Grows a layer at a time, so that the cache is never held twice."""
        for index in range(len(self.layers)):
            old = self.layers[index]
            self.layers[index] = old.new_empty((capacity, *old.shape[1:]))
            self.layers[index][: len(old)] = old


def _key(tokens: np.ndarray) -> bytes:
    return tokens.astype(">u8").tobytes()


def _common_tokens(first: bytes, second: bytes) -> int:
    length = min(len(first), len(second)) // 8
    differing = np.flatnonzero(np.frombuffer(first, np.uint64, length) != np.frombuffer(second, np.uint64, length))
    return int(differing[0]) if len(differing) else length
