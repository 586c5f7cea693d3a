"""Finds a text in replies and episodes, and marks it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from .conversations import Record, conversations
from .markup import escape

_TEXT_KEYS = ("prompt", "completion", "turns", "messages", "content", "text", "tool_calls", "function", "name")


class Search(NamedTuple):
    """A text to look for, in any case. The empty one is found everywhere."""

    text: str = ""
    replies_only: bool = False
    """Look only in what the model wrote."""

    def finds(self, rows: Sequence[Record]) -> bool:
        """Whether the episode with these rows holds the text."""
        searched = _replies(rows) if self.replies_only else list(rows)
        return not self.text or any(map(self._pattern.search, _texts(searched)))

    def marked(self, value: Any, is_reply: bool) -> str:
        """The value in a `<code>` tag, with a mark on each match."""
        is_searched = self.text and (is_reply or not self.replies_only)
        pieces = list(map(escape, self._pattern.split(str(value)) if is_searched else [value]))
        pieces[1::2] = [f"<mark>{match}</mark>" for match in pieces[1::2]]
        return f"<code>{''.join(pieces)}</code>"

    @property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(f"({re.escape(self.text)})", re.IGNORECASE)


def _replies(rows: Sequence[Record]) -> list[Any]:
    messages = [conversation.messages[place] for conversation in conversations(rows) for place in conversation.replies]
    return messages + [row.get("completion") for row in rows]


def _texts(value: Any) -> Iterator[str]:
    """All that was said, without the names of fields and roles."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key in _TEXT_KEYS:
            yield from _texts(value.get(key))
        yield str(value.get("arguments", ""))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
