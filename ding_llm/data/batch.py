"""Experiences as one tree of tensors."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from .episodes import split_episodes
from .experience import Experience, is_group

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # treetensor's import warns of torch and numpy names that it uses.
    import treetensor.torch as ttorch
    from treevalue.tree.common import create_storage

# Experience attribute: its name in a batch, its type, its value off the mask, and that in a row which lacks it.
_PER_TOKEN = {
    "logprobs": ("sampler_logprob", np.float32, 0, np.nan),
    "versions": ("version", np.int64, -1, -1),
    "advantages": ("advantages", np.float32, 0, np.nan),
}


def collate(experiences: Sequence[Experience], step: int | None = None) -> Any:
    """A treetensor with one row per experience.

    `tokens` [B, L] is padded on the right. The per-token fields are [B, T] and cover the response only: column t
    of row i belongs to `tokens[i, start[i] + t]`. A field that no experience has is left out; where only some
    lack it, they hold NaN. `step` is how many steps the run has made, which schedules follow.
    """
    masks = [each.per_token("action_mask").astype(bool) for each in experiences]
    spans = [slice(at[0], at[-1] + 1) if len(at) else slice(0, 0) for at in map(np.flatnonzero, masks)]
    groups: dict[int | str, int] = {}
    fields = {
        "tokens": _pad([each.tokens for each in experiences], np.int64, 0),
        "start": np.array([span.start for span in spans], np.int64),
        "action_mask": _pad([mask[span] for mask, span in zip(masks, spans, strict=True)], np.float32, 0),
        "reward": np.array([each.reward if each.scored else np.nan for each in experiences], np.float32),
        "temperature": np.array([each.temperature or np.nan for each in experiences], np.float64),
        "group": np.array([groups.setdefault(each.group, len(groups)) for each in experiences], np.int64),
    }
    if step is not None:
        fields["step"] = np.full(len(experiences), step, np.int64)
    for attribute, (name, dtype, blank, unknown) in _PER_TOKEN.items():
        if not experiences or any(getattr(each, attribute) is not None for each in experiences):
            rows = [
                np.where(mask, unknown if getattr(each, attribute) is None else each.per_token(attribute), blank)[span]
                for each, mask, span in zip(experiences, masks, spans, strict=True)
            ]
            fields[name] = _pad(rows, dtype, blank)
    if any(each.turns for each in experiences):
        fields["step_rewards"] = _extra("step_rewards", list(map(_step_rewards, experiences)), masks, spans)
        fields["continued"] = np.array([each.continued for each in experiences])
        split_episodes(experiences)  # The learner relies on the order that this checks.
    for name in dict.fromkeys(name for each in experiences for name in each.extras):
        if name in fields:
            raise ValueError(f"A batch already has a field {name!r}. Give the extra another name.")
        fields[name] = _extra(name, [each.extras.get(name) for each in experiences], masks, spans)
    return to_tree({name: torch.from_numpy(array) for name, array in fields.items()})


def as_batch(items: list[Any], step: int) -> Any:
    """One batch, if the items are groups of experiences; anything else as it is."""
    if not items or not all(map(is_group, items)):
        return items
    batch = collate([each for group in items for each in group], step)
    # Two items may have one id: they were written at different times, or by different runs.
    batch.group = torch.from_numpy(np.repeat(np.arange(len(items)), list(map(len, items))))
    return batch


def concatenate(first: Any, second: Any) -> Any:
    """The rows of two batches, whose groups stay apart. A field that only one has is unknown in the other's rows."""
    parts = [dict(first.items()), dict(second.items())]
    parts[1]["group"] = parts[1]["group"] + len(parts[0]["group"])
    joined = {}
    for name, like in (parts[1] | parts[0]).items():
        blank = -1 if name == "version" else 0
        unknown = torch.nan if like.is_floating_point() else blank
        pieces = []
        for part in parts:
            filler = part["action_mask"] if like.ndim > 1 else torch.ones_like(part["start"])
            pieces.append(part[name] if name in part else torch.where(filler.bool(), unknown, blank).to(like))
        width = max(each.shape[-1] for each in pieces)
        padded = [pad(each, (0, width - each.shape[1]), value=blank) if like.ndim > 1 else each for each in pieces]
        joined[name] = torch.cat(padded)
    return to_tree(joined)


def _step_rewards(experience: Experience) -> np.ndarray:
    rewards = np.zeros(len(experience.tokens))
    for turn in experience.turns:
        rewards[turn["end"] - 1] = turn["reward"] or 0
    return rewards


def _extra(name: str, values: list[Any], masks: list[np.ndarray], spans: list[slice]) -> np.ndarray:
    given = [each for each in values if each is not None]
    if given and all(isinstance(each, bool | np.bool_) for each in given):
        return np.array([bool(each) for each in values])
    values = [np.nan if each is None else each for each in values]
    if not any(map(np.ndim, given)):
        return np.array(values, np.float32)
    for value, mask in zip(values, masks, strict=True):
        if np.shape(value) not in ((), mask.shape):
            raise ValueError(f"The extra {name!r} needs a value for each of {len(mask)} tokens, not {np.shape(value)}.")
    return _pad(
        [np.where(mask, value, 0)[span] for value, mask, span in zip(values, masks, spans, strict=True)], np.float32, 0
    )


def to_tree(tensors: Mapping[str, torch.Tensor]) -> Any:
    # Building from a dict would call repr() on every tensor.
    return ttorch.Tensor(create_storage(dict(tensors)))


def _pad(rows: Sequence[np.ndarray], dtype: Any, blank: int) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows), default=0)), blank, dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
