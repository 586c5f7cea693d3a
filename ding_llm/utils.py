"""The RL helpers that TapeAgents' users know, under the same names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ding_llm.policies.masked import MAX_EXPONENT, masked_mean, masked_sum

__all__ = [
    "calculate_advantage",
    "calculate_reward_with_implicit_kl",
    "masked_mean",
    "masked_sum",
    "replace_dataset_column",
]


def calculate_advantage(row: Mapping[str, Any]) -> list[float]:
    """Each of the row's `rewards`, standardised by its `reward_mean` and `reward_std`. A NaN std counts as 0."""
    std = float(np.nan_to_num(row["reward_std"] or 0))
    return [float((reward - row["reward_mean"]) / (std + 1e-4)) for reward in row["rewards"]]


def calculate_reward_with_implicit_kl(row: Mapping[str, Any], reward_minus_kl_coef: float) -> float:
    """The row's `reward`, less a share of the k3 KL of its `old_logprobs` to its `ref_logprobs`, summed over tokens."""
    reference, old = (np.asarray(row[name], np.float64) for name in ("ref_logprobs", "old_logprobs"))
    if reference.shape != old.shape:
        raise ValueError(f"ref_logprobs {reference.shape} and old_logprobs {old.shape} must have the same shape.")
    log_ratio = np.minimum(reference - old, MAX_EXPONENT)
    return float(row["reward"] - reward_minus_kl_coef * (np.expm1(log_ratio) - log_ratio).sum())


def replace_dataset_column(dataset: Any, column_name: str, new_column: Sequence[Any]) -> Any:
    """A new `datasets.Dataset` that has this column last, whether or not the old one had it."""
    # Added before the old one goes: a dataset without columns forgets its length.
    temporary_name = "_" + max([column_name, *dataset.column_names], key=len)
    extended = dataset.add_column(temporary_name, new_column)
    kept = extended.remove_columns(column_name) if column_name in dataset.column_names else extended
    return kept.rename_column(temporary_name, column_name)
