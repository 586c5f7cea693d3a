"""The built-in reward for answers in LaTeX, through math-verify."""

import logging
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from ding_llm.errors import import_extra

from .text import answer_text, sole_value, tagged_answer

_SCIENTIFIC = re.compile(r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?![\w^]|\.\d)")
_WORDS = re.compile(r"(?<![\\\w{])[A-Za-z]{2,}:?\s+\S|\s[A-Za-z]{4,}\b(?!\()")
_SMALL = re.compile(r"(?<!\d)0\.(0+)[1-9]")
_STRICT = {"parsing_timeout": None, "raise_on_error": True}


def math_verify_reward(completions: Sequence[Any], answer: Sequence[Any]) -> list[float]:
    """1 where math-verify finds a reply's answer equal to the reference.

    Its own time limits are off, as they work only on the main thread and would pass for a wrong answer.
    `reward_mapper` runs this in a process that it can kill.
    """
    library = load_math_verify()
    rewards = []
    for completion, given in zip(completions, answer, strict=True):
        text = reference_text(given)
        if not (reference := _readings(library, text)):
            raise ValueError(f"math-verify cannot read the reference answer {given!r:.60}.")
        reply = answer_text(completion)
        tagged = tagged_answer(reply)
        if tagged is None:
            found = _readings(library, reply)
        else:
            found = _readings(library, tagged) if _WORDS.search(tagged.strip()) else []
            found = found or _readings(library, _as_formula(tagged))
        # It rounds to 6 places, at which all small numbers would be equal.
        places = 6 + max(map(len, _SMALL.findall(_written_out(text))), default=0)
        rewards.append(float(library.verify(reference, found, places, timeout_seconds=None, raise_on_error=True)))
    return rewards


def reference_text(answer: Any) -> str:
    """A dataset's answer as a formula."""
    text = answer_text(str(sole_value(answer)))
    return _as_formula((tagged_answer(text) or text).rpartition("####")[2])


def _readings(library: Any, text: str) -> list[Any]:
    """What math-verify parses from a text. `2e-1` is read both ways, as its e may be Euler's number."""
    plain = _written_out(text)
    ambiguous = plain != text and re.search(r"(?<![\w.])[2-9][eE][-+][1-9](?!\d)", text)
    forms = [plain, text] if ambiguous else [plain]
    return [reading for form in forms for reading in library.parse(form, **_STRICT)]


def _written_out(text: str) -> str:
    return _SCIENTIFIC.sub(lambda match: f"{Decimal(match[0]):f}", text)


def _as_formula(text: str) -> str:
    """The text between delimiters, as math-verify finds LaTeX only there."""
    marked = any(mark in text for mark in ("\\boxed", "\\(", "\\[")) or text.replace("\\$", "").count("$") > 1
    return text if marked else f"${' '.join(text.strip().lstrip('$').split())}$"


def load_math_verify() -> Any:
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that its time limits are off.
    return import_extra("math_verify", "math-verify", "The reward math_verify")
