"""Token sequences merged so that every shared prefix appears once."""

from collections.abc import Iterator, Sequence

import numpy as np


class PrefixTree:
    """The distinct prefixes of some sequences, one node per token, in depth-first order.

    `tokens`, `positions` and `parents` have a value for each node, and `end` has the first node after its subtree.
    So node j is node i or one of its ancestors exactly if `j <= i < end[j]`.
    """

    def __init__(self, sequences: Sequence[np.ndarray]) -> None:
        self.paths = [np.empty(0, np.int64)] * len(sequences)
        """For each sequence, the node of each of its tokens."""
        order = sorted_with_overlap(sequences)
        size = sum(len(sequences[index]) - shared for index, shared in order)
        self.tokens, self.positions, self.parents, self.end = np.empty((4, size), np.int64)
        path = np.empty(0, np.int64)
        used = 0
        for index, shared in order:
            sequence = sequences[index]
            new = np.arange(used, used + len(sequence) - shared)
            self.paths[index] = path = np.concatenate([path[:shared], new])
            used += len(new)
            self.tokens[new] = sequence[shared:]
            self.positions[new] = np.arange(shared, len(sequence))
            self.parents[new] = np.concatenate([[-1], path])[shared:-1]
            self.end[path] = used

    def __len__(self) -> int:
        return len(self.tokens)

    def chunks(self, nodes: np.ndarray, size: int) -> Iterator[np.ndarray]:
        """Cuts nodes into chunks of about this size, each of which holds its images whole."""
        image_nodes = np.flatnonzero(self.tokens[nodes] < 0)
        marks = self.tokens[nodes[image_nodes]]
        start = 0
        while start < len(nodes):
            stop = start + size
            following = np.searchsorted(image_nodes, stop)
            # An image may have text between its tiles, so the chunk goes on for as long as the mark stays the same.
            while following < len(marks) and following and marks[following] == marks[following - 1]:
                stop = image_nodes[following] + 1
                following += 1
            yield nodes[start:stop]
            start = stop

    def image_ends(self) -> np.ndarray:
        """For each node, the first node after it that is not of the same image. For text, that is the next one."""
        nodes = np.arange(len(self))
        continues = (self.tokens[1:] < 0) & (self.tokens[1:] == self.tokens[:-1]) & (self.parents[1:] == nodes[:-1])
        ends = np.append(nodes[1:][~continues], len(self))
        return ends[np.searchsorted(ends, nodes, side="right")]


def sorted_with_overlap(sequences: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """Indices in lexicographic order, each with the length of the prefix that it shares with the one before."""
    # Big-endian bytes sort as the numbers do, and compare far faster than lists.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].astype(">u8").tobytes())
    result = []
    previous = np.empty(0, np.int64)
    for index in order:
        sequence = sequences[index]
        common = min(len(sequence), len(previous))
        differing = np.flatnonzero(sequence[:common] != previous[:common])
        result.append((index, int(differing[0]) if len(differing) else common))
        previous = sequence
    return result
