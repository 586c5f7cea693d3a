"""Writes the form's config to a file."""

import os
import shutil
from pathlib import Path

from ding_llm.errors import InputError

_LOGS = ("metrics.jsonl", "evals.jsonl")


def save(text: str, name: str, replace: bool = False, saved_before: str = "") -> bool:
    """Write a config file, and return whether it was written.

    Without `replace`, a file that is there stays, unless it holds just `saved_before`, the text that was saved last.
    """
    if Path(name).suffix.lower() not in (".yaml", ".yml") or "\0" in name:
        raise InputError(f"{name!r} is no name for a config. End it in .yaml.")
    path = Path(os.path.realpath(os.path.expanduser(name)))
    try:
        if is_record(path):
            raise InputError(f"{name} is the record of a run. Choose another name.")
        if path.exists() and not replace and path.read_bytes() not in (text.encode(), saved_before.encode()):
            return False
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")  # A write that fails leaves the old file whole.
        try:
            partial.touch()
            if path.exists():
                shutil.copymode(path, partial)
            partial.write_bytes(text.encode())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {name}: {error.strerror}. Choose another name.") from None
    return True


def is_record(path: Path) -> bool:
    """Whether this is the config that a run stored."""
    return path.name == "config.yaml" and any(path.with_name(log).exists() for log in _LOGS)
