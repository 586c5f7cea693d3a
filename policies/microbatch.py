"""Cuts a batch into passes through the model that fit a token budget."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.language_model import LanguageModel, PerToken, Row, Runner
from ding_llm.model.prefix_tree import sorted_with_overlap

DEFAULT_BUDGET = {"cpu": 640, "cuda": 4096}


class Microbatch(NamedTuple):
    shares: list[list[Row]]
    """Its rows: one list, or after `side_by_side` one for each rank that has work."""
    cells: tuple[Tensor, Tensor]
    """Row and column in the batch's [B, T] tensors of each action token."""
    tokens: int


class Splitter:
    """The rows of one batch. Those without an action token never reach the model.

    Each `rows_per_unit` adjacent rows stay together, also beyond the budget.
    """

    def __init__(self, batch: Mapping[str, Tensor], budget: int | None, rows_per_unit: int = 1) -> None:
        names = ("tokens", "start", "action_mask", "temperature")
        tokens, starts, masks, temperatures = (batch[name].cpu().numpy() for name in names)
        self._budget, self._rows_per_unit, self._shape = budget, rows_per_unit, masks.shape
        self._columns = [np.flatnonzero(mask) for mask in masks]
        self.rows = {
            index: Row(tokens[index, : start + columns[-1] + 1], start + columns, temperatures[index])
            for index, (start, columns) in enumerate(zip(starts, self._columns, strict=True))
            if len(columns)
        }

    def split(self, model: Runner, indices: Iterable[int]) -> Iterator[Microbatch]:
        by_unit = defaultdict(list)
        for index in indices:
            by_unit[index // self._rows_per_unit].append(index)
        units = list(by_unit.values())
        inputs = [[self.rows[index].inputs for index in unit] for unit in units]
        pack = _pack_shared if model.shares_prefixes else _pack_padded
        for places, tokens in pack(inputs, self._budget or DEFAULT_BUDGET[model.device.type]):
            chosen = [index for place in places for index in units[place]]
            columns = [self._columns[index] for index in chosen]
            cells = np.stack([np.repeat(chosen, list(map(len, columns))), np.concatenate(columns)])
            row, column = torch.as_tensor(cells, dtype=torch.int64, device=model.device)
            yield Microbatch([[self.rows[index] for index in chosen]], (row, column), tokens)

    def gather(self, model: Runner, per_token: PerToken, *extra: int) -> Tensor:
        """[B, T, *extra] of a function's first result at each action token of the whole batch, and 0 elsewhere."""
        result = torch.zeros((*self._shape, *extra), dtype=torch.float32, device=model.device)
        for part in side_by_side(list(self.split(model, self.rows)), model.ranks):
            result[part.cells] = model.run(per_token, part.shares)[0]
        return result

    def logprobs(self, model: Runner) -> Tensor:
        return self.gather(model, LanguageModel.logprobs)


def side_by_side(parts: Sequence[Microbatch], ranks: int) -> Sequence[Microbatch]:
    """Join micro-batches into passes with one for each rank. Like sizes go together, as the ranks keep step."""
    if ranks == 1:
        return parts
    parts, passes = sorted(parts, key=lambda part: -part.tokens), []
    for start in range(0, len(parts), ranks):
        shares, cells, tokens = zip(*parts[start : start + ranks], strict=True)
        row, column = map(torch.cat, zip(*cells, strict=True))
        passes.append(Microbatch([rows for (rows,) in shares], (row, column), sum(tokens)))
    return passes


def _pack_shared(units: list[list[np.ndarray]], budget: int) -> Iterator[tuple[list[int], int]]:
    """Sorted units, cut where the fewest shared tokens have to be computed again."""
    sizes = [sum(len(unit[at]) - shared for at, shared in sorted_with_overlap(unit)) for unit in units]
    order = sorted_with_overlap([unit[0] for unit in units])
    repeated = np.array([shared for _, shared in order], int)
    total = np.cumsum([0] + [sizes[place] - shared for place, shared in order])
    # cost[j]: the least waste for the first j units; begins[j]: where their last micro-batch then starts.
    cost, begins = np.zeros(len(order) + 1, int), np.zeros(len(order) + 1, int)
    for end in range(1, len(order) + 1):
        fits = total[end] - total[:end] + repeated[:end] <= budget
        fits[-1] = True  # A unit beyond the budget runs alone.
        options = np.where(fits, cost[:end] + repeated[:end] + 1, np.iinfo(int).max)
        begins[end], cost[end] = options.argmin(), options.min()
    end = len(order)
    while end:
        begin = begins[end]
        yield [place for place, _ in order[begin:end]], int(total[end] - total[begin] + repeated[begin])
        end = begin


def _pack_padded(units: list[list[np.ndarray]], budget: int) -> Iterator[tuple[list[int], int]]:
    """Longest first, so that rows of like length are padded together."""
    widths = [max(map(len, unit)) for unit in units]
    order = sorted(range(len(units)), key=lambda place: -widths[place])
    start, most_rows = 0, max(map(len, units), default=1)
    while start < len(order):
        width = widths[order[start]]
        places = order[start : start + max(budget // (width * most_rows), 1)]
        yield places, width * sum(len(units[place]) for place in places)
        start += len(places)
