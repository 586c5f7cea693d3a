"""Keys and values, stored once per distinct prefix."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.prefix_tree import PrefixTree


class KVPool:
    """One slot per token. Sequences that share a prefix hold the same slots for it."""

    def __init__(self) -> None:
        self.capacity = 0
        self._free: list[int] = []
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._layers: dict[int, Tensor] = {}

    def reserve(self, count: int, in_use: Iterable[np.ndarray]) -> None:
        """Have `count` slots free: reclaim those that no sequence holds, and grow if that is not enough."""
        if len(self._free) >= count:
            return
        held = np.zeros(self.capacity, bool)
        for slots in in_use:
            held[slots] = True
        # A slot that equal replies share may outlive the parent that it was adopted under.
        self._children = {
            (parent, token): slot
            for (parent, token), slot in self._children.items()
            if held[slot] and (parent < 0 or held[parent])
        }
        # With room to spare, so that sweeps stay rare.
        capacity = max(self.capacity, (int(held.sum()) + count) * 3 // 2)
        self._free = [*np.flatnonzero(~held).tolist(), *range(self.capacity, capacity)][::-1]
        self.capacity = capacity

    def take(self) -> int:
        """One of the slots that have been reserved."""
        return self._free.pop()

    def place(self, tree: PrefixTree) -> tuple[np.ndarray, np.ndarray]:
        """A slot for each node, and whether it is new, so that the model still has to fill it."""
        slots: list[int] = []
        new = []
        for parent, token in zip(tree.parents.tolist(), tree.tokens.tolist(), strict=True):
            key = (slots[parent] if parent >= 0 else -1, token)
            new.append(key not in self._children)
            if new[-1]:
                self._children[key] = self.take()
            slots.append(self._children[key])
        return np.array(slots), np.array(new)

    def adopt(self, tokens: list[int], slots: np.ndarray) -> np.ndarray:
        """Let `place` find decoded tokens. Returns the slots to hold, which are another's where it came first."""
        path = [-1]
        for token, slot in zip(tokens, slots.tolist(), strict=False):  # The last token may have no slot yet.
            path.append(self._children.setdefault((path[-1], token), slot))
        return np.array(path[1:])

    def write(self, layer: int, slots: Tensor, pairs: Tensor) -> None:
        """Stores `pairs`: each token's key and value, [N, 2, kv heads, D]."""
        if layer not in self._layers:
            self._layers[layer] = pairs.new_empty((0, *pairs.shape[1:]))
        self._grown(layer).index_copy_(0, slots, pairs)

    def stores(self, layers: int, slot_shape: tuple[int, ...]) -> list[Tensor]:
        """Each layer's pairs, in fp32 on the CPU, to be read and written in place."""
        if not self._layers:
            for layer in range(layers):
                self._layers[layer] = torch.empty(0, *slot_shape, dtype=torch.float32, device="cpu")
        return [self._grown(layer) for layer in self._layers]

    def read(self, layer: int, slots: Tensor) -> Tensor:
        """A copy of the pairs, [*slots.shape, 2, kv heads, D]."""
        return self._layers[layer].index_select(0, slots.flatten()).unflatten(0, slots.shape)

    def _grown(self, layer: int) -> Tensor:
        """A layer's store, grown to the capacity."""
        store = self._layers[layer]
        if len(store) < self.capacity:
            self._layers[layer] = store.new_empty((self.capacity, *store.shape[1:]))
            self._layers[layer][: len(store)] = store
        return self._layers[layer]
