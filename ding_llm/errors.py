"""The error for input that the user can correct."""

import difflib
from collections.abc import Iterable

__all__ = ["InputError"]


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the CLI prints it without a traceback."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a wrong name to the nearest right one, or lists them all."""
    names = list(choices)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]
