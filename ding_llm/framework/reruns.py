"""In a notebook, what a cell adds to the chain takes the place of its namesake from an earlier cell."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ..notebook import cell
from .halves import name_of


def kind_of(fn: Any) -> Any:
    """What a middleware has in common with the one that the same line makes when it is run again."""
    while isinstance(fn, partial):
        fn = fn.func
    if name_of(fn) == "<lambda>":
        return fn.__code__.co_code, fn.__code__.co_names
    if getattr(fn, "__self__", None) is not None:
        return type(fn.__self__).__name__, name_of(fn)
    return getattr(fn, "__qualname__", name_of(fn))


class Additions:
    """Which run of a cell added each member of a list."""

    def __init__(self) -> None:
        self._members: list[tuple[Any, int | None]] = []
        self._replacing: int | None = None

    def place(self, fn: Any) -> slice:
        """Where `fn` goes: in an earlier one's place, after what this cell has replaced, or at the end."""
        now, kind, members = cell(), kind_of(fn), self._members
        earlier: Sequence[int] = [at for at, (its, when) in enumerate(members) if its == kind and when != now]
        if earlier:
            place, self._replacing = slice(earlier[0], earlier[0] + 1), now
        elif now is not None and self._replacing == now:
            after = max(at for at, (_, when) in enumerate(members) if when == now) + 1
            place = slice(after, after)
        else:
            place = slice(len(members), len(members))
        members[place] = [(kind, now)]
        return place
