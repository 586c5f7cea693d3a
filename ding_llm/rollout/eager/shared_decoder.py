"""The fast decoder: each distinct prompt token goes through the model once and is cached once."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.attention import Attend, TreeBlocks, attend_folded, fold, unfold
from ding_llm.model.cpu.layers import CpuLayers
from ding_llm.model.cpu.linear import any_layout, by_rows
from ding_llm.model.fused_layers import FusedLayers
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.prefix_tree import PrefixTree

from .kv_pool import KVPool
from .row_blocks import RowBlocks

_PREFILL_TOKENS = 2048


class _Part(NamedTuple):
    """Tokens of a pass that attend in one way."""

    tokens: Tensor
    positions: np.ndarray
    wanted: np.ndarray
    attend: Attend


class _Placed(NamedTuple):
    """New sequences that have their slots."""

    tree: PrefixTree
    slots: np.ndarray
    nodes: np.ndarray
    """Those that the model has to read."""
    last: np.ndarray
    """The nodes that end a sequence."""
    repeat: np.ndarray
    """Which of these ends each."""


class SharedDecoder:
    def __init__(self, model: LanguageModel) -> None:
        self._model, self._layers = model, FusedLayers(model)
        self._cpu_layers = CpuLayers(model, self._layers)
        self.runs_in_c = self._cpu_layers.is_built()
        self.reset()

    def reset(self) -> None:
        self._layers.forget()
        self._cpu_layers.forget()
        self._pool = KVPool()
        self._slots: dict[int, np.ndarray] = {}
        self._kept: dict[int, np.ndarray] = {}
        self._blocks: RowBlocks | None = None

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
        latest = self._model.tensor([each[-1] for each in known.values()])
        if not new:
            return list(known), self.extend(latest)
        if self._cpu_layers.is_ready():
            return [*known, *new], self._run_in_c(latest, new)
        decoding = [self._decode(latest)] if known else []
        chunks, repeat = self._prefill(new)
        # A small pass takes nearly as long as a larger one, so decoding rows join the first chunk of new prompts.
        states = [self._run([*decoding, *islice(chunks, 1)])]
        hidden = torch.cat([*states, *(self._run([each]) for each in chunks)])
        hidden = hidden[self._model.tensor(np.concatenate([np.arange(len(known)), len(known) + repeat]))]
        return [*known, *new], self._logits(hidden)

    def extend(self, tokens: Tensor) -> Tensor:
        """The logits after one more token for each of the last rows. The host need not know those tokens."""
        if self._cpu_layers.is_ready():
            return self._run_in_c(tokens, {})
        return self._logits(self._run([self._decode(tokens)]))

    def _run_in_c(self, tokens: Tensor, new: Mapping[int, list[int]]) -> Tensor:
        """Logits after these tokens of the last rows, and after the new sequences."""
        self._blocks = None  # Their copies will lack these tokens.
        # Replies that are the same so far share their slots, and go through the model as one.
        ends = list(zip((int(path[-1]) for path in self._slots.values()), tokens.tolist(), strict=True))
        distinct = {end: kind for kind, end in enumerate(dict.fromkeys(ends))}
        kinds, wanted = np.array([distinct[end] for end in ends], np.int64), np.arange(len(distinct))
        self._add_slots(kinds)
        ids = [token for _, token in distinct]
        paths = list(dict(zip(ends, self._slots.values(), strict=True)).values())
        if new:
            tree, _, nodes, last, repeat = self._place(new)
            wanted = np.concatenate([wanted, len(distinct) + np.searchsorted(nodes, last)])
            kinds = np.concatenate([kinds, len(distinct) + repeat])
            ids += tree.tokens[nodes].tolist()
            owners = np.empty(len(tree), np.int64)
            for key, path in zip(new, tree.paths, strict=True):
                owners[path] = key
            paths += [self._slots[int(owners[node])][: tree.positions[node] + 1] for node in nodes]
        caches = self._pool.stores(self._model.config.num_hidden_layers, self._cpu_layers.slot)
        logits = self._cpu_layers.logits(ids, paths, caches, wanted)
        return logits if kinds.tolist() == list(range(len(wanted))) else logits[kinds]

    def _logits(self, hidden: Tensor) -> Tensor:
        assert self._model.head is not None
        with any_layout():
            return by_rows(self._model.head.logits(hidden))

    def _run(self, parts: Sequence[_Part]) -> Tensor:
        """One pass. Returns the hidden states that are wanted."""
        tokens, positions, wanted, attends = zip(*parts, strict=True)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            shares = zip(attends, *(each.split(list(map(len, tokens))) for each in (query, key, value)), strict=True)
            return torch.cat([own(layer, *tensors, *settings) for own, *tensors in shares])

        with any_layout():
            states = self._layers.packed(
                torch.cat(tokens), np.concatenate(positions), attend if parts[1:] else attends[0]
            )
        keep = np.concatenate(wanted)
        return states if keep.all() else states[self._model.tensor(np.flatnonzero(keep))]

    def _reserve(self, count: int) -> None:
        self._pool.reserve(count, chain(self._slots.values(), self._kept.values()))

    def _place(self, sequences: Mapping[int, list[int]]) -> _Placed:
        tree = PrefixTree([np.array(tokens) for tokens in sequences.values()])
        self._reserve(len(tree))
        slots, needed = self._pool.place(tree)
        self._slots |= {key: slots[path] for key, path in zip(sequences, tree.paths, strict=True)}
        # A cached last token runs again, as its hidden state was not kept.
        last, repeat = np.unique([path[-1] for path in tree.paths], return_inverse=True)
        needed[last] = True
        return _Placed(tree, slots, np.flatnonzero(needed), last, repeat)

    def _prefill(self, sequences: Mapping[int, list[int]]) -> tuple[Iterator[_Part], np.ndarray]:
        """Its chunks, and which of their wanted tokens is each sequence's last."""
        tree, slots, nodes, last, repeat = self._place(sequences)
        model, node_slots = self._model, self._model.tensor(slots)

        def part(chunk: np.ndarray) -> _Part:  # Made only when its turn comes, as it keeps its masks.
            blocks = TreeBlocks(tree, chunk, model.device)
            attend = partial(self._attend_in_tree, blocks, node_slots, model.tensor(slots[chunk]))
            return _Part(model.tensor(tree.tokens[chunk]), tree.positions[chunk], np.isin(chunk, last), attend)

        return map(part, np.split(nodes, range(_PREFILL_TOKENS, len(nodes), _PREFILL_TOKENS))), repeat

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
        self._pool.write(layer, query_slots, torch.stack([key, value], 1))
        outputs = []
        for span, keys, bias in blocks.each(query, key, window):
            pairs = self._pool.read(layer, node_slots[keys][None]).unbind(2)
            output = attend_folded(fold(query[None, span], key.shape[1]), pairs[0], pairs[1], bias, scale)
            outputs.append(unfold(output, query.shape[1])[0])
        return torch.cat(outputs)

    def _decode(self, tokens: Tensor) -> _Part:
        """The next token of each row that has slots."""
        keys = list(self._slots)
        if self._blocks is None or not self._blocks.serves(keys):
            self._blocks = RowBlocks(self._pool, self._slots, self._model.device)
        positions, slots = np.array([len(path) for path in self._slots.values()]), self._add_slots(np.arange(len(keys)))
        return _Part(tokens, positions, np.ones(len(keys), bool), self._blocks.attend(keys, self._model.tensor(slots)))

    def _add_slots(self, kinds: np.ndarray) -> np.ndarray:
        """One more for each row. Rows of one kind get the same."""
        self._reserve(count := int(kinds.max(initial=-1)) + 1)
        slots: np.ndarray = np.array([self._pool.take() for _ in range(count)], np.int64)[kinds]
        rows = zip(self._slots.items(), slots[:, None], strict=True)
        self._slots = {key: np.concatenate([path, slot]) for (key, path), slot in rows}
        return slots
