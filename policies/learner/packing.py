"""Which sequences share a pass through the model, under a token budget. A unit's sequences always stay together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ding_llm.model.prefix_tree import sorted_with_overlap

# A held prefix takes a pass of its own, so it has to save this share of the budget.
_LEAST_SAVING = 1 / 8
_MOST_NESTED = 16


class Part(NamedTuple):
    places: list[int]
    """Its units."""
    tokens: int


class Held(NamedTuple):
    """A prefix that is computed once for several passes."""

    prefix: np.ndarray
    tokens: int
    """Those that no outer prefix holds."""
    plan: list["Part | Held"]


def pack_holding(units: list[list[np.ndarray]], limits: Sequence[int], budget: int) -> list[Part | Held]:
    """As `pack_shared`, but a prefix that several passes would repeat is held: at most `limits` tokens of each unit.

    Held tokens count toward the budget, but leave a pass at least half of it.
    """
    stems = [unit[0][: min(limit, _common(unit))] for unit, limit in zip(units, limits, strict=True)]
    order = sorted_with_overlap(stems)
    overlaps = np.array([shared for _, shared in order], int)
    sizes = np.cumsum([0] + [_distinct(units[place]) - shared for place, shared in order])

    def plan(first: int, last: int, held: int, depth: int) -> list[Part | Held]:
        room, spans = max(budget - held, (budget + 1) // 2), [(first, last)]
        result: list[Part | Held] = []
        loose: list[int] = []
        while spans:
            start, end = spans.pop()
            places = [place for place, _ in order[start:end]]
            if len(places) < 2 or (size := sizes[end] - sizes[start] + overlaps[start] - held) <= room:
                loose += places
                continue
            common = int(overlaps[start + 1 : end].min())
            gain = common - held
            repeats = min((size - gain - 1) // max(room - gain, 1), len(places) - 1)
            if gain and gain * repeats >= budget * _LEAST_SAVING and depth < _MOST_NESTED:
                result.append(Held(stems[places[0]][:common], gain, plan(start, end, common, depth + 1)))
            else:
                cuts = (start + 1 + np.flatnonzero(overlaps[start + 1 : end] == common)).tolist()
                spans += zip([start, *cuts], [*cuts, end], strict=True)
        loose.sort()
        rest = pack_shared([[each[held:] for each in units[place]] for place in loose], room)
        return result + [Part([loose[at] for at in part.places], part.tokens) for part in rest]

    return plan(0, len(order), 0, 0)


def pack_shared(units: list[list[np.ndarray]], budget: int) -> Iterator[Part]:
    """Sorted units, cut where the fewest shared tokens have to be computed again."""
    sizes = [_distinct(unit) for unit in units]
    order = sorted_with_overlap([unit[0] for unit in units])
    repeated = np.array([shared for _, shared in order], int)
    total = np.cumsum([0] + [sizes[place] - shared for place, shared in order])
    # cost[j]: the least waste for the first j units; begins[j]: where their last micro-batch then starts.
    cost, begins = np.zeros(len(order) + 1), np.zeros(len(order) + 1, int)
    for end in range(1, len(order) + 1):
        tokens = total[end] - total[:end] + repeated[:end]
        tokens[-1] = min(tokens[-1], budget)  # A unit beyond the budget runs alone.
        # Among equal plans, the one with even passes, which needs the least memory.
        options = np.where(tokens <= budget, cost[:end] + repeated[:end] + 1 + (tokens / budget) ** 2 / 4, np.inf)
        begins[end], cost[end] = options.argmin(), options.min()
    end = len(order)
    while end:
        begin = begins[end]
        yield Part([place for place, _ in order[begin:end]], int(total[end] - total[begin] + repeated[begin]))
        end = begin


def pack_padded(units: list[list[np.ndarray]], budget: int) -> Iterator[Part]:
    """Longest first, so that rows of like length are padded together."""
    widths = [max(map(len, unit)) for unit in units]
    order = sorted(range(len(units)), key=lambda place: -widths[place])
    start, most_rows = 0, max(map(len, units), default=1)
    while start < len(order):
        width = widths[order[start]]
        places = order[start : start + max(budget // (width * most_rows), 1)]
        yield Part(places, width * sum(len(units[place]) for place in places))
        start += len(places)


def _distinct(unit: list[np.ndarray]) -> int:
    return sum(len(unit[at]) - shared for at, shared in sorted_with_overlap(unit))


def _common(unit: list[np.ndarray]) -> int:
    return min((shared for _, shared in sorted_with_overlap(unit)[1:]), default=len(unit[0]))
