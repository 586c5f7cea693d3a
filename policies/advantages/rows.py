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
        return _estimate_by_step(fn, episodes)
    multi_row = {(rows[0].group, rows[0].episode): rows for rows in episodes if len(rows) > 1}
    results, metrics = _call_checked(fn, [joined(rows) for rows in episodes if rows[-1].scored])
    kept = []
    for result in results:
        rows = multi_row.get((result.group, result.episode))
        kept += _split_into_rows(result, rows) if rows else [result]
    return kept, metrics


def _split_into_rows(episode: Experience, rows: list[Experience]) -> list[Experience]:
    """Copies of a joined episode's rows, each with its part of the advantages and with the scalar extras."""
    parts = np.split(episode.per_token("advantages"), np.cumsum([len(row.tokens) for row in rows[:-1]]))
    scalars = {name: value for name, value in episode.extras.items() if np.ndim(value) == 0}
    return [replace(row, advantages=part, extras=row.extras | scalars) for row, part in zip(rows, parts, strict=True)]


def _estimate_by_step(fn: Callable[..., Any], episodes: list[list[Experience]]) -> AdvantageOutput:
    """Call `fn` on one experience per turn, and give each row the advantages of its turns."""
    with_turns = [(rows, as_steps(rows)) for rows in episodes if rows[-1].turns]
    plain_replies = [rows[0] for rows in episodes if not rows[-1].turns]
    all_steps = [step for _, steps_by_row in with_turns for steps in steps_by_row for step in steps]
    results, metrics = _call_checked(fn, plain_replies + all_steps)
    # By key, as the function may return copies.
    step_keys = {_key(step) for step in all_steps}
    advantages: dict[Any, Any] = {_key(result): result.advantages for result in results}
    kept = [result for result in results if _key(result) not in step_keys]
    for rows, steps_by_row in with_turns:
        if not any(_key(step) in advantages for steps in steps_by_row for step in steps):
            continue
        for row, steps in zip(rows, steps_by_row, strict=True):
            per_step = [np.where(step.action_mask, advantages.get(_key(step), 0), 0) for step in steps]
            row.advantages = np.sum(per_step, 0)
        kept += rows
    return kept, metrics


def _key(step: Experience) -> tuple[Any, ...]:
    return step.group, step.episode, step.step


def _call_checked(fn: Callable[..., Any], experiences: list[Experience]) -> AdvantageOutput:
    results, metrics = as_pair(fn(experiences), "An advantage function", "experiences, metrics")
    if any(np.shape(result.advantages) != result.tokens.shape for result in results):
        raise InputError("`advantages` must be as long as `tokens`. Set it to `experience.action_mask * value`.")
    return results, metrics


class JoinedRows:
    """Lays the action tokens of each episode of a padded batch end to end, so that returns run across its rows."""

    def __init__(self, batch: Mapping[str, Tensor]) -> None:
        self._mask = batch["action_mask"].bool()
        self._is_last_row = ~batch["continued"].bool()
        episode_of_row = self._is_last_row.cumsum(0) - self._is_last_row.long()
        episodes = episode_of_row[self._mask.nonzero()[:, 0]]  # Of each action token.
        columns = torch.arange(len(episodes), device=episodes.device) - torch.searchsorted(episodes, episodes)
        self._cells = (episodes, columns)
        self._shape = (int(self._is_last_row.sum()), int(columns.max()) + 1)

    def join(self, values: Tensor) -> Tensor:
        """A field with one row for each episode. Of a field with one value per row, the last row's counts."""
        if values.shape != self._mask.shape:
            return values[self._is_last_row]
        return values.new_zeros(self._shape).index_put(self._cells, values[self._mask])

    def split(self, values: Tensor) -> Tensor:
        """The inverse of `join`, for a per-token field."""
        return values.new_zeros(self._mask.shape).index_put((self._mask,), values[self._cells])
