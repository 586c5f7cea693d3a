"""What differs in a Jupyter kernel, where cells are run again and interrupted."""

import sys
import warnings
from typing import Any


def shell() -> Any:
    """IPython's, if it serves a notebook."""
    found = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return found if hasattr(found, "kernel") else None


def in_kernel() -> bool:
    return shell() is not None


def cell() -> int | None:
    """A number that changes each time a cell is run; None in a script."""
    return shell().execution_count if in_kernel() else None


if in_kernel():  # tqdm says so when transformers imports it, although nothing here needs widgets.
    warnings.filterwarnings("ignore", "IProgress not found")
