"""The record of what the model is asked."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ding_llm.errors import InputError


@dataclass(slots=True)
class Problem:
    """One thing to attempt: a prompt, as a string or a message list, and the row that it came from."""

    prompt: str | list[dict[str, Any]]
    answer: Any = None
    row: dict[str, Any] = field(default_factory=dict)
    index: int = 0
    """Its position in its task set."""
    where: str = "a problem"
    """Its place in words, for messages."""
    draw: int | None = None
    """How many problems the run drew before it. With `index`, it names the group and seeds its samples."""
    taskset: int = 0
    system_prompt: str | None = None
    """Takes the place of `data.system_prompt`."""
    settings: dict[str, Any] | None = None
    """For this problem alone: `reward_fn`, `reward_fn_args`, `repeat_times`, `rollout_args`, or keys of a workflow."""
    decimal_comma: bool = False
    """Its file has `;` between cells, so a comma in a number may be the decimal mark."""
    text_prompt: str | None = None
    """The row's prompt, if that is a string which its images have made a message."""


ProblemSource: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | Problem] | range


def seed_of(row: Mapping[str, Any], where: str) -> int | None:
    """The row's reset seed, which a CSV file holds as text."""
    given = row.get("seed")
    if given is None or not (text := str(given).strip()):
        return None
    if not re.fullmatch(r"\d{1,100}(\.0)?", text):
        raise InputError(f"{where}: the seed is {given!r:.40}. Give a whole number from 0 up.")
    return int(text.removesuffix(".0"))
