"""The fast decoder: each distinct prompt token goes through the model once and is cached once."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model.attention import Attend, TreeBlocks, attend_blocks
from ..model.language_model import LanguageModel
from ..model.prefix_tree import PrefixTree
from .kv_pool import KVPool

_PREFILL_TOKENS = 2048
# Neighbouring rows mostly have one prompt, whose keys are then read once for all of them.
_ROWS_PER_BLOCK = 8


class _Part(NamedTuple):
    """Tokens of a pass that attend in one way."""

    tokens: np.ndarray
    positions: np.ndarray
    wanted: np.ndarray
    attend: Attend


class SharedDecoder:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.reset()

    def reset(self) -> None:
        self._pool = KVPool()
        self._slots: dict[int, np.ndarray] = {}
        self._kept: dict[int, np.ndarray] = {}

    def keep(self, key: int, tokens: list[int], session: int) -> None:
        """Hold on to a finished sequence, in place of the session's last, so that a prompt can begin with it."""
        if key in self._slots:
            self._kept[session] = self._pool.adopt(tokens, self._slots.pop(key))

    def release(self, session: int) -> None:
        self._kept.pop(session, None)

    def advance(self, sequences: Mapping[int, list[int]]) -> tuple[list[int], Tensor]:
        """Next-token logits, with the id of each row. A known sequence has grown by one token since the last call."""
        known = {key: tokens for key, tokens in sequences.items() if key in self._slots}
        new = {key: tokens for key, tokens in sequences.items() if key not in self._slots}
        self._slots = {key: self._slots[key] for key in known}
        decoding = [self._decode(known)] if known else []
        chunks, repeat = self._prefill(new) if new else ([], np.empty(0, int))
        # A small pass takes nearly as long as a larger one, so decoding rows join the first chunk of new prompts.
        passes = [decoding + chunks[:1], *([each] for each in chunks[1:])]
        hidden = torch.cat(list(map(self._run, passes)))
        if new:
            hidden = hidden[self._model.tensor(np.concatenate([np.arange(len(known)), len(known) + repeat]))]
        assert self._model.head is not None
        return [*known, *new], self._model.head.logits(hidden)

    def _run(self, parts: Sequence[_Part]) -> Tensor:
        """One pass. Returns the hidden states that are wanted."""
        tokens, positions, wanted, attends = zip(*parts, strict=True)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            shares = zip(attends, *(each.split(list(map(len, tokens))) for each in (query, key, value)), strict=True)
            return torch.cat([own(layer, *tensors, *settings) for own, *tensors in shares])

        states = self._model.packed(
            np.concatenate(tokens), np.concatenate(positions), attend if parts[1:] else attends[0]
        )
        keep = np.concatenate(wanted)
        return states if keep.all() else states[self._model.tensor(np.flatnonzero(keep))]

    def _reserve(self, count: int) -> None:
        self._pool.reserve(count, chain(self._slots.values(), self._kept.values()))

    def _prefill(self, sequences: Mapping[int, list[int]]) -> tuple[list[_Part], np.ndarray]:
        """Its chunks, and which of their wanted tokens is each sequence's last."""
        model, pool = self._model, self._pool
        tree = PrefixTree([np.array(tokens) for tokens in sequences.values()])
        self._reserve(len(tree))
        slots, needed = pool.place(tree)
        self._slots |= {key: slots[path] for key, path in zip(sequences, tree.paths, strict=True)}
        # A cached last token runs again, as its hidden state was not kept.
        last, repeat = np.unique([path[-1] for path in tree.paths], return_inverse=True)
        needed[last] = True
        nodes, node_slots, chunks = np.flatnonzero(needed), model.tensor(slots), []
        for start in range(0, len(nodes), _PREFILL_TOKENS):
            chunk = nodes[start : start + _PREFILL_TOKENS]
            blocks = TreeBlocks(tree, chunk, model.device)
            attend = partial(self._attend_in_tree, blocks, node_slots, model.tensor(slots[chunk]))
            chunks.append(_Part(tree.tokens[chunk], tree.positions[chunk], np.isin(chunk, last), attend))
        return chunks, repeat

    def _attend_in_tree(
        self,
        blocks: TreeBlocks,
        node_slots: Tensor,
        query_slots: Tensor,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
    ) -> Tensor:
        self._pool.write(layer, query_slots, key, value)
        outputs = [
            attend_blocks(query[None, span], *self._pool.read(layer, node_slots[keys][None]), visible, scale)[0]
            for span, keys, visible in blocks.each(window)
        ]
        return torch.cat(outputs)

    def _decode(self, sequences: Mapping[int, list[int]]) -> _Part:
        model, pool = self._model, self._pool
        self._reserve(len(sequences))
        self._slots = {key: np.append(slots, pool.take()) for key, slots in self._slots.items()}
        paths = list(self._slots.values())
        new_slots = model.tensor([path[-1] for path in paths])

        @cache
        def plan(window: int | None) -> list[Tensor]:
            seen = [path[-window:] for path in paths] if window else paths
            return [torch.as_tensor(each, device=model.device) for each in _row_blocks(seen)]

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            pool.write(layer, new_slots, key, value)
            rows, slots, visible = plan(window)
            return attend_blocks(query[rows], *pool.read(layer, slots), visible, scale).flatten(0, 1)[: len(query)]

        tokens, positions = [each[-1] for each in sequences.values()], [len(path) - 1 for path in paths]
        return _Part(np.array(tokens), np.array(positions), np.ones(len(paths), bool), attend)


def _row_blocks(paths: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows [B, Q] of each block, the slots [B, K] that any of them sees, and which of them sees which [B, Q, K]."""
    size = min(_ROWS_PER_BLOCK, len(paths))
    rows = np.minimum(np.arange(-(-len(paths) // size) * size), len(paths) - 1).reshape(-1, size)
    unions = [np.unique(np.concatenate([paths[row] for row in block])) for block in rows]
    # Filled up with a slot that has been written: a masked NaN from unused memory would still spread.
    slots = np.full((len(rows), max(map(len, unions))), paths[0][0])
    visible = np.zeros((*rows.shape, slots.shape[1]), bool)
    for index, (block, union) in enumerate(zip(rows, unions, strict=True)):
        slots[index, : len(union)] = union
        for place, row in enumerate(block):
            visible[index, place, np.searchsorted(union, paths[row])] = True
    return rows, slots, visible
