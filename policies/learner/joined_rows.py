"""A padded batch with one row for each episode, which is how losses and advantage functions see it."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from ding_llm.errors import InputError

FOR_MODELS = {"images", "kept_ids"}
"""The fields that only the models read."""


def has_split_episodes(batch: Mapping[str, Tensor]) -> bool:
    return "continued" in batch and bool(batch["continued"].any())


def unit_of_each_row(batch: Mapping[str, Tensor], episodes_per_unit: int) -> np.ndarray:
    """For each row, the number of its unit of so many adjacent episodes."""
    is_last = ~batch["continued"].bool().cpu().numpy() if "continued" in batch else np.ones(len(batch["start"]), bool)
    units: np.ndarray = (np.cumsum(is_last) - is_last) // episodes_per_unit
    return units


class JoinedRows:
    """Lays the responses of each episode's rows end to end. An episode of one row keeps its columns.

    One masked column stands between two rows, as an observation does between two replies in one row.
    """

    def __init__(self, batch: Mapping[str, Tensor]) -> None:
        mask = batch["action_mask"].bool().cpu().numpy()
        if batch["continued"][-1]:
            raise InputError("The batch's last row is `continued`. Keep or drop the rows of an episode together.")
        episode_of_row = unit_of_each_row(batch, 1)
        first_rows = np.flatnonzero(np.diff(episode_of_row, prepend=-1))
        rows, columns = np.nonzero(mask)
        widths = np.zeros(len(mask), int)
        np.maximum.at(widths, rows, columns + 2)  # To the last action, and the masked column.
        offsets = np.cumsum(widths) - widths
        offsets -= offsets[first_rows][episode_of_row]
        self._episode_of_row = episode_of_row
        self._offsets = offsets
        episodes, joined_columns = self.join_cells(rows, columns)

        on_device = batch["start"].new_tensor
        self._shape = mask.shape
        self._cells = (on_device(rows), on_device(columns))
        self._joined_shape = (len(first_rows), int(joined_columns.max(initial=-1)) + 1)
        self._joined_cells = (on_device(episodes), on_device(joined_columns))
        self._first_rows = on_device(first_rows)
        self._last_rows = on_device(np.append(first_rows[1:], len(mask)) - 1)

    def join_batch(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """All fields but `FOR_MODELS`. The action in column t of episode i is still `tokens[i, start[i] + t]`."""
        joined = {name: self.join(values) for name, values in batch.items() if name not in FOR_MODELS}
        rows, columns = self._cells
        episodes, joined_columns = self._joined_cells
        start = batch["start"][self._first_rows]
        tokens = pad(batch["tokens"][self._first_rows], (0, self._joined_shape[1]))
        tokens[episodes, start[episodes] + joined_columns] = batch["tokens"][rows, batch["start"][rows] + columns]
        return joined | {"tokens": tokens, "start": start}

    def join(self, values: Tensor) -> Tensor:
        """A field with one row for each episode. Of a field with one value per row, the last row's counts."""
        if values.shape[:2] != self._shape:
            return values[self._last_rows]
        joined = values.new_zeros(*self._joined_shape, *values.shape[2:])
        return joined.index_put(self._joined_cells, values[self._cells])

    def join_cells(self, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The row and column that `join` gives to each of these action tokens."""
        return self._episode_of_row[rows], self._offsets[rows] + columns

    def split(self, values: Tensor) -> Tensor:
        """The inverse of `join`, for a per-token field."""
        return values.new_zeros(self._shape).index_put(self._cells, values[self._joined_cells])
