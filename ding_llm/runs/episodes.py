"""The lines of `rollouts.jsonl`, as whole episodes."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

Episode: TypeAlias = list[dict[str, Any]]
"""The rows of an episode; a single reply has one."""

_TEXT_KEYS = ("prompt", "completion", "messages", "content", "text", "tool_calls", "function", "name")


def episodes_of(lines: Iterable[dict[str, Any]]) -> Iterator[Episode]:
    rows = []
    for line in lines:
        rows.append(line)
        if not line.get("continued"):
            yield rows
            rows = []


def mentions(episode: Episode, text: str) -> bool:
    """Whether its prompt or anything that was said in it holds the text, in any case."""
    wanted = text.lower()
    return any(wanted in said.lower() for said in _texts(episode))


def _texts(value: Any) -> Iterator[str]:
    """All that was said, without the names of fields and roles."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key in _TEXT_KEYS:
            yield from _texts(value.get(key))
        yield str(value.get("arguments", ""))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
