"""The lines of `rollouts.jsonl`, as whole episodes."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

Episode: TypeAlias = list[dict[str, Any]]
"""The rows of an episode; a single reply has one."""


def episodes_of(lines: Iterable[dict[str, Any]]) -> Iterator[Episode]:
    rows = []
    for line in lines:
        rows.append(line)
        if not line.get("continued"):
            yield rows
            rows = []
