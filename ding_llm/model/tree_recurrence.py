"""Recurrent layers over a prefix tree: a shared stretch of tokens runs once, and its state forks to what follows."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .prefix_tree import PrefixTree
from .recurrent import Mixer, Snapshot, stack, unbind
from .upload import upload

# A fork costs a call of its own in every layer. One that would save fewer tokens than this is not made.
_LEAST_SAVED_TOKENS = 32
# Stretches whose last state is not needed share a call, for as long as their padding stays below this share.
_MOST_PADDING = 0.25


class _Stretch(NamedTuple):
    """Nodes of which each is the parent of the next."""

    nodes: np.ndarray
    after: int
    """The node whose state it begins with; -1 at the start of a sequence."""
    level: int | None
    """How many stretches of the pass it waits for. None: nothing needs its last state, so it may be padded."""


class _Call(NamedTuple):
    inputs: Tensor
    """[B, T]: indices into the pass's tokens."""
    after: list[int]
    """For each row, the node whose state it begins with. Empty at the start of sequences."""
    ends: list[int]
    """The last node of each row. Empty if the rows are padded."""


class TreeRecurrence:
    """A `Recur` for a pass over some nodes of a tree.

    `known` has a snapshot for each parent of these nodes that is not among them. After the pass, `snapshots` has one
    for each of the nodes that are `wanted`.
    """

    def __init__(
        self,
        tree: PrefixTree,
        nodes: np.ndarray,
        device: torch.device,
        known: Mapping[int, Snapshot],
        wanted: Collection[int] = (),
    ) -> None:
        self.snapshots: dict[int, Snapshot] = {node: {} for node in wanted}
        self._known = dict(known)
        self._calls = []
        # A node that several stretches repeat takes its output from any one of them.
        output_of_node = np.empty(len(nodes), np.int64)
        outputs = 0
        for batch in _batches(_stretches(tree, nodes, set(wanted))):
            width = max(len(stretch.nodes) for stretch in batch)
            inputs = np.zeros((len(batch), width), np.int64)
            for row, stretch in enumerate(batch):
                indices = np.searchsorted(nodes, stretch.nodes)
                inputs[row, : len(indices)] = indices
                output_of_node[indices] = outputs + np.arange(len(indices))
                outputs += width
            after = [stretch.after for stretch in batch if stretch.after >= 0]
            ends = [int(stretch.nodes[-1]) for stretch in batch if stretch.level is not None]
            self._calls.append(_Call(upload(inputs, device), after, ends))
        self._output_of_node = upload(output_of_node, device)

    def __call__(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        states = {node: snapshot[mixer.layer] for node, snapshot in self._known.items()}
        outputs = []
        for inputs, after, ends in self._calls:
            rows = hidden.index_select(0, inputs.flatten()).unflatten(0, inputs.shape)
            output, state = mixer.run(rows, stack([states[node] for node in after]) if after else {})
            outputs.append(output.flatten(0, 1))
            if ends:
                states.update(zip(ends, unbind(state), strict=True))
        for node, snapshot in self.snapshots.items():
            snapshot[mixer.layer] = {name: tensor.clone() for name, tensor in states[node].items()}
        return torch.cat(outputs).index_select(0, self._output_of_node)


def _stretches(tree: PrefixTree, nodes: np.ndarray, wanted: set[int]) -> list[_Stretch]:
    """Cuts the nodes where the tree forks, and after each wanted one."""
    parents = tree.parents[nodes]
    children = np.bincount(parents + 1, minlength=len(tree) + 1)[nodes + 1]
    is_last = (children != 1) | np.isin(nodes, list(wanted))
    is_last[:-1] |= parents[1:] != nodes[:-1]
    leaves_before = np.concatenate([[0], np.cumsum(children == 0)])

    stretches = []
    # For the last node of a piece, the beginning that its children take over: no nodes, if they get its state.
    inherited: dict[int, _Stretch] = {}
    for piece in np.split(nodes, np.flatnonzero(is_last[:-1]) + 1):
        parent, last = int(tree.parents[piece[0]]), int(piece[-1])
        beginning = inherited.get(parent, _Stretch(piece[:0], parent, 0))
        assert beginning.level is not None
        stretch = beginning._replace(nodes=np.concatenate([beginning.nodes, piece]))
        first, end = np.searchsorted(nodes, [last, tree.end[last]])
        leaves = leaves_before[end] - leaves_before[first]
        if last in wanted or len(stretch.nodes) * (leaves - 1) >= _LEAST_SAVED_TOKENS:
            stretches.append(stretch)
            inherited[last] = _Stretch(piece[:0], last, beginning.level + 1)
        elif children[first]:
            inherited[last] = stretch
        else:
            stretches.append(stretch._replace(level=None))
    return stretches


def _batches(stretches: list[_Stretch]) -> Iterator[list[_Stretch]]:
    """The stretches of each call, in an order in which every state is ready before it is needed."""
    by_level = defaultdict(list)
    for stretch in stretches:
        by_level[stretch.level].append(stretch)
    leaves = by_level.pop(None, [])
    for level in sorted(by_level.keys() - {None}):  # type: ignore[type-var]
        yield from _exact_batches(by_level[level])
    yield from _padded_batches([stretch for stretch in leaves if stretch.after < 0])
    yield from _padded_batches([stretch for stretch in leaves if stretch.after >= 0])


def _exact_batches(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """Batches without padding, which would change the last state. Each has one length."""
    lengths = {len(stretch.nodes) for stretch in stretches}
    if len(lengths) > max(lengths).bit_length():  # Then cutting them at powers of two takes fewer calls.
        stretches = [piece for stretch in stretches for piece in _powers_of_two(stretch)]
    batches = defaultdict(list)
    for stretch in stretches:
        batches[len(stretch.nodes), stretch.after < 0].append(stretch)
    return [batches[key] for key in sorted(batches, reverse=True)]


def _powers_of_two(stretch: _Stretch) -> Iterator[_Stretch]:
    """The stretch in pieces whose lengths are powers of two, the longest first."""
    nodes, after, level = stretch
    while len(nodes):
        piece, nodes = np.split(nodes, [1 << (len(nodes).bit_length() - 1)])
        yield _Stretch(piece, after, level)
        after = int(piece[-1])


def _padded_batches(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """Batches of like lengths. Padding on the right reaches no real token."""
    batches: list[list[_Stretch]] = []
    width = tokens = 0
    for stretch in sorted(stretches, key=lambda stretch: -len(stretch.nodes)):
        tokens += len(stretch.nodes)
        if batches and width * (len(batches[-1]) + 1) <= (1 + _MOST_PADDING) * tokens + _LEAST_SAVED_TOKENS:
            batches[-1].append(stretch)
        else:
            batches.append([stretch])
            width = tokens = len(stretch.nodes)
    return batches
