"""Which sequences share a pass through the model, under a token budget. A unit's sequences always stay together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ding_llm.model.prefix_tree import sorted_with_overlap

# A held prefix takes a pass of its own, so it has to save this share of the budget.
_LEAST_SAVING = 1 / 8
_MOST_NESTED = 16


class Part(NamedTuple):
    """One pass."""

    places: list[int]
    """The indices of its units."""
    tokens: int


class Held(NamedTuple):
    """A prefix that is computed once for several passes."""

    prefix: np.ndarray
    tokens: int
    """How many of its tokens no outer prefix holds."""
    plan: list["Part | Held"]


def pack_holding(units: list[list[np.ndarray]], limits: Sequence[int], budget: int) -> list[Part | Held]:
    """As `pack_shared`, but a prefix that several passes would repeat is held: at most `limits` tokens of each unit.

    Held tokens count toward the budget, but leave a pass at least half of it.
    """
    prefixes = [unit[0][: min(limit, _common_length(unit))] for unit, limit in zip(units, limits, strict=True)]
    order = sorted_with_overlap(prefixes)
    overlaps = np.array([shared for _, shared in order], int)
    cumulative = np.cumsum([0] + [_distinct_tokens(units[place]) - shared for place, shared in order])

    def plan(first: int, last: int, held: int, depth: int) -> list[Part | Held]:
        """The passes for `order[first:last]`, whose first `held` tokens are held already."""
        room = max(budget - held, (budget + 1) // 2)
        spans = [(first, last)]
        result: list[Part | Held] = []
        loose: list[int] = []  # The units for which nothing more is held.
        while spans:
            start, end = spans.pop()
            places = [place for place, _ in order[start:end]]
            if len(places) < 2:
                loose += places
                continue
            size = cumulative[end] - cumulative[start] + overlaps[start] - held
            if size <= room:
                loose += places
                continue
            common = int(overlaps[start + 1 : end].min())
            gain = common - held
            repeats = min((size - gain - 1) // max(room - gain, 1), len(places) - 1)
            if gain and gain * repeats >= budget * _LEAST_SAVING and depth < _MOST_NESTED:
                result.append(Held(prefixes[places[0]][:common], gain, plan(start, end, common, depth + 1)))
            else:  # Too little is shared by all. Try the branches that follow it.
                cuts = (start + 1 + np.flatnonzero(overlaps[start + 1 : end] == common)).tolist()
                spans += zip([start, *cuts], [*cuts, end], strict=True)
        loose.sort()
        rest = pack_shared([[sequence[held:] for sequence in units[place]] for place in loose], room)
        return result + [Part([loose[index] for index in part.places], part.tokens) for part in rest]

    return plan(0, len(order), 0, 0)


def pack_shared(units: list[list[np.ndarray]], budget: int) -> Iterator[Part]:
    """Sort the units, and cut them into passes where the fewest shared tokens have to be computed again."""
    sizes = [_distinct_tokens(unit) for unit in units]
    order = sorted_with_overlap([unit[0] for unit in units])
    repeated = np.array([shared for _, shared in order], int)
    total = np.cumsum([0] + [sizes[place] - shared for place, shared in order])
    # cost[j]: the least waste for the first j units; begins[j]: where their last micro-batch then starts.
    cost = np.zeros(len(order) + 1)
    begins = np.zeros(len(order) + 1, int)
    first = 0  # The earliest unit from which a pass reaches `end` within the budget.
    for end in range(1, len(order) + 1):
        while first < end - 1 and total[end] - total[first] + repeated[first] > budget:
            first += 1
        # A unit beyond the budget runs alone.
        tokens = np.minimum(total[end] - total[first:end] + repeated[first:end], budget)
        # Among equal plans, the one with even passes, which needs the least memory.
        options = cost[first:end] + repeated[first:end] + 1 + (tokens / budget) ** 2 / 4
        begins[end] = first + options.argmin()
        cost[end] = options.min()
    end = len(order)
    while end:
        begin = begins[end]
        yield Part([place for place, _ in order[begin:end]], int(total[end] - total[begin] + repeated[begin]))
        end = begin


def pack_padded(units: list[list[np.ndarray]], budget: int) -> Iterator[Part]:
    """Pack the longest units first, so that rows of like length are padded together."""
    widths = [max(map(len, unit)) for unit in units]
    order = sorted(range(len(units)), key=lambda place: -widths[place])
    most_rows = max(map(len, units), default=1)
    start = 0
    while start < len(order):
        width = widths[order[start]]
        places = order[start : start + max(budget // (width * most_rows), 1)]
        yield Part(places, width * sum(len(units[place]) for place in places))
        start += len(places)


def _distinct_tokens(unit: list[np.ndarray]) -> int:
    return sum(len(unit[index]) - shared for index, shared in sorted_with_overlap(unit))


def _common_length(unit: list[np.ndarray]) -> int:
    return min((shared for _, shared in sorted_with_overlap(unit)[1:]), default=len(unit[0]))
