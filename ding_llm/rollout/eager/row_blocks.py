"""The keys and values of the rows that are decoding, laid out so that attention reads them in place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.attention import Attend, Mask, Settings
from ding_llm.model.prefix_tree import sorted_with_overlap
from ding_llm.model.tree_attention import as_bias, attend_folded, fold, unfold
from ding_llm.model.upload import upload

from .kv_pool import KVPool

# Tokens that each row may add before the blocks are laid out anew.
_TOKENS = 16
_MAX_ROWS = 64
# Layers whose copies would go beyond this read from the pool in each step.
_MAX_BYTES = 1 << 30
# Reading a key takes about as long as scoring it for so many rows.
_READ_COST = 8


class _View(NamedTuple):
    """What the layers with one mask read."""

    slots: Tensor
    """[B, K]: the pool's slots, then a stand-in for each token to come."""
    known: int
    """How many of the K columns were in the pool when the blocks were laid out."""
    positions: Tensor
    """[B, Q, K]: each key's position in the row, or -1 if it is another row's."""


class RowBlocks:
    """B blocks of Q rows that share prefixes. A block has its own copy of each key that any of its rows sees.

    Row q of a block puts its t-th new key at column `known + t * Q + q`. A row that ends leaves its place idle.
    """

    def __init__(self, pool: KVPool, paths: Mapping[int, np.ndarray], device: torch.device) -> None:
        self._pool = pool
        self._device = device
        self._step = -1
        request_ids, unsorted = list(paths), list(paths.values())
        order = sorted_with_overlap(unsorted)
        self._places = {request_ids[index]: place for place, (index, _) in enumerate(order)}
        self._paths = [unsorted[index] for index, _ in order]
        self._size = _best_size([len(path) for path in self._paths], [shared for _, shared in order])
        while len(self._paths) % self._size:  # Idle places fill the last block.
            self._paths.append(self._paths[-1])
        self._lengths = np.array([len(path) for path in self._paths])
        self._views: dict[Mask, _View] = {}
        self._pairs: dict[int, Tensor] = {}
        self._bytes = 0

    def serves(self, request_ids: Sequence[int]) -> bool:
        """Whether all these rows have a place here, with room for another token."""
        return self._step + 1 < _TOKENS and all(request_id in self._places for request_id in request_ids)

    def attend(self, request_ids: Sequence[int], new_slots: Tensor) -> Attend:
        """Attention for the next token of these rows, which also goes into the pool."""
        self._step += 1
        size, step = self._size, self._step
        places = [self._places[request_id] for request_id in request_ids]
        rows = np.zeros(len(self._paths), np.int64)  # An idle place repeats row 0.
        rows[places] = np.arange(len(request_ids))
        place_of_row, row_of_place = upload(places, self._device), upload(rows, self._device)
        biases: dict[Mask, Tensor] = {}

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, settings: Settings) -> Tensor:
            heads, kv_heads, mask = query.shape[1], key.shape[1], settings.mask
            view = self._view(mask)
            end = view.known + (step + 1) * size
            if mask not in biases:
                oldest = upload(mask.oldest(self._lengths + step), self._device, torch.int32).view(-1, size, 1)
                biases[mask] = as_bias(view.positions[..., :end] >= oldest, heads // kv_heads, query.dtype)
                view.slots[:, end - size : end] = new_slots[row_of_place].view(-1, size)
            new = torch.stack([key, value], 1)
            self._pool.write(layer, new_slots, new)
            if layer in self._pairs:
                pairs = self._pairs[layer][:, :end]
                pairs[:, -size:] = new.index_select(0, row_of_place).unflatten(0, (-1, size))
            else:
                pairs = self._read(layer, view.slots, end, new[0].nbytes)
            folded = fold(query.contiguous().index_select(0, row_of_place).unflatten(0, (-1, size)), kv_heads)
            output = attend_folded(folded, pairs[:, :, 0], pairs[:, :, 1], biases[mask], settings)
            return unfold(output, heads).flatten(0, 1).index_select(0, place_of_row)

        return attend

    def _read(self, layer: int, slots: Tensor, end: int, token_bytes: int) -> Tensor:
        """A layer's keys and values from the pool. The copy is kept for later steps, while there is room."""
        if self._bytes + slots.numel() * token_bytes > _MAX_BYTES:
            return self._pool.read(layer, slots[:, :end])
        self._bytes += slots.numel() * token_bytes
        self._pairs[layer] = self._pool.read(layer, slots)
        return self._pairs[layer][:, :end]

    def _view(self, mask: Mask) -> _View:
        if mask not in self._views:
            size = self._size
            seen = [path[oldest:] for path, oldest in zip(self._paths, mask.oldest(self._lengths), strict=True)]
            unions = [np.unique(np.concatenate(seen[start : start + size])) for start in range(0, len(seen), size)]
            known = max(map(len, unions))
            # Filled up with a slot that has been written: a masked NaN from unused memory would still spread.
            slots = np.full((len(unions), known + _TOKENS * size), self._paths[0][0])
            positions = np.full((len(unions), size, slots.shape[1]), -1, np.int32)
            for place, (path, length) in enumerate(zip(seen, self._lengths, strict=True)):
                block, row = divmod(place, size)
                slots[block, : len(unions[block])] = unions[block]
                positions[block, row, np.searchsorted(unions[block], path)] = np.arange(length - len(path), length)
                positions[block, row, known + row :: size] = length + np.arange(_TOKENS)
            self._views[mask] = _View(upload(slots, self._device), known, upload(positions, self._device, torch.int32))
        return self._views[mask]


def _best_size(lengths: Sequence[int], overlaps: Sequence[int]) -> int:
    """The rows in a block. Large blocks read a shared prefix less often; small ones score fewer keys of other rows."""
    repeated = np.array(overlaps)
    added = np.array(lengths) - repeated

    def cost(size: int) -> int:
        starts = np.arange(0, len(added), size)
        widest = int((np.add.reduceat(added, starts) + repeated[starts]).max()) + size * _TOKENS // 2
        return len(starts) * widest * (size + _READ_COST)

    return min(range(1, min(len(added), _MAX_ROWS) + 1), key=cost)
