"""The record of what the model did."""

from collections.abc import Iterable, Sequence
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import takewhile
from math import isfinite
from typing import Any, Self

import numpy as np

from ding_llm.display.objects import experience_html, experience_text
from ding_llm.scrub import scrubbed

from .images import ImageSpan
from .problems import Problem


@dataclass(eq=False)
class Experience:
    """One flat sequence of token ids. Every per-token array is as long as `tokens`; lists are converted."""

    tokens: np.ndarray
    action_mask: np.ndarray
    """True where the model chose the token. Only those are trained."""
    logprobs: np.ndarray | None = None
    """The sampler's log-prob of each action token, temperature included; 0 elsewhere."""
    versions: np.ndarray | None = None
    """The version of the weights that sampled each action token; -1 elsewhere."""
    group: int | str = 0
    episode: int = 0
    step: int = 0
    reward: float | None = None
    """None: unscored, which is not the same as 0."""
    finish_reason: str = "stop"
    """`stop`, `length` or `abort`; for an episode also `truncated`, `max_turns`, `timeout` or `error`."""
    advantages: np.ndarray | None = None
    problem: Problem | None = None
    completion: str = ""
    """The reply as text, or the last of several, for rewards and people. Training never reads it."""
    info: dict[str, Any] = field(default_factory=dict)
    temperature: float | None = None
    """That of `logprobs`, which the learner uses too. None: `rollout.temperature`."""
    extras: dict[str, Any] = field(default_factory=dict)
    """More fields for the batch, and so for a loss: each a number, a flag, or an array as long as `tokens`."""
    turns: list[dict[str, Any]] = field(default_factory=list)
    """An episode's replies in this row: the `end` of each in `tokens`, its `finish_reason`, `reward` and `state`.

    Its `message` is its index in the next `messages`: its own if the history was edited after it, or else a later one.
    """
    continued: bool = False
    """The episode goes on in the next row. All its rows have its reward and finish reason."""
    messages: list[dict[str, Any]] | None = None
    """An episode's whole conversation, on its last row. An agent's other rows have those of their branches."""
    images: list[ImageSpan] = field(default_factory=list)
    """The images among its tokens, in their order."""
    kept_counts: np.ndarray | None = None
    """For each token, how many the sampler chose it from, after top-p, top-k and min-p; 0 where none was cut off."""
    kept_ids: np.ndarray | None = None
    """Those tokens' ids, end to end: as many as `kept_counts` adds up to."""

    def __post_init__(self) -> None:
        for name, dtype in ARRAYS.items():
            if (values := getattr(self, name)) is not None:
                setattr(self, name, np.asarray(values, dtype))
                self.per_token(name)
        if len(self.action_mask) and self.action_mask[0]:
            raise ValueError("The first token cannot be an action, as nothing predicts it. Begin with a prompt.")
        if self.kept_ids is not None:
            self.kept_ids = np.asarray(self.kept_ids, np.int32)
        self.check_kept()
        self.images = [ImageSpan(*span) for span in self.images]
        earliest = 0
        for _, start, stop in self.images:
            if not earliest <= start < stop <= len(self.tokens) or self.action_mask[start:stop].any():
                raise ValueError(f"An image lies at {start}:{stop}. Each must be whole, in order, and no action.")
            earliest = stop

    def check_kept(self) -> None:
        """Refuse kept sets that do not belong to these tokens."""
        if self.kept_counts is None and self.kept_ids is None:
            return
        if self.kept_counts is None or self.kept_ids is None:
            raise ValueError("`kept_counts` and `kept_ids` belong together. Give both or neither.")
        counts = self.per_token("kept_counts")
        if counts.min(initial=0) < 0 or self.kept_ids.shape != (counts.sum(),):
            raise ValueError(f"`kept_counts` adds up to {counts.sum()} ids, but `kept_ids` has {self.kept_ids.shape}.")
        if np.count_nonzero(np.repeat(self.tokens, counts) == self.kept_ids) != np.count_nonzero(counts):
            raise ValueError("Each token must be once among its `kept_ids`. If you edit tokens, set their counts to 0.")

    def per_token(self, name: str) -> np.ndarray:
        """The named array, checked to have one value for each token."""
        values = np.asarray(getattr(self, name))
        if values.shape != (len(self.tokens),):
            raise ValueError(f"`{name}` needs one value for each of {len(self.tokens)} tokens, not {values.shape}.")
        return values

    @property
    def scored(self) -> bool:
        return self.reward is not None and isfinite(self.reward)

    @property
    def raw_reward(self) -> float | None:
        """The reward before any penalty or shaping."""
        reward: float | None = self.info.get("raw_reward", self.reward)
        return reward

    @property
    def reward_parts(self) -> dict[str, float]:
        """What each part of a weighted reward gave, by its name, before its weight. One that gave None is left out.

        A reward that is no sum is its own only part, `reward`.
        """
        parts = self.info.get("reward_parts") or {"reward": self.reward}
        return {name: value for name, value in parts.items() if value is not None}

    @property
    def truncated(self) -> bool:
        return self.finish_reason in ("length", "truncated", "max_turns", "timeout")

    @property
    def failed(self) -> bool:
        """An episode that cannot be scored: it raised, hung, or never got as far as a reply."""
        return self.finish_reason == "error" or not len(self.tokens)

    @property
    def prompt(self) -> str | list[dict[str, Any]] | None:
        """The problem's prompt; for a problem that is only a seed, the messages that opened the episode."""
        opening = list(takewhile(lambda message: message["role"] != "assistant", self.messages or []))
        return (self.problem and self.problem.prompt) or opening or None

    @property
    def completion_ids(self) -> list[int]:
        ids: list[int] = self.tokens[self.action_mask].tolist()
        return ids

    @property
    def model_version(self) -> int:
        """The version of its oldest token, unless `info` has a `model_version`; 0 if neither says."""
        if "model_version" in self.info:
            return int(self.info["model_version"])
        if self.versions is None:
            return 0
        known = self.versions[self.versions >= 0]
        return int(known[known.argmin()]) if len(known) else 0  # On short arrays, argmin is faster than min.

    def copy(self) -> Self:
        """A deep copy, which shares only the problem and the images' content."""
        arrays = {name: values.copy() for name in (*ARRAYS, "kept_ids") if (values := getattr(self, name)) is not None}
        nested = {name: deepcopy(value) for name in _NESTED if (value := getattr(self, name)) is not None}
        return replace(self, **arrays, **nested)

    def _repr_html_(self) -> str:
        return experience_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(experience_text(self))

    def state_dict(self) -> dict[str, Any]:
        """A deep copy of its `stored_fields`, in which dataclasses such as the problem are dicts."""
        stored = copy(self)
        if self.problem:
            stored.problem = Problem(**stored_fields(self.problem))
        return asdict(stored)

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Self:
        """The experience of a checkpoint, a JSON record or a SQL blob. Absent fields get their defaults."""
        problem = state.get("problem")
        return cls(**{**state, "problem": Problem(**problem) if problem else None})


ARRAYS = {
    "tokens": np.int32,
    "action_mask": bool,
    "logprobs": np.float32,
    "versions": np.int32,
    "advantages": float,
    "kept_counts": np.int32,
}
"""The per-token arrays."""
_NESTED = ("info", "extras", "turns", "messages", "images")
_FIELD_NAMES = {kind: [entry.name for entry in fields(kind)] for kind in (Experience, Problem)}


def stored_fields(record: Experience | Problem) -> dict[str, Any]:
    """What every format stores of an experience or a problem, by name. The values are not copied."""
    if isinstance(record, Experience):
        return {name: getattr(record, name) for name in _FIELD_NAMES[Experience]}
    values = {name: getattr(record, name) for name in _FIELD_NAMES[Problem]}
    if record.text_prompt is None:
        del values["text_prompt"]
    if record.settings:  # They may hold the API keys of a reward or an environment.
        values["settings"] = scrubbed(record.settings)
    return values


def group_experiences(experiences: Iterable[Experience]) -> list[list[Experience]]:
    """Split by group id, in order of first appearance."""
    groups: dict[int | str, list[Experience]] = {}
    for experience in experiences:
        groups.setdefault(experience.group, []).append(experience)
    return list(groups.values())


def is_group(item: Any) -> bool:
    """Whether it is a sequence of one or more experiences."""
    return isinstance(item, Sequence) and len(item) > 0 and all(isinstance(row, Experience) for row in item)
