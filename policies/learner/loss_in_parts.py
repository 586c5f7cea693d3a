"""A built-in loss on one micro-batch, at a cost that does not grow with the batch."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.upload import upload
from ding_llm.policies.masked import unread_metrics

from .joined_rows import FOR_MODELS, JoinedRows
from .microbatch import Microbatch
from .objective import Objective


class LossInParts:
    """Calls the loss on the units of episodes that a micro-batch has rows of, with the whole batch's denominators.

    `batch` has one row for each episode. `placeholders` are log-probs for an episode's rows in other micro-batches.
    """

    def __init__(
        self, objective: Objective, batch: Mapping[str, Tensor], episodes: JoinedRows | None, placeholders: Tensor
    ) -> None:
        self._objective = objective.for_parts_of(batch)
        self._fields = {name: values for name, values in batch.items() if name not in FOR_MODELS}
        self._episodes = episodes
        self._placeholders = episodes.join(placeholders) if episodes else placeholders

    def __call__(self, microbatch: Microbatch, logprob: Tensor, entropy: Tensor) -> Tensor:
        """A loss whose gradient by these values, one for each action token, is that of the whole batch's loss."""
        rows, columns = microbatch.host_cells
        if self._episodes:
            rows, columns = self._episodes.join_cells(rows, columns)
        part_rows = self._whole_units(rows)
        index = upload(part_rows, logprob.device)
        cells = tuple(upload(np.stack([np.searchsorted(part_rows, rows), columns]), logprob.device))

        part = {name: values[index] for name, values in self._fields.items()}
        logprob = self._placeholders[index].index_put(cells, logprob)
        entropy = torch.zeros_like(logprob).index_put(cells, entropy)
        with unread_metrics():
            loss, _ = self._objective(part, logprob, entropy, measured=part["action_mask"])
        return loss

    def _whole_units(self, rows: np.ndarray) -> np.ndarray:
        """These rows in order, each once, with the rest of their units. A pair's other row may have no action token."""
        size = self._objective.rows_per_unit
        first_rows = np.unique(rows // size) * size
        unit_rows: np.ndarray = (first_rows[:, None] + np.arange(size)).ravel()
        return unit_rows[unit_rows < len(self._placeholders)]
