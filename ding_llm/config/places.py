"""Where the paths of a run's config point once the run has been moved or copied, or is used from another directory."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ding_llm.scrub import REFERENCE, holds_args

STARTED_IN = ".started_in"
"""A file of the run folder. It names the directory from which the relative paths of `config.yaml` start."""
STORES = ("path", "input_save_path")
"""The keys of `buffer` that name something which the run writes."""

_RUN_FILES = (STARTED_IN, "metrics.jsonl", "evals.jsonl", "rollouts.jsonl", "checkpoints/*/state.json", "*/*/loop.json")
_CODE = re.compile(r"()(.+\.py)(:\w+)")
_PATH = re.compile(r"(sqlite:///|)((?:(?!://).)+)()")


def is_run_config(tree: Any, file: Path) -> bool:
    """Whether a run wrote this file, which has every key, and it lies among what the run wrote."""
    is_whole = isinstance(tree, dict) and {"out", "version", "seed", "model", "train"} <= tree.keys()
    return is_whole and any(any(file.parent.glob(pattern)) for pattern in _RUN_FILES)


def started_in(folder: Path) -> str | None:
    try:
        return os.fsdecode((folder / STARTED_IN).read_bytes()).removesuffix("\n")
    except FileNotFoundError:
        return None


def relocated(tree: Mapping[str, Any], folder: Path, start: str | None, out: Path | None = None) -> dict[str, Any]:
    """A stored config, for use from the current directory, of a run that began in `start` and now lies in `folder`.

    The stores that the run had within its folder go to `out`, by default `folder`.
    """
    base = _base(tree, folder, start)
    old_out = absolute(tree["out"], start or base)

    def moved(path: str, is_store: bool) -> str:
        if (old := absolute(path, start or base)).is_relative_to(old_out):
            new = ((out or folder) if is_store else folder) / old.relative_to(old_out)
        else:
            new = absolute(path, base)
            beside = absolute(os.path.relpath(old, old_out), folder)
            if not os.path.exists(new) and os.path.exists(beside):  # It was moved together with the run.
                new = beside
        # What is nowhere is no path, as a Hub id, or is reported as it was typed.
        return str(new) if absolute(new) != absolute(path) and (is_store or os.path.exists(new)) else path

    return _with_paths(tree, moved) | {"out": str(out or folder)}


def with_absolute_paths(tree: Mapping[str, Any], start: str | Path = "") -> dict[str, Any]:
    return _with_paths(tree, lambda path, is_store: os.path.realpath(absolute(path, start)))


def absolute(path: str | Path, start: str | Path = "") -> Path:
    return Path(os.path.abspath(os.path.join(start, os.path.expanduser(path))))


def _base(tree: Mapping[str, Any], folder: Path, start: str | None) -> Path:
    """The directory that relative paths start from: the likeliest of those from which most of them exist."""
    paths: list[str] = []

    def note(path: str, is_store: bool) -> str:
        paths.append(path)
        return path

    _with_paths(tree, note)
    places = _places(absolute(folder), tree["out"], start)
    return max(places, key=lambda place: sum(os.path.exists(absolute(path, place)) for path in paths))


def _places(folder: Path, out: str, start: str | None) -> Iterator[Path]:
    if not os.path.isabs(os.path.expanduser(out)):  # A project that was moved as a whole comes first.
        yield from (place for place in (Path.cwd(), folder, *folder.parents) if absolute(out, place) == folder)
    if start:
        yield Path(start)
    yield from (Path.cwd(), *folder.parents)


def _with_paths(tree: Mapping[str, Any], change: Callable[[str, bool], str]) -> dict[str, Any]:
    """A copy in which each path, also that of a `file.py:name` or an SQLite URL, is `change(path, is_store)`."""

    def walk(value: Any, keys: tuple[Any, ...]) -> Any:
        if isinstance(value, Mapping):
            return {key: walk(item, (*keys, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [walk(item, keys) for item in value]
        if not isinstance(value, str) or REFERENCE.search(value) or "\0" in value:
            return value
        if re.search(r"(^|_)(path|file|dir)s?$", str(keys[-1])):
            match = _PATH.fullmatch(value)
        else:
            match = None if any(map(holds_args, keys)) else _CODE.fullmatch(value)
        is_store = keys in [("buffer", key) for key in STORES]
        return match[1] + change(match[2], is_store) + match[3] if match else value

    return dict(walk(tree, ()))
