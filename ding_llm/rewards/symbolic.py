"""The built-in reward for answers in LaTeX, through math-verify."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from ..errors import import_extra
from .text import reply_text, sole_value, tagged_answer

# math-verify would read the e as Euler's number.
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?)0*(\d{1,3})(?![\w^]|\.\d)")
_WORDS = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}:?\s")


def math_verify_reward(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """1 where math-verify finds a reply's answer equal to the reference.

    Its own time limits are off, as they work only on the main thread and would pass for a wrong answer.
    `reward_mapper` runs this in a process that it can kill.
    """
    library = load_math_verify()
    strict = {"parsing_timeout": None, "raise_on_error": True}
    rewards = []
    for completion, given in zip(completions, answer, strict=True):
        if not (reference := library.parse(reference_text(given), **strict)):
            raise ValueError(f"math-verify cannot read the reference answer {given!r:.60}.")
        if (tagged := tagged_answer(text := reply_text(completion))) is None:
            found = library.parse(_as_formula(text) if _SCIENTIFIC.fullmatch(text.strip()) else text, **strict)
        else:
            found = library.parse(tagged, **strict) if _WORDS.search(tagged.strip()) else []
            found = found or library.parse(_as_formula(tagged), **strict)
        rewards.append(float(library.verify(reference, found, timeout_seconds=None, raise_on_error=True)))
    return rewards


def reference_text(answer: Any) -> str:
    text = str(sole_value(answer))
    return _as_formula((tagged_answer(text) or text).rpartition("####")[2])


def _as_formula(text: str) -> str:
    """math-verify finds LaTeX only between its delimiters."""
    text = _SCIENTIFIC.sub(r"\1 \\times 10^{\2\3}", text.strip())
    marked = any(each in text for each in ("\\boxed", "\\(", "\\[")) or text.replace("\\$", "").count("$") > 1
    return text if marked else f"${' '.join(text.lstrip('$').split())}$"


def load_math_verify() -> Any:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time limits are off.
    return import_extra("math_verify", "math-verify", "The reward math_verify")
