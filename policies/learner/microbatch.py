"""Cuts a batch into passes through the model that fit a token budget."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.language_model import LanguageModel, PerToken, Row, Runner
from ding_llm.model.upload import upload

from .packing import Held, Part, pack_holding, pack_padded, pack_shared


class Microbatch(NamedTuple):
    shares: list[list[Row]]
    """Its rows: one list, or on several ranks one for each that has work."""
    cells: tuple[Tensor, Tensor]
    """Row and column in the batch's [B, T] tensors of each action token."""


_Work: TypeAlias = Callable[[Microbatch], None]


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

    def run(self, model: Runner, indices: Iterable[int], work: _Work) -> tuple[int, int]:
        """Call `work` on micro-batches of these rows. Returns their number, and the tokens that were computed."""
        by_unit = defaultdict(list)
        for index in indices:
            by_unit[index // self._rows_per_unit].append(index)
        units = list(by_unit.values())
        inputs = [[self.rows[index].inputs for index in unit] for unit in units]
        budget = self._tokens(model)
        if isinstance(model, LanguageModel) and model.shares_prefixes:
            # The token before an action is not held, as the loss needs its state.
            limits = [min(self.rows[index].actions[0] for index in unit) - 1 for unit in units]
            return self._run_holding(model, units, pack_holding(inputs, limits, budget), work)
        parts = list((pack_shared if model.shares_prefixes else pack_padded)(inputs, budget))
        if model.ranks > 1:  # Like sizes go together, as the ranks keep step.
            parts.sort(key=lambda part: -part.tokens)
        for start in range(0, len(parts), model.ranks):
            work(self._microbatch(model, units, parts[start : start + model.ranks]))
        return len(parts), sum(part.tokens for part in parts)

    def one_pass(self, model: Runner) -> list[int]:
        """As many rows as fit the budget, and at least one."""
        indices, pack = list(self.rows), pack_shared if model.shares_prefixes else pack_padded
        parts = pack([[row.inputs] for row in self.rows.values()], self._tokens(model))
        return [indices[place] for place in next(parts, Part([], 0)).places]

    @torch.no_grad()
    def gather(self, model: Runner, per_token: PerToken, *extra: int) -> Tensor:
        """[B, T, *extra] of a function's first result at each action token of the whole batch, and 0 elsewhere."""
        result = torch.zeros((*self._shape, *extra), dtype=torch.float32, device=model.device)

        def fill(part: Microbatch) -> None:
            result[part.cells] = model.run(per_token, part.shares)[0]

        self.run(model, self.rows, fill)
        return result

    def logprobs(self, model: Runner) -> Tensor:
        return self.gather(model, LanguageModel.logprobs)

    def _tokens(self, model: Runner) -> int:
        return self._budget or model.microbatch_tokens

    def _run_holding(
        self, model: LanguageModel, units: list[list[int]], plan: Iterable[Part | Held], work: _Work
    ) -> tuple[int, int]:
        count = tokens = 0
        for each in plan:
            if isinstance(each, Held):
                with model.holding(each.prefix):
                    inner, computed = self._run_holding(model, units, each.plan, work)
                count, tokens = count + inner, tokens + computed
            else:
                work(self._microbatch(model, units, [each]))
                count += 1
            tokens += each.tokens
        return count, tokens

    def _microbatch(self, model: Runner, units: list[list[int]], parts: Sequence[Part]) -> Microbatch:
        shares = [[index for place in part.places for index in units[place]] for part in parts]
        chosen = [index for share in shares for index in share]
        columns = [self._columns[index] for index in chosen]
        row, column = upload(
            np.stack([np.repeat(chosen, list(map(len, columns))), np.concatenate(columns)]), model.device
        )
        return Microbatch([[self.rows[index] for index in share] for share in shares], (row, column))
