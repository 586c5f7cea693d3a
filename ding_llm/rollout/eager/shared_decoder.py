"""The fast decoder: each distinct prompt token goes through the model once and is cached once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.attention import Attend
from ding_llm.model.cpu.layers import CpuLayers
from ding_llm.model.cpu.linear import any_layout, by_rows
from ding_llm.model.fused_layers import FusedLayers
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.recurrent import Recur
from ding_llm.model.tree_attention import TreeBlocks
from ding_llm.rollout.states import StateCache

from .kv_pool import KVPool
from .prefill import attend_in_tree
from .row_blocks import RowBlocks

_PREFILL_TOKENS = 2048


class _Part(NamedTuple):
    """Tokens of a pass that attend in one way."""

    tokens: Tensor
    positions: np.ndarray
    wanted: np.ndarray
    """For each token, whether its hidden state is needed."""
    attend: Attend


class _Placed(NamedTuple):
    """New sequences that have their slots."""

    tree: PrefixTree
    slots: np.ndarray
    is_cached: np.ndarray
    """For each node, whether its slot has been filled before."""
    nodes: np.ndarray
    """Those that the model has to read."""
    last: np.ndarray
    """The nodes that end a sequence."""
    last_index: np.ndarray
    """For each sequence, the index in `last` of its end."""


class SharedDecoder:
    """A `Decoder` over a pool of slots. It runs the C layers where they serve the model, and torch otherwise."""

    keeps_sessions = True

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._layers = FusedLayers(model)
        self._cpu_layers = CpuLayers(model, self._layers)
        self.runs_in_c = self._cpu_layers.is_built()
        self._states = StateCache(model) if model.is_hybrid else None
        self.reset()

    def reset(self) -> None:
        self._layers.forget()
        self._cpu_layers.forget()
        self._pool = KVPool()
        self._slots: dict[int, np.ndarray] = {}  # By request id, in the order of the rows.
        self._kept: dict[int, np.ndarray] = {}  # By session.
        self._blocks: RowBlocks | None = None
        self._position_lags: dict[int, int] = {}  # By request id: its tokens less the position of its next one.
        if self._states:
            self._states.clear()

    def keep(self, request_id: int, tokens: list[int], session: int) -> None:
        if request_id not in self._slots:
            return
        slots = self._slots[request_id]
        self._kept[session] = self._pool.adopt(tokens, slots)
        if self._states:
            self._states.keep(
                request_id, session, np.array(tokens[: len(slots)]) if len(slots) <= len(tokens) else None
            )
        self._remove(request_id)

    def release(self, session: int) -> None:
        self._kept.pop(session, None)
        if self._states:
            self._states.release(session)

    def advance(self, sequences: Mapping[int, list[int]]) -> tuple[list[int], Tensor]:
        known = {request_id: tokens for request_id, tokens in sequences.items() if request_id in self._slots}
        new = {request_id: tokens for request_id, tokens in sequences.items() if request_id not in self._slots}
        for request_id in self._slots.keys() - known.keys():
            self._remove(request_id)
        self._slots = {request_id: self._slots[request_id] for request_id in known}
        latest = self._model.tensor([tokens[-1] for tokens in known.values()])
        if not new:
            logits = self.extend(latest)
        elif self._states or any(min(tokens) < 0 for tokens in new.values()):
            logits = self._run_apart(latest, new)
        elif self._cpu_layers.is_ready():
            logits = self._run_in_c(latest, new)
        else:
            logits = self._run_in_torch(latest, new)
        return [*known, *new], logits

    def extend(self, tokens: Tensor) -> Tensor:
        """The logits after one more token for each running row. The host need not know those tokens."""
        if self._cpu_layers.is_ready():
            return self._run_in_c(tokens, {})
        if self._states is None:
            return self._logits(self._forward([self._decode(tokens)]))
        part = self._decode(tokens)
        with any_layout():
            hidden = self._model.packed(tokens, part.positions, part.attend, self._states.step(self._slots))
        return self._logits(hidden)

    def _run_in_torch(self, tokens: Tensor, new: Mapping[int, list[int]]) -> Tensor:
        """The logits after these tokens of the running rows, and after the new sequences."""
        running = len(tokens)
        decoding = [self._decode(tokens)] if running else []
        placed = self._place(new)
        chunks = self._prefill(placed)
        # A small pass takes nearly as long as a larger one, so decoding rows join the first chunk of new prompts.
        states = [self._forward([*decoding, next(chunks)])]
        states += [self._forward([chunk]) for chunk in chunks]
        state_of_row = np.concatenate([np.arange(running), running + placed.last_index])
        return self._logits(torch.cat(states)[self._model.tensor(state_of_row)])

    def _run_apart(self, tokens: Tensor, new: Mapping[int, list[int]]) -> Tensor:
        """What `_run_in_torch` returns, for recurrent layers and images. New sequences get passes of their own."""
        logits = [self.extend(tokens)] if len(tokens) else []
        placed = self._place(new)
        tree = placed.tree
        chunks: Iterable[tuple[np.ndarray, Recur | None]]
        if self._states:
            chunks = self._states.prefill(list(new), tree, placed.is_cached, rereads_last=True, size=_PREFILL_TOKENS)
        else:
            chunks = zip(tree.chunks(placed.nodes, _PREFILL_TOKENS), repeat(None))
        states = []
        for chunk, recur in chunks:
            with any_layout():
                hidden = self._model.read(tree, chunk, self._attend_in_tree(placed, chunk), recur)
            states.append(hidden[self._model.tensor(np.flatnonzero(np.isin(chunk, placed.last)))])
        for request_id, path in zip(new, tree.paths, strict=True):
            self._position_lags[request_id] = len(path) - self._model.next_position(tree.tokens[path])
        return torch.cat([*logits, self._logits(torch.cat(states))[self._model.tensor(placed.last_index)]])

    def _run_in_c(self, tokens: Tensor, new: Mapping[int, list[int]]) -> Tensor:
        """What `_run_in_torch` returns. The C layers take each token as a row, also those of new prompts."""
        self._blocks = None  # Their copies will lack these tokens.
        # Replies that are the same so far share their slots, and go through the model as one.
        last_slots = [int(path[-1]) for path in self._slots.values()]
        ends = list(zip(last_slots, tokens.tolist(), strict=True))
        distinct = {end: index for index, end in enumerate(dict.fromkeys(ends))}
        output_of_row = np.array([distinct[end] for end in ends], np.int64)
        self._add_slots(output_of_row)
        ids = [token for _, token in distinct]
        paths = list(dict(zip(ends, self._slots.values(), strict=True)).values())
        wanted = np.arange(len(distinct))
        if new:
            tree, _, _, nodes, last, last_index = self._place(new)
            wanted = np.concatenate([wanted, len(distinct) + np.searchsorted(nodes, last)])
            output_of_row = np.concatenate([output_of_row, len(distinct) + last_index])
            ids += tree.tokens[nodes].tolist()
            request_of_node = np.empty(len(tree), np.int64)
            for request_id, path in zip(new, tree.paths, strict=True):
                request_of_node[path] = request_id
            paths += [self._slots[int(request_of_node[node])][: tree.positions[node] + 1] for node in nodes]
        caches = self._pool.stores(self._model.config.num_hidden_layers, self._cpu_layers.slot_shape)
        logits = self._cpu_layers.logits(ids, paths, caches, wanted)
        if output_of_row.tolist() == list(range(len(wanted))):  # Saves a copy.
            return logits
        return logits[output_of_row]

    def _logits(self, hidden: Tensor) -> Tensor:
        assert self._model.head is not None
        with any_layout():
            return by_rows(self._model.head.logits(hidden))

    def _forward(self, parts: Sequence[_Part]) -> Tensor:
        """Sends the parts through the layers in one pass, and returns the hidden states that are wanted."""
        sizes = [len(part.tokens) for part in parts]

        def attend_by_part(layer: int, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            pieces = zip(parts, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
            return torch.cat([part.attend(layer, q, k, v, *settings) for part, q, k, v in pieces])

        tokens = torch.cat([part.tokens for part in parts])
        positions = np.concatenate([part.positions for part in parts])
        with any_layout():
            states = self._layers.packed(tokens, positions, attend_by_part if len(parts) > 1 else parts[0].attend)
        wanted = np.concatenate([part.wanted for part in parts])
        return states if wanted.all() else states[self._model.tensor(np.flatnonzero(wanted))]

    def _remove(self, request_id: int) -> None:
        del self._slots[request_id]
        self._position_lags.pop(request_id, None)
        if self._states:
            self._states.remove(request_id)

    def _reserve(self, count: int) -> None:
        self._pool.reserve(count, chain(self._slots.values(), self._kept.values()))

    def _place(self, sequences: Mapping[int, list[int]]) -> _Placed:
        """Gives new sequences their slots, which are those of the cache where it has their beginning."""
        tree = PrefixTree([np.array(tokens) for tokens in sequences.values()])
        self._reserve(len(tree))
        slots, is_new = self._pool.place(tree)
        self._slots |= {request_id: slots[path] for request_id, path in zip(sequences, tree.paths, strict=True)}
        # A cached last token runs again, as its hidden state was not kept.
        last, last_index = np.unique([path[-1] for path in tree.paths], return_inverse=True)
        return _Placed(tree, slots, ~is_new, np.union1d(np.flatnonzero(is_new), last), last, last_index)

    def _prefill(self, placed: _Placed) -> Iterator[_Part]:
        """Yields the unread nodes in chunks. Each is made only when its turn comes, as it keeps its masks."""
        tree = placed.tree
        for chunk in tree.chunks(placed.nodes, _PREFILL_TOKENS):
            tokens = self._model.tensor(tree.tokens[chunk])
            yield _Part(tokens, tree.positions[chunk], np.isin(chunk, placed.last), self._attend_in_tree(placed, chunk))

    def _attend_in_tree(self, placed: _Placed, chunk: np.ndarray) -> Attend:
        model = self._model
        blocks = TreeBlocks(placed.tree, chunk, model.device)
        return partial(
            attend_in_tree, self._pool, blocks, model.tensor(placed.slots), model.tensor(placed.slots[chunk])
        )

    def _decode(self, tokens: Tensor) -> _Part:
        """The part of a pass that reads the next token of each running row."""
        request_ids = list(self._slots)
        if self._blocks is None or not self._blocks.serves(request_ids):
            self._blocks = RowBlocks(self._pool, self._slots, self._model.device)
        positions = np.array(
            [len(path) - self._position_lags.get(request_id, 0) for request_id, path in self._slots.items()]
        )
        slots = self._add_slots(np.arange(len(request_ids)))
        attend = self._blocks.attend(request_ids, self._model.tensor(slots))
        return _Part(tokens, positions, np.ones(len(request_ids), bool), attend)

    def _add_slots(self, groups: np.ndarray) -> np.ndarray:
        """Gives each running row one more slot, and returns those. Rows with one number in `groups` share it."""
        count = int(groups.max(initial=-1)) + 1
        self._reserve(count)
        slots: np.ndarray = np.array([self._pool.take() for _ in range(count)], np.int64)[groups]
        rows = zip(self._slots.items(), slots[:, None], strict=True)
        self._slots = {request_id: np.concatenate([path, slot]) for (request_id, path), slot in rows}
        return slots
