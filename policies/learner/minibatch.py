"""Cuts a batch into the parts that each get an optimizer step."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from .joined_rows import unit_of_each_row


def split_into_minibatches(
    batch: Mapping[str, Tensor], count: int, rows_per_unit: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """The rows of each part. Groups stay whole, so there may be fewer parts; expert rows are dealt out evenly."""
    groups = batch["group"].cpu().numpy()
    units = unit_of_each_row(batch, rows_per_unit)
    groups = groups[np.searchsorted(units, units)]  # A unit goes with its first row.
    expert = batch["expert_mask"].cpu().numpy() if "expert_mask" in batch else np.zeros(len(groups), bool)
    own_groups = np.unique(groups[~expert])
    expert_groups = np.setdiff1d(groups, own_groups)
    order = np.concatenate([rng.permutation(own_groups), rng.permutation(expert_groups)])
    count = max(min(count, len(own_groups) or len(expert_groups)), 1)
    return [np.flatnonzero(np.isin(groups, order[first::count])) for first in range(count)]
