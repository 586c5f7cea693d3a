"""Tells when two rows pose the same problem, so that what is held out is not trained on."""

import json
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from ding_llm._core.image_refs import replaced
from ding_llm.config.schema import ROW_READERS

from .chat.messages import images_in, text_of
from .images import Image
from .layouts import Sample
from .problems import Problem

Item = TypeVar("Item", Problem, Sample)


class HeldOut:
    """A set of rows that is evaluated on. `plays` is whether an environment or workflow gets rows that name none."""

    def __init__(self, items: Sequence[Problem | Sample], plays: bool = False) -> None:
        self._items = items
        self._questions = list(map(_question, items))
        settings = (_problem(item).settings or {} for item in items)
        self._plays = plays or any(own.get(key) for own in settings for key in ROW_READERS)

    def found_in(self, items: Sequence[Problem | Sample]) -> set[int]:
        """The positions of the held-out rows whose problem is among the training `items`."""
        held_out, training = self._keys(items)
        trained = set(training)
        return {index for index, key in enumerate(held_out) if key in trained}

    def taken_from(self, items: Sequence[Item]) -> list[Item]:
        """The items that pose other problems. If none does, those that are other rows; if none is, all of them."""
        for whole_rows in (False, True):
            held_out, training = self._keys(items, whole_rows)
            taken = set(held_out)
            if kept := [item for item, key in zip(items, training, strict=True) if key not in taken]:
                return kept
        return list(items)

    def _keys(self, items: Sequence[Problem | Sample], whole_rows: bool = False) -> tuple[list[Any], list[Any]]:
        """What tells problems apart, for each held-out row and for each of `items`."""
        questions = list(map(_question, items))
        own_columns, columns = _columns(self._items), _columns(items)
        same_source = own_columns == columns and not _sources(self._items).isdisjoint(_sources(items))
        one_question = len({*questions, *self._questions}) == 1
        if whole_rows or one_question or (same_source and self._plays):
            compared = own_columns & columns
        elif self._plays:
            compared = own_columns & columns & {"seed"}
        else:
            compared = set()

        def key(item: Problem | Sample, question: str) -> Any:
            return question, same_source and _system(item), _cells(item, compared)

        return list(map(key, self._items, self._questions)), list(map(key, items, questions))


def without(items: Sequence[Item], held_out: Sequence[HeldOut]) -> list[Item]:
    """The items that are in none of the held-out sets."""
    kept = list(items)
    for rows in held_out:
        kept = rows.taken_from(kept)
    return kept


def _problem(item: Problem | Sample) -> Problem:
    return item.problem if isinstance(item, Sample) else item


def _prompt(item: Problem | Sample) -> str | list[dict[str, Any]]:
    if isinstance(item, Sample) and not item.problem.prompt:  # A whole conversation, or plain text.
        whole = item.replies[0]
        return whole if isinstance(whole, str) else whole[:-1]
    return _problem(item).prompt


def _question(item: Problem | Sample) -> str:
    """What the model is asked and shown, regardless of spacing, system messages and the answer; or else the row."""
    prompt = _prompt(item)
    if not prompt:
        return _cells(item, _problem(item).row)
    if isinstance(prompt, list):
        asked = [message for message in prompt if message["role"] != "system" or images_in([message])] or prompt
        prompt = " ".join(map(_text, asked))
    return " ".join(unicodedata.normalize("NFC", prompt).split())


def _system(item: Problem | Sample) -> str:
    """The row's own system message, unlike one that its set gives to all rows."""
    prompt, problem = _prompt(item), _problem(item)
    if isinstance(prompt, list) and prompt and prompt[0]["role"] == "system":
        return _text(prompt[0])
    return next((cell for cell in problem.row.values() if isinstance(cell, str) and cell == problem.system_prompt), "")


def _cells(item: Problem | Sample, columns: Collection[str]) -> str:
    row = _problem(item).row
    filled = [column for column in columns if row.get(column) not in (None, "")]
    return json.dumps(sorted((str(column), str(replaced(row[column], _as_digest))) for column in filled))


def _columns(items: Sequence[Problem | Sample]) -> set[str]:
    """The columns of the items' rows, without the one that `data.pipeline` adds."""
    return {column for item in items for column in _problem(item).row} - {"priority"}


def _sources(items: Sequence[Problem | Sample]) -> set[str]:
    """The names of the files that the items came from."""
    return {place[1] for item in items if (place := re.fullmatch(r"(.*), (line|row) \d+", _problem(item).where))}


def _text(message: dict[str, Any]) -> str:
    return text_of(message.get("content"), with_digests=True)


def _as_digest(value: Any) -> Any:
    return value.digest if isinstance(value, Image) else value
