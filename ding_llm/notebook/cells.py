"""Tells one execution of a cell from another."""

from collections.abc import Sequence
from typing import NamedTuple

from ding_llm._core.kernel import shell


class Cell(NamedTuple):
    """One execution of a cell."""

    name: str
    """The id that the front end gives the cell, which outlasts edits. Without one, its code."""
    execution: str

    def repeats(self, earlier: "Cell | None") -> bool:
        return earlier is not None and self.name == earlier.name and self != earlier


def running_cell() -> Cell | None:
    """The cell that is running; None in a widget's callback."""
    request = getattr(shell(), "parent_header", None) or {}
    if "code" not in request.get("content", ()):
        return None
    return Cell(request.get("metadata", {}).get("cellId") or request["content"]["code"], request["header"]["msg_id"])


def place_of(cell: Cell | None, origins: Sequence[Cell | None]) -> slice:
    """Where a cell's next item goes: over what an earlier execution added, after what this one has, or at the end."""
    own = [index for index, origin in enumerate(origins) if cell and origin and origin.name == cell.name]
    if own and origins[own[0]] != cell:
        return slice(own[0], own[-1] + 1)
    end = own[-1] + 1 if own else len(origins)
    return slice(end, end)
