"""The built-in reward for answers in LaTeX, through math-verify."""

import logging
from collections.abc import Sequence
from typing import Any

from ..errors import import_extra
from .text import reply_text


def math_verify_reward(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """1 where math-verify finds a reply's answer equal to the reference.

    Its own time limits are off, as they work only on the main thread and would pass for a wrong answer.
    `reward_mapper` runs this in a process that it can kill.
    """
    library = load_math_verify()
    strict = {"parsing_timeout": None, "raise_on_error": True}
    rewards = []
    for completion, given in zip(completions, answer, strict=True):
        text = str(given).rpartition("####")[2].strip()
        marked = "\\boxed" in text or text.replace("\\$", "").count("$") > 1
        if not (reference := library.parse(text if marked else f"${text.lstrip('$')}$", **strict)):
            raise ValueError(f"math-verify cannot read the reference answer {given!r:.60}.")
        found = library.parse(reply_text(completion), **strict)
        rewards.append(float(library.verify(reference, found, timeout_seconds=None, raise_on_error=True)))
    return rewards


def load_math_verify() -> Any:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time limits are off.
    return import_extra("math_verify", "math-verify", "The reward math_verify")
