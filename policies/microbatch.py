"""Cuts a batch into passes through the model that fit a token budget."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.language_model import LanguageModel, Row
from ding_llm.model.prefix_tree import sorted_with_overlap

_DEFAULT_BUDGET = {"cpu": 640, "cuda": 4096}


class Microbatch(NamedTuple):
    rows: list[Row]
    cells: tuple[Tensor, Tensor]
    """Row and column in the batch's [B, T] tensors of each action token."""
    tokens: int


class Splitter:
    """The rows of one batch. Those without an action token never reach the model."""

    def __init__(self, batch: Mapping[str, Tensor], budget: int | None) -> None:
        names = ("tokens", "start", "action_mask", "temperature")
        tokens, starts, masks, temperatures = (batch[name].cpu().numpy() for name in names)
        self._budget = budget
        self._columns = [np.flatnonzero(mask) for mask in masks]
        self.rows = {
            index: Row(tokens[index, : start + columns[-1] + 1], start + columns, temperatures[index])
            for index, (start, columns) in enumerate(zip(starts, self._columns, strict=True))
            if len(columns)
        }

    def split(self, model: LanguageModel, indices: Iterable[int]) -> Iterator[Microbatch]:
        indices = list(indices)
        inputs = [self.rows[index].inputs for index in indices]
        pack = _pack_shared if model.shares_prefixes else _pack_padded
        for places, tokens in pack(inputs, self._budget or _DEFAULT_BUDGET[model.device.type]):
            chosen = [indices[place] for place in places]
            columns = [self._columns[index] for index in chosen]
            cells = model.tensor(np.repeat(chosen, list(map(len, columns)))), model.tensor(np.concatenate(columns))
            yield Microbatch([self.rows[index] for index in chosen], cells, tokens)


@torch.no_grad()
def score_batch(model: LanguageModel, splitter: Splitter, like: Tensor) -> Tensor:
    """The log-probs [B, T] of a whole batch, without gradient."""
    logprob = torch.zeros_like(like, dtype=torch.float32)
    for part in splitter.split(model, splitter.rows):
        logprob[part.cells] = model.logprobs(part.rows)[0]
    return logprob


def _pack_shared(inputs: list[np.ndarray], budget: int) -> Iterator[tuple[list[int], int]]:
    """Sorted rows, cut where the fewest shared tokens have to be computed again."""
    order = sorted_with_overlap(inputs)
    repeated = np.array([shared for _, shared in order], int)
    total = np.cumsum([0] + [len(inputs[place]) - shared for place, shared in order])
    # cost[j]: the least waste for the first j rows; begins[j]: where their last micro-batch then starts.
    cost, begins = np.zeros(len(order) + 1, int), np.zeros(len(order) + 1, int)
    for end in range(1, len(order) + 1):
        fits = total[end] - total[:end] + repeated[:end] <= budget
        fits[-1] = True  # A row beyond the budget runs alone.
        options = np.where(fits, cost[:end] + repeated[:end] + 1, np.iinfo(int).max)
        begins[end], cost[end] = options.argmin(), options.min()
    end = len(order)
    while end:
        begin = begins[end]
        yield [place for place, _ in order[begin:end]], int(total[end] - total[begin] + repeated[begin])
        end = begin


def _pack_padded(inputs: list[np.ndarray], budget: int) -> Iterator[tuple[list[int], int]]:
    """Longest first, so that rows of like length are padded together."""
    order = sorted(range(len(inputs)), key=lambda place: -len(inputs[place]))
    start = 0
    while start < len(order):
        width = len(inputs[order[start]])
        places = order[start : start + max(budget // width, 1)]
        yield places, width * len(places)
        start += len(places)
