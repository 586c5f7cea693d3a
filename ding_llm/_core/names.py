"""What to call a user's function or object in a message."""

from typing import Any


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)
