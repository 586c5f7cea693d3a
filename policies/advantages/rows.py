"""Shows an advantage function each episode in the form that it expects, however many rows the episode has."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm.data import Experience
from ding_llm.data.episodes import as_steps, joined, split_episodes
from ding_llm.errors import InputError, as_pair

from .base import AdvantageOutput


def estimate(fn: Callable[..., Any], experiences: Sequence[Experience]) -> AdvantageOutput:
    """Call `fn` on the scored episodes, each as one experience; or, if it `takes_episodes`, on all their steps."""
    episodes = split_episodes(experiences)
    if getattr(fn, "takes_episodes", False):
        return _by_step(fn, episodes)
    several = {(rows[0].group, rows[0].episode): rows for rows in episodes if len(rows) > 1}
    results, metrics = _called(fn, [joined(rows) for rows in episodes if rows[-1].scored])
    kept = []
    for each in results:
        if rows := several.get((each.group, each.episode)):
            parts = np.split(each.per_token("advantages"), np.cumsum([len(row.tokens) for row in rows[:-1]]))
            added = {name: value for name, value in each.extras.items() if not np.ndim(value)}
            kept += [
                replace(row, advantages=part, extras=row.extras | added) for row, part in zip(rows, parts, strict=True)
            ]
        else:
            kept.append(each)
    return kept, metrics


def _by_step(fn: Callable[..., Any], episodes: list[list[Experience]]) -> AdvantageOutput:
    played = [(rows, as_steps(rows)) for rows in episodes if rows[-1].turns]
    others = [rows[0] for rows in episodes if not rows[-1].turns]
    steps = [step for _, by_row in played for own in by_row for step in own]
    results, metrics = _called(fn, others + steps)
    # By name, as the function may return copies.
    ours = {_name(step) for step in steps}
    advantages: dict[Any, Any] = {_name(each): each.advantages for each in results}
    kept = [each for each in results if _name(each) not in ours]
    for rows, by_row in played:
        if any(_name(step) in advantages for own in by_row for step in own):
            for row, own in zip(rows, by_row, strict=True):
                row.advantages = np.sum(
                    [np.where(step.action_mask, advantages.get(_name(step), 0), 0) for step in own], 0
                )
            kept += rows
    return kept, metrics


def _name(step: Experience) -> tuple[Any, ...]:
    return step.group, step.episode, step.step


def _called(fn: Callable[..., Any], experiences: list[Experience]) -> AdvantageOutput:
    results, metrics = as_pair(fn(experiences), "An advantage function", "experiences, metrics")
    if any(np.shape(each.advantages) != each.tokens.shape for each in results):
        raise InputError("`advantages` must be as long as `tokens`. Set it to `each.action_mask * value`.")
    return results, metrics


class JoinedRows:
    """Lays the action tokens of each episode of a padded batch end to end, so that returns run across its rows."""

    def __init__(self, batch: Mapping[str, Tensor]) -> None:
        self._mask, self._last = batch["action_mask"].bool(), ~batch["continued"].bool()
        episode = self._last.cumsum(0) - self._last.long()
        owners = episode[self._mask.nonzero()[:, 0]]
        columns = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        self._cells, self._shape = (owners, columns), (int(self._last.sum()), int(columns.max()) + 1)

    def join(self, values: Tensor) -> Tensor:
        if values.shape != self._mask.shape:
            return values[self._last]
        return values.new_zeros(self._shape).index_put(self._cells, values[self._mask])

    def split(self, values: Tensor) -> Tensor:
        return values.new_zeros(self._mask.shape).index_put((self._mask,), values[self._cells])
