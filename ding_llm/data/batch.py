"""Experiences as one tree of tensors."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.nn.functional import pad

from .episodes import split_episodes
from .experience import Experience, is_group
from .images import ImageSpan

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
_PART = "reward_parts/"


class RowImages:
    """A batch's field `images`, with each row's spans. It is the only field that is no tensor.

    It has as much of a tensor's interface as code needs that moves a batch or picks rows of it, field by field.
    """

    ndim = 1

    def __init__(self, rows: Iterable[Sequence[ImageSpan]]) -> None:
        self.rows = [tuple(spans) for spans in rows]
        self.shape = torch.Size([len(self.rows)])

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        return f"RowImages({sum(map(len, self.rows))} images in {len(self)} rows)"

    def __getitem__(self, index: Any) -> Any:
        """One row's spans, or the rows that this index would pick of a tensor."""
        picked = torch.arange(len(self))[index.cpu() if isinstance(index, torch.Tensor) else index].tolist()
        return self.rows[picked] if isinstance(picked, int) else RowImages(self.rows[row] for row in picked)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Images stay on the host, and never change."""
        return self

    cpu = cuda = clone = detach = to

    def is_floating_point(self) -> bool:
        return False


def collate(experiences: Sequence[Experience], step: int | None = None) -> Any:
    """A treetensor with one row per experience.

    `tokens` [B, L] is padded on the right. The per-token fields are [B, T] and cover the response only: column t
    of row i belongs to `tokens[i, start[i] + t]`. A field that no experience has is left out; where only some
    lack it, they hold NaN. `step` is how many steps the run has made, which schedules follow.

    `kept_ids` has each row's sets end to end, in the sizes of `kept_counts` [B, T], and is padded on the right.
    """
    masks = [row.per_token("action_mask").astype(bool) for row in experiences]
    spans = [_response_span(mask) for mask in masks]
    groups: dict[int | str, int] = {}
    fields = {
        "tokens": _pad([row.tokens for row in experiences], np.int64, 0),
        "start": np.array([span.start for span in spans], np.int64),
        "action_mask": _pad([mask[span] for mask, span in zip(masks, spans, strict=True)], np.float32, 0),
        "reward": np.array([row.reward if row.scored else np.nan for row in experiences], np.float32),
        "temperature": np.array([row.temperature or np.nan for row in experiences], np.float64),
        "group": np.array([groups.setdefault(row.group, len(groups)) for row in experiences], np.int64),
    }
    if step is not None:
        fields["step"] = np.full(len(experiences), step, np.int64)
    for attribute, (name, dtype, blank, unknown) in _PER_TOKEN.items():
        if not experiences or any(getattr(row, attribute) is not None for row in experiences):
            values = [
                np.where(mask, unknown if getattr(row, attribute) is None else row.per_token(attribute), blank)[span]
                for row, mask, span in zip(experiences, masks, spans, strict=True)
            ]
            fields[name] = _pad(values, dtype, blank)
    if any(row.kept_counts is not None for row in experiences):
        counts, ids = zip(*map(_kept_sets, experiences, masks, spans), strict=True)
        fields["kept_counts"], fields["kept_ids"] = _pad(counts, np.int32, 0), _pad(ids, np.int32, 0)
    if any(row.turns for row in experiences):
        fields["step_rewards"] = _extra("step_rewards", list(map(_step_rewards, experiences)), masks, spans)
    if any(row.turns or row.continued for row in experiences):
        fields["continued"] = np.array([row.continued for row in experiences])
        split_episodes(experiences)  # The learner relies on the order that this checks.
    if any("reward_parts" in row.info for row in experiences):
        parts = [row.reward_parts for row in experiences]
        for name in dict.fromkeys(name for own in parts for name in own):
            fields[_PART + name] = np.array([own.get(name, np.nan) for own in parts], np.float32)
    images = {"images": RowImages(row.images for row in experiences)} if any(row.images for row in experiences) else {}
    for name in dict.fromkeys(name for row in experiences for name in row.extras):
        if name in fields or name in images:
            raise ValueError(f"A batch already has a field {name!r}. Give the extra another name.")
        fields[name] = _extra(name, [row.extras.get(name) for row in experiences], masks, spans)
    return to_tree({name: torch.from_numpy(array) for name, array in fields.items()} | images)


def as_batch(items: list[Any], step: int) -> Any:
    """One batch, if the items are groups of experiences; anything else as it is."""
    if not items or not all(map(is_group, items)):
        return items
    batch = collate([row for group in items for row in group], step)
    # Two items may have one id: they were written at different times, or by different runs.
    batch.group = torch.from_numpy(np.repeat(np.arange(len(items)), list(map(len, items))))
    return batch


def concatenate(first: Any, second: Any) -> Any:
    """The rows of two batches, whose groups stay apart. A field that only one has is unknown in the other's rows."""
    parts = [dict(first.items()), dict(second.items())]
    parts[1]["group"] = parts[1]["group"] + len(parts[0]["group"])
    joined: dict[str, Any] = {}
    for name, example in (parts[1] | parts[0]).items():
        if isinstance(example, RowImages):
            joined[name] = RowImages(images_of(parts[0]) + images_of(parts[1]))
            continue
        blank = -1 if name == "version" else 0
        unknown = torch.nan if example.is_floating_point() else blank
        pieces = []
        for part in parts:
            filler = part["action_mask"] if example.ndim > 1 else torch.ones_like(part["start"])
            pieces.append(part[name] if name in part else torch.where(filler.bool(), unknown, blank).to(example))
        if example.ndim > 1:
            width = max(piece.shape[1] for piece in pieces)
            pieces = [pad(piece, (0, width - piece.shape[1]), value=blank) for piece in pieces]
        joined[name] = torch.cat(pieces)
    return to_tree(joined)


def images_of(batch: Mapping[str, Any]) -> list[tuple[ImageSpan, ...]]:
    """Each row's images."""
    images = dict(batch.items()).get("images")
    return images.rows if isinstance(images, RowImages) else [()] * len(batch["start"])


def reward_parts_of(batch: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The rows' `Experience.reward_parts`, each as [B], with NaN where a row lacks that part."""
    parts = {name.removeprefix(_PART): values for name, values in batch.items() if name.startswith(_PART)}
    return parts or {"reward": batch["reward"]}


def _response_span(mask: np.ndarray) -> slice:
    """From the first action to the last."""
    actions = np.flatnonzero(mask)
    return slice(actions[0], actions[-1] + 1) if len(actions) else slice(0, 0)


def _kept_sets(experience: Experience, mask: np.ndarray, span: slice) -> tuple[np.ndarray, np.ndarray]:
    """The size of each action's set, over the span of the response, and those sets' ids."""
    experience.check_kept()
    if experience.kept_counts is None or experience.kept_ids is None:
        return np.zeros(span.stop - span.start, np.int32), np.zeros(0, np.int32)
    return (experience.kept_counts * mask)[span], experience.kept_ids[np.repeat(mask, experience.kept_counts)]


def _step_rewards(experience: Experience) -> np.ndarray:
    """Each turn's reward, at its last token."""
    rewards = np.zeros(len(experience.tokens))
    for turn in experience.turns:
        rewards[turn["end"] - 1] = turn["reward"] or 0
    return rewards


def _extra(name: str, values: list[Any], masks: list[np.ndarray], spans: list[slice]) -> np.ndarray:
    """One of `Experience.extras` as a field: a flag or a number for each row, or a value for each token."""
    given = [value for value in values if value is not None]
    if given and all(isinstance(value, bool | np.bool_) for value in given):
        return np.array([bool(value) for value in values])
    values = [np.nan if value is None else value for value in values]
    if not any(map(np.ndim, given)):
        return np.array(values, np.float32)
    for value, mask in zip(values, masks, strict=True):
        if np.shape(value) not in ((), mask.shape):
            raise ValueError(f"The extra {name!r} needs a value for each of {len(mask)} tokens, not {np.shape(value)}.")
    return _pad(
        [np.where(mask, value, 0)[span] for value, mask, span in zip(values, masks, spans, strict=True)], np.float32, 0
    )


def to_tree(tensors: Mapping[str, torch.Tensor | RowImages]) -> Any:
    """A treetensor of these tensors. It is built from a storage, as from a dict it would call repr() on each."""
    return ttorch.Tensor(create_storage(dict(tensors)))


def _pad(rows: Sequence[np.ndarray], dtype: Any, blank: int) -> np.ndarray:
    padded = np.full((len(rows), max(map(len, rows), default=0)), blank, dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded
