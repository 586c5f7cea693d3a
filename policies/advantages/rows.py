"""Shows an advantage function each episode in the form that it expects, however many rows the episode has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ding_llm.data import Experience
from ding_llm.data.episodes import as_steps, joined, split_episodes
from ding_llm.errors import InputError, as_pair

from .base import AdvantageOutput


def estimate(fn: Callable[..., Any], experiences: Sequence[Experience]) -> AdvantageOutput:
    """Call `fn` on the scored episodes, each as one experience; or, if it `takes_episodes`, on all their steps."""
    episodes = split_episodes(experiences)
    if getattr(fn, "takes_episodes", False):
        return _estimate_by_step(fn, episodes)
    results, metrics = _call_checked(fn, [joined(rows) for rows in episodes if rows[-1].scored])
    return _as_rows(results, episodes), metrics


def _as_rows(results: list[Experience], episodes: list[list[Experience]]) -> list[Experience]:
    """The results, with each joined episode among them in its rows again."""
    multi_row = {(rows[0].group, rows[0].episode): rows for rows in episodes if len(rows) > 1}
    kept = []
    for result in results:
        rows = multi_row.get((result.group, result.episode))
        kept += _split_into_rows(result, rows) if rows else [result]
    return kept


def _split_into_rows(episode: Experience, rows: list[Experience]) -> list[Experience]:
    """Copies of a joined episode's rows, each with its part of what an advantage function may have set."""
    copies = []
    start = 0
    for row in rows:
        span = slice(start, start + len(row.tokens))
        extras = {name: value[span] if np.ndim(value) else value for name, value in episode.extras.items()}
        copies.append(
            replace(
                row,
                action_mask=episode.per_token("action_mask")[span],
                advantages=episode.per_token("advantages")[span],
                reward=episode.reward,
                extras=row.extras | extras,
            )
        )
        start = span.stop
    return copies


def _estimate_by_step(fn: Callable[..., Any], episodes: list[list[Experience]]) -> AdvantageOutput:
    """Call `fn` on one experience per turn, and give each row the advantages of its turns.

    An episode that records no turns is one step.
    """
    with_turns = [(rows, as_steps(rows)) for rows in episodes if rows[-1].turns]
    without_turns = [rows for rows in episodes if not rows[-1].turns]
    all_steps = [step for _, steps_by_row in with_turns for steps in steps_by_row for step in steps]
    results, metrics = _call_checked(fn, [*map(joined, without_turns), *all_steps])
    # By key, as the function may return copies.
    step_keys = {_key(step) for step in all_steps}
    advantages: dict[Any, Any] = {_key(result): result.advantages for result in results}
    kept = _as_rows([result for result in results if _key(result) not in step_keys], without_turns)
    for rows, steps_by_row in with_turns:
        if not any(_key(step) in advantages for steps in steps_by_row for step in steps):
            continue
        for row, steps in zip(rows, steps_by_row, strict=True):
            row.advantages = np.zeros(len(row.tokens))
            for step in steps:
                row.advantages += np.where(step.action_mask, advantages.get(_key(step), 0), 0)
        kept += rows
    return kept, metrics


def _key(step: Experience) -> tuple[Any, ...]:
    return step.group, step.episode, step.step


def _call_checked(fn: Callable[..., Any], experiences: list[Experience]) -> AdvantageOutput:
    results, metrics = as_pair(fn(experiences), "An advantage function", "experiences, metrics")
    if any(np.shape(result.advantages) != result.tokens.shape for result in results):
        raise InputError("`advantages` must be as long as `tokens`. Set it to `experience.action_mask * value`.")
    return results, metrics
