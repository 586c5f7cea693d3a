"""Tells which rollouts a step has trained on, for the log."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ding_llm.data import Experience
from ding_llm.framework import Context

from .metrics import as_list, is_number, to_number


def row_id(row: Experience) -> str:
    """A name for the row that also its copies have, such as the one that comes back from a buffer."""
    place = f"{row.group} {row.episode} {row.step} ".encode(errors="replace")
    return hashlib.blake2b(place + np.asarray(row.tokens, "<i4").tobytes(), digest_size=8).hexdigest()


def trained_rows(ctx: Context) -> dict[str, bool | None] | None:
    """By `row_id`, whether each row that this step took from the buffer moved the weights, or None if that is unknown.

    None in place of all if the chain has no `offpolicy_data_fetcher`, so that any row may have.
    """
    rows = getattr(ctx, "fetched", None)
    if rows is None:
        return None
    updates = as_list(ctx.train_output)
    were_made = set(map(_was_made, updates))
    if len(were_made) != 1:  # A trainer of the user's reports nothing, or only some of the updates were made.
        return dict.fromkeys(map(row_id, rows))
    skipped = sum(update.get("skipped_rows", 0) for update in updates)
    verdicts = _had_gradient(rows, skipped) if were_made == {True} else [False] * len(rows)
    return dict(zip(map(row_id, rows), verdicts, strict=True))


def _was_made(update: Mapping[str, Any]) -> bool:
    """The optimizer passes over a gradient that is not finite."""
    norm = update.get("grad_norm")
    return not is_number(norm) or math.isfinite(to_number(norm))


def _had_gradient(rows: Sequence[Experience], skipped: int) -> list[bool | None]:
    """The learner skips the rows whose advantages are all 0, unless a term such as the KL gives them a gradient."""
    verdicts: list[bool | None] = []
    for row in rows:
        if not skipped or not row.action_mask.any():
            verdicts.append(bool(row.action_mask.any()))
        elif row.advantages is None:  # The policy has computed them, and does not say whose were 0.
            verdicts.append(None)
        else:
            verdicts.append(bool(row.advantages[row.action_mask].any()))
    if verdicts.count(False) > skipped > 0:  # Some of those had a gradient all the same.
        return [verdict or None for verdict in verdicts]
    return verdicts
