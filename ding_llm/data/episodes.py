"""An episode is one row, or several adjacent ones if its history was rewritten or branched on the way.

Each sampled token is an action in exactly one of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ding_llm.config import Config
from ding_llm.errors import InputError

from .experience import ARRAYS, Experience
from .images import ImageSpan

ENVIRONMENTS: WeakKeyDictionary[Experience, Any] = WeakKeyDictionary()
"""By an episode's last row, the object that its tools belong to. Rewards may ask it, but it cannot be stored."""


def split_episodes(experiences: Iterable[Experience]) -> list[list[Experience]]:
    """The rows of each episode. A single reply is an episode of one row."""
    episodes: list[list[Experience]] = []
    rows: list[Experience] = []
    for row in experiences:
        if rows and (rows[-1].group, rows[-1].episode) != (row.group, row.episode):
            break
        rows.append(row)
        if not row.continued:
            episodes.append(rows)
            rows = []
    if rows:
        raise InputError(
            f"Episode {rows[0].episode} of group {rows[0].group} has several rows, and is no longer whole. "
            "Keep or drop them together and in order; split_episodes gives the rows of each."
        )
    return episodes


def last_rows(experiences: Iterable[Experience]) -> list[Experience]:
    """One row for each episode, for counts and means."""
    return [row for row in experiences if not row.continued]


def own_return(rows: Sequence[Experience]) -> float | None:
    """The sum of the rewards that the environment or workflow gave; None if it gave none."""
    given = [turn["reward"] for row in rows for turn in row.turns if turn["reward"] is not None]
    return sum(given) if given else None


def joined(rows: Sequence[Experience]) -> Experience:
    """The rows end to end, for what counts or sums over an episode. The model never saw such a sequence."""
    if len(rows) == 1:
        return rows[0]
    arrays: dict[str, Any] = {
        name: None
        if any(getattr(row, name) is None for row in rows)
        else np.concatenate([getattr(row, name) for row in rows])
        for name in (*ARRAYS, "kept_ids")
    }
    extras = {
        name: np.concatenate([row.extras[name] for row in rows]) if np.ndim(value) else value
        for name, value in rows[-1].extras.items()
    }
    starts = np.cumsum([0] + [len(row.tokens) for row in rows]).tolist()
    turns = [
        turn | {"end": turn["end"] + start} for row, start in zip(rows, starts, strict=False) for turn in row.turns
    ]
    images = [
        ImageSpan(span.image, span.start + start, span.stop + start)
        for row, start in zip(rows, starts, strict=False)
        for span in row.images
    ]
    return replace(rows[-1], **arrays, extras=extras, turns=turns, images=images)


def as_steps(rows: Sequence[Experience]) -> list[list[Experience]]:
    """For each row, a copy for each of its turns in which only that turn is an action.

    Whatever the episode's reward has beyond the rewards of its steps counts for the last one.
    """
    steps = []
    number = rows[0].step
    reward = rows[-1].reward
    for row in rows:
        positions = np.arange(len(row.tokens))
        start = 0
        copies = []
        for turn in row.turns:
            mask = row.action_mask & (start <= positions) & (positions < turn["end"])
            info = row.info | {"step_reward": turn["reward"] or 0.0, "env_state_hash": turn["state"]}
            copies.append(
                replace(row, action_mask=mask, step=number, reward=reward, info=info, turns=[turn], continued=False)
            )
            start = turn["end"]
            number += 1
        steps.append(copies)
    steps[-1][-1].info["step_reward"] += (reward or 0) - (own_return(rows) or 0)
    return steps


def reward_after_truncation(cfg: Config, experience: Experience, reward: float | None) -> float | None:
    """The reward as `rollout.on_truncation` leaves it: kept, 0, or None."""
    if not experience.truncated:
        return reward
    return {"score": reward, "zero": 0.0, "drop": None}[cfg.rollout.on_truncation]


def with_earlier_rows(kept: Iterable[Experience], original: Iterable[Experience]) -> list[Experience]:
    """The whole episodes of some last rows, whose rewards, `info` and scalar extras the earlier rows take on."""
    earlier = {(rows[0].group, rows[0].episode): rows[:-1] for rows in split_episodes(original) if len(rows) > 1}
    whole = []
    for last in kept:
        for row in earlier.get((last.group, last.episode), []):
            row.reward = last.reward
            row.info = dict(last.info)
            row.extras = row.extras | {name: value for name, value in last.extras.items() if not np.ndim(value)}
            whole.append(row)
        whole.append(last)
    return whole
