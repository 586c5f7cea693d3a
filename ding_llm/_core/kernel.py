"""Tells whether this process is a Jupyter kernel."""

import sys
import warnings
from typing import Any


def shell() -> Any:
    """IPython's shell, if it serves a notebook."""
    ipython: Any = sys.modules.get("IPython")
    found = ipython.get_ipython() if hasattr(ipython, "get_ipython") else None
    return found if hasattr(found, "kernel") else None


def in_kernel() -> bool:
    return shell() is not None


if in_kernel():
    # transformers imports this, and it warns of missing widgets, although nothing here needs them.
    with warnings.catch_warnings(action="ignore"):
        import tqdm.auto  # noqa: F401
