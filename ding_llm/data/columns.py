"""The usual names of a dataset's columns, and how to find a column among them."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any

from ding_llm.errors import InputError, suggest

PROMPT_KEYS = ("prompt", "question", "problem", "query", "instruction", "input")
MESSAGE_KEYS = ("messages", "message")
SHAREGPT_KEYS = ("conversations", "conversation")
CONVERSATION_KEYS = MESSAGE_KEYS + SHAREGPT_KEYS
ANSWER_KEYS = ("answer", "solution", "ground_truth", "final_answer", "target", "label")
REPLY_KEYS = ("completion", "response", "answer", "output", "solution", "target")
SYSTEM_KEYS = ("system", "system_prompt")
USUAL_NAMES = frozenset({*PROMPT_KEYS, *CONVERSATION_KEYS, *ANSWER_KEYS, *REPLY_KEYS, "text", "chosen", "rejected"})
IMAGE_KEYS = ("image", "images")
NO_IMAGES = "none"
"""The `data.image_key` that shows the model no column's images."""
_MEDIA_KEYS = ("video", "videos", "audio", "audios")


def normal(name: Any) -> str:
    """A column's name, regardless of case and spacing."""
    return "_".join(unicodedata.normalize("NFKC", str(name)).replace("\u200b", "").lower().split())


def columns_of(rows: Sequence[tuple[str, Any]]) -> list[str]:
    """The keys of all rows, in order of appearance. Refuses a row that is no mapping, or that holds video or audio."""
    found: dict[str, Any] = {}
    for where, row in rows:
        if not isinstance(row, dict | Mapping):
            raise InputError(f'{where}: a row must be an object such as {{"prompt": ...}}, not {row!r:.40}.')
        found.update(row)
    _refuse_media(rows, matching(list(found), _MEDIA_KEYS))
    return list(found)


def _refuse_media(rows: Sequence[tuple[str, Any]], columns: Sequence[str]) -> None:
    for column in columns:
        for where, row in rows:
            value = row.get(column)
            is_empty = value is None or (isinstance(value, str | list) and not value)
            if not is_empty:
                raise InputError(
                    f"{where}: {column!r} holds media, but only text and images are supported. "
                    "If the rest is enough by itself, remove or rename the column."
                )


def matching(columns: Sequence[str], usual: Sequence[str]) -> list[str]:
    """The columns that have one of the `usual` names, in any case and spacing."""
    return [column for column in columns if normal(column) in usual]


def find_column(
    name: str, columns: Sequence[str], key: str, given: str | None, usual: Sequence[str] = ()
) -> str | None:
    """The column that the config's `key` names, or else the only one with a usual name."""
    if given in columns:
        return given
    found = matching(columns, usual if given is None else [normal(given)])
    if given is not None and len(found) != 1:
        raise InputError(f"{name} has no column {given!r}, which {key} names. {suggest(given, map(str, columns))}")
    return found[0] if len(found) == 1 else None


def as_number(value: Any, where: str, column: str) -> float:
    """A number, which a CSV file holds as text: with a decimal point or comma, or as a percentage."""
    text = str(value).strip().replace("\u2212", "-")
    digits = text.removesuffix("%").strip()
    if re.fullmatch(r"-?\d+,\d+", digits) and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", digits):
        digits = digits.replace(",", ".")
    try:
        if isfinite(number := float(digits)):
            return number / 100 if text.endswith("%") else number
    except ValueError:
        pass
    raise InputError(f"{where}: {column!r} is {value!r:.40}, which is not clearly a number. Write it like 1234.5.")
