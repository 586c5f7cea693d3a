"""What differs in a Jupyter kernel, where cells are run again and interrupted."""

import sys
import warnings
from typing import Any, NamedTuple


def shell() -> Any:
    """IPython's, if it serves a notebook."""
    found = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return found if hasattr(found, "kernel") else None


def in_kernel() -> bool:
    return shell() is not None


class Cell(NamedTuple):
    """One execution of a cell."""

    name: str
    """The id that the front end gives the cell, which outlasts edits. Without one, its code."""
    execution: str

    def repeats(self, earlier: "Cell | None") -> bool:
        return earlier is not None and self.name == earlier.name and self != earlier


def cell() -> Cell | None:
    """The one that is running; None in a script, or in a widget's callback."""
    request = getattr(shell(), "parent_header", None) or {}
    if "code" not in request.get("content", ()):
        return None
    return Cell(request.get("metadata", {}).get("cellId") or request["content"]["code"], request["header"]["msg_id"])


if in_kernel():  # tqdm says so when transformers imports it, although nothing here needs widgets.
    warnings.filterwarnings("ignore", "IProgress not found")
