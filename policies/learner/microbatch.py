"""Cuts a batch into passes through the model that fit a token budget."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ding_llm.data.batch import images_of
from ding_llm.errors import InputError
from ding_llm.model.kept_sets import KeptSets
from ding_llm.model.language_model import LanguageModel, PerToken, Runner
from ding_llm.model.rows import Row
from ding_llm.model.upload import upload

from .packing import Held, Part, pack_holding, pack_padded, pack_shared


class Microbatch(NamedTuple):
    shares: list[list[Row]]
    """Its rows: one list, or on several ranks one for each that has work."""
    cells: tuple[Tensor, Tensor]
    """Row and column in the batch's [B, T] tensors of each action token."""
    host_cells: np.ndarray
    """The same as an array [2, tokens], which can be read without waiting for a GPU."""


_Work: TypeAlias = Callable[[Microbatch], None]


class Splitter:
    """Cuts the rows of one batch into passes of the model's `microbatch_tokens`.

    Rows without an action token never reach the model. A unit is `rows_per_unit` adjacent rows, which stay together
    even beyond that budget.
    """

    def __init__(self, batch: Mapping[str, Tensor], rows_per_unit: int = 1) -> None:
        names = ("tokens", "start", "action_mask", "temperature")
        tokens, starts, masks, temperatures = (batch[name].cpu().numpy() for name in names)
        kept = [batch[name].cpu().numpy() for name in ("kept_counts", "kept_ids") if name in batch]
        self._rows_per_unit = rows_per_unit
        self._shape = masks.shape
        self._columns = [np.flatnonzero(mask) for mask in masks]
        self.rows: dict[int, Row] = {}
        for index, (start, columns, spans) in enumerate(zip(starts, self._columns, images_of(batch), strict=True)):
            if len(columns):
                end = start + columns[-1] + 1
                images = [span for span in spans if span.start < end]
                row = Row(tokens[index, :end], start + columns, temperatures[index], images)
                self.rows[index] = (
                    _with_kept_sets(row, masks[index], *(field[index] for field in kept)) if kept else row
                )

    def run(self, model: Runner, indices: Iterable[int], work: _Work) -> tuple[int, int]:
        """Call `work` on micro-batches of these rows. Returns their number, and the tokens that were computed."""
        by_unit = defaultdict(list)
        for index in indices:
            by_unit[index // self._rows_per_unit].append(index)
        units = list(by_unit.values())
        inputs = [[self.rows[index].inputs for index in unit] for unit in units]
        budget = model.microbatch_tokens
        if isinstance(model, LanguageModel) and model.shares_prefixes:
            # The token before an action is not held, as the loss needs its state.
            limits = [min(self.rows[index].actions[0] for index in unit) - 1 for unit in units]
            return self._run_holding(model, units, pack_holding(inputs, limits, budget), work)
        parts = list(_pack(model, inputs))
        if model.ranks > 1:  # Parts of like size run together, as the ranks wait for each other.
            parts.sort(key=lambda part: -part.tokens)
        for start in range(0, len(parts), model.ranks):
            work(self._microbatch(model, units, parts[start : start + model.ranks]))
        return len(parts), sum(part.tokens for part in parts)

    def one_pass(self, model: Runner) -> list[int]:
        """The rows of one micro-batch: as many as fit the budget, and at least one."""
        indices = list(self.rows)
        parts = _pack(model, [[row.inputs] for row in self.rows.values()])
        return [indices[unit] for unit in next(parts, Part([], 0)).places]

    @torch.no_grad()
    def gather(self, model: Runner, per_token: PerToken, *extra: int) -> Tensor:
        """[B, T, *extra] of a function's first result at each action token of the whole batch, and 0 elsewhere."""
        result = torch.zeros((*self._shape, *extra), dtype=torch.float32, device=model.device)

        def fill(microbatch: Microbatch) -> None:
            result[microbatch.cells] = model.run(per_token, microbatch.shares)[0]

        self.run(model, self.rows, fill)
        return result

    def logprobs(self, model: Runner) -> Tensor:
        return self.gather(model, LanguageModel.logprobs)

    def _run_holding(
        self, model: LanguageModel, units: list[list[int]], plan: Iterable[Part | Held], work: _Work
    ) -> tuple[int, int]:
        count = tokens = 0
        for item in plan:
            if isinstance(item, Held):
                with model.holding(item.prefix):
                    inner_count, inner_tokens = self._run_holding(model, units, item.plan, work)
                count += inner_count
                tokens += inner_tokens
            else:
                work(self._microbatch(model, units, [item]))
                count += 1
            tokens += item.tokens
        return count, tokens

    def _microbatch(self, model: Runner, units: list[list[int]], parts: Sequence[Part]) -> Microbatch:
        shares = [[index for unit in part.places for index in units[unit]] for part in parts]
        indices = [index for share in shares for index in share]
        columns = [self._columns[index] for index in indices]
        cells = np.stack([np.repeat(indices, list(map(len, columns))), np.concatenate(columns)])
        row, column = upload(cells, model.device)
        return Microbatch([[self.rows[index] for index in share] for share in shares], (row, column), cells)


def _with_kept_sets(row: Row, mask: np.ndarray, counts: np.ndarray, ids: np.ndarray) -> Row:
    """The row with the sets of its actions, from its part of a batch. The mask may have lost tokens since `collate`."""
    sets = KeptSets(counts, ids[: counts.sum()]).where(mask != 0)
    if np.count_nonzero(sets.ids == row.tokens[row.actions][sets.owners]) != np.count_nonzero(sets.counts):
        raise InputError("A token of the batch is not among its `kept_ids`. Edit tokens and sets before `collate`.")
    return row._replace(kept=sets)


def _pack(model: Runner, units: list[list[np.ndarray]]) -> Iterator[Part]:
    pack = pack_shared if model.shares_prefixes else pack_padded
    return pack(units, model.microbatch_tokens)
