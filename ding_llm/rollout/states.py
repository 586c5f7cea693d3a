"""The recurrent states of a hybrid model while it samples.

Unlike keys and values, a state cannot be cut back to an earlier token. So a new sequence goes on from a snapshot, and
these are taken where sequences tend to part: at the end of a prompt, at the end of a session's reply, and where a
prompt has left the cached tokens, as it does in every turn under a template that drops earlier reasoning.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.language_model import LanguageModel
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.recurrent import Mixer, Recur, Snapshot, State, blank_snapshot
from ding_llm.model.tree_recurrence import TreeRecurrence


class _Saved(NamedTuple):
    tokens: bytes
    length: int
    snapshot: Snapshot


class _Row(NamedTuple):
    place: int
    """Its index in the tensors of `StateCache.layers`."""
    at_fork: _Saved | None
    at_prompt: _Saved | None


class StateCache:
    """A state for each running request, and the snapshots that those and the sessions hold."""

    def __init__(self, model: LanguageModel, max_sessions: int | None = None) -> None:
        """Beyond `max_sessions`, the session that has waited longest loses its snapshots."""
        self._model = model
        self._max_sessions = max_sessions
        with model.autocast():
            self.blank = blank_snapshot(model.module)
        self.clear()

    def clear(self) -> None:
        self.layers: dict[int, State] = {
            layer: {name: tensor.new_empty((0, *tensor.shape)) for name, tensor in state.items()}
            for layer, state in self.blank.items()
        }
        self._rows: dict[int, _Row] = {}
        self._free: list[int] = []
        self._sessions: dict[int, list[_Saved]] = {}

    def prefill(
        self, request_ids: Sequence[int], tree: PrefixTree, is_cached: np.ndarray, rereads_last: bool, size: int
    ) -> Iterator[tuple[np.ndarray, Recur]]:
        """Yields the chunks of nodes to read, each with its `Recur`. After the last, every request has its state.

        `is_cached` says which nodes have their keys and values. `rereads_last`: a sequence's last token is always read.
        """
        saved = sorted(self._all_saved(), key=lambda entry: -entry.length)
        snapshots: dict[int, Snapshot] = {}
        unread = np.zeros(len(tree), bool)
        lengths_to_save = []
        for path in tree.paths:
            end = len(path) - rereads_last
            cached = np.count_nonzero(is_cached[path[:end]])
            key = tree.tokens[path[:cached]].tobytes()
            start = next((entry for entry in saved if key.startswith(entry.tokens)), None)
            resumed = start.length if start else 0
            if start:
                snapshots[int(path[resumed - 1])] = start.snapshot
            unread[path[resumed:]] = True
            lengths_to_save.append((cached if resumed < cached < end else 0, end))
        paths_and_lengths = list(zip(tree.paths, lengths_to_save, strict=True))
        wanted = {int(path[end - 1]) for path, ends in paths_and_lengths for end in (*ends, len(path)) if end}

        yield from self._chunks(tree, np.flatnonzero(unread), size, snapshots, wanted)

        self._reserve(len(request_ids))
        for request_id, (path, lengths) in zip(request_ids, paths_and_lengths, strict=True):
            at_fork, at_prompt = (
                _saved(tree.tokens[path[:length]], snapshots[path[length - 1]]) if length else None
                for length in lengths
            )
            self._rows[request_id] = _Row(self._free.pop(), at_fork, at_prompt)
        self._write(request_ids, [snapshots[path[-1]] if len(path) else self.blank for path in tree.paths])

    def indices(self, request_ids: Collection[int]) -> list[int]:
        """Where these requests' states lie in `layers`."""
        return [self._rows[request_id].place for request_id in request_ids]

    def step(self, request_ids: Collection[int]) -> Recur:
        """A `Recur` for one more token of each of these requests."""
        indices = self._model.tensor(self.indices(request_ids))

        def recur(mixer: Mixer, hidden: Tensor) -> Tensor:
            stores = self.layers[mixer.layer]
            before = {name: store.index_select(0, indices) for name, store in stores.items()}
            output, after = mixer.run(hidden[:, None], before)
            for name, store in stores.items():
                store.index_copy_(0, indices, after[name].to(store.dtype))
            return output[:, 0]

        return recur

    def keep(self, request_id: int, session: int, tokens: np.ndarray | None) -> None:
        """Hands a finished request's snapshots to its session. `tokens` are those that its state has read.

        None: it has read on past the reply's end, so the session has to go on from the prompt.
        """
        row = self._rows[request_id]
        latest = row.at_prompt
        if tokens is not None:
            snapshot = {
                layer: {name: store[row.place].clone() for name, store in stores.items()}
                for layer, stores in self.layers.items()
            }
            latest = _saved(tokens, snapshot)
        self.release(session)
        if len(self._sessions) == self._max_sessions:
            self.release(next(iter(self._sessions)))
        self._sessions[session] = [entry for entry in (row.at_fork, latest) if entry]

    def remove(self, request_id: int) -> None:
        self._free.append(self._rows.pop(request_id).place)

    def release(self, session: int) -> None:
        self._sessions.pop(session, None)

    def _chunks(
        self, tree: PrefixTree, nodes: np.ndarray, size: int, snapshots: dict[int, Snapshot], wanted: set[int]
    ) -> Iterator[tuple[np.ndarray, Recur]]:
        """Adds the wanted nodes' states to `snapshots`, and those by which one chunk follows another."""
        chunks = list(tree.chunks(nodes, size))
        outside_parents = [np.setdiff1d(tree.parents[chunk], [-1, *chunk]).tolist() for chunk in chunks]
        wanted = wanted.union(*outside_parents)
        for chunk, parents in zip(chunks, outside_parents, strict=True):
            known = {parent: snapshots[parent] for parent in parents}
            recur = TreeRecurrence(tree, chunk, self._model.device, known, wanted.intersection(chunk.tolist()))
            yield chunk, recur
            snapshots.update(recur.snapshots)

    def _all_saved(self) -> Iterator[_Saved]:
        for row in self._rows.values():
            yield from filter(None, (row.at_fork, row.at_prompt))
        for entries in self._sessions.values():
            yield from entries

    def _reserve(self, count: int) -> None:
        """Has `count` places free. The stores grow one at a time, so that they are never held twice."""
        missing = count - len(self._free)
        if missing <= 0:
            return
        capacity = len(self._rows) + len(self._free)
        for stores in self.layers.values():
            for name, store in stores.items():
                stores[name] = torch.cat([store, store.new_empty((missing, *store.shape[1:]))])
        self._free += range(capacity, capacity + missing)

    def _write(self, request_ids: Sequence[int], snapshots: Sequence[Snapshot]) -> None:
        indices = self._model.tensor(self.indices(request_ids))
        for layer, stores in self.layers.items():
            for name, store in stores.items():
                store.index_copy_(0, indices, torch.stack([own[layer][name].to(store.dtype) for own in snapshots]))


def _saved(tokens: np.ndarray, snapshot: Snapshot) -> _Saved:
    return _Saved(tokens.astype(np.int64).tobytes(), len(tokens), snapshot)
