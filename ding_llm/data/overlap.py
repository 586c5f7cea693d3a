"""Tells when two rows pose the same problem, so that what is held out is not trained on."""

import json
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from .layouts import Sample
from .problems import Problem

Item = TypeVar("Item", Problem, Sample)


def problem_key(item: Problem | Sample) -> str:
    """What the model is asked, regardless of spacing, system messages and the answer. Without a prompt, the row."""
    problem = item.problem if isinstance(item, Sample) else item
    prompt = problem.prompt
    if isinstance(item, Sample) and not prompt:  # A whole conversation, or plain text.
        whole = item.replies[0]
        prompt = whole if isinstance(whole, str) else whole[:-1]
    if not prompt:
        cells = {column: str(value) for column, value in problem.row.items() if value not in (None, "")}
        return json.dumps(sorted(cells.items(), key=str))
    if isinstance(prompt, list):
        asked = [message for message in prompt if message["role"] != "system"] or prompt
        prompt = " ".join(map(_text, asked))
    text = " ".join(unicodedata.normalize("NFC", prompt).split())
    seed = problem.row.get("seed")
    return text if seed in (None, "") else f"{text}\n{seed}"  # An environment makes another problem of each seed.


def without(items: Sequence[Item], held_out: Sequence[Collection[str]]) -> list[Item]:
    """The items that are in none of the sets of keys. A set that has them all is the training data, and takes none."""
    kept = [(item, problem_key(item)) for item in items]
    for keys in held_out:
        kept = [(item, key) for item, key in kept if key not in keys] or kept
    return [item for item, _ in kept]


def _text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)
