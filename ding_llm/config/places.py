"""Where the paths of a run's config point once the run has been moved or copied, or is used from another directory."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ding_llm.scrub import REFERENCE, holds_args

STARTED_IN = ".started_in"
"""A file of the run folder. It names the directory from which the relative paths of `config.yaml` start."""
STORE_KEYS = ("buffer.path", "buffer.input_save_path")
"""The keys that name something which the run writes."""

_RUN_FILES = (STARTED_IN, "metrics.jsonl", "evals.jsonl", "rollouts.jsonl", "checkpoints/*/state.json", "*/*/loop.json")
_CODE = re.compile(r"(?P<path>.+\.py):\w+")
_LOCAL_PATH = re.compile(r"(?:sqlite:///)?(?P<path>(?:(?!://).)+)")
_PATH_KEY = re.compile(r"(^|_)(path|file|dir)s?$")


def is_run_config(tree: Any, file: Path) -> bool:
    """Whether a run wrote this file, which has every key, and it lies among what the run wrote."""
    is_whole = isinstance(tree, dict) and {"out", "version", "seed", "model", "train"} <= tree.keys()
    return is_whole and any(any(file.parent.glob(pattern)) for pattern in _RUN_FILES)


def started_in(folder: Path) -> str | None:
    """The directory in which the run began, if it was stored."""
    try:
        return os.fsdecode((folder / STARTED_IN).read_bytes()).removesuffix("\n")
    except FileNotFoundError:
        return None


def relocated(tree: Mapping[str, Any], folder: Path, start: str | None, out: Path | None = None) -> dict[str, Any]:
    """A stored config, for use from the current directory, of a run that began in `start` and now lies in `folder`.

    The stores that the run had within its folder go to `out`, by default `folder`.
    """
    base = _base_directory(tree, folder, start)
    old_out = absolute(tree["out"], start or base)

    def moved(path: str, is_store: bool) -> str:
        old = absolute(path, start or base)
        if old.is_relative_to(old_out):
            new_folder = out if out and is_store else folder
            new = new_folder / old.relative_to(old_out)
        else:
            new = absolute(path, base)
            beside = absolute(os.path.relpath(old, old_out), folder)
            if not os.path.exists(new) and os.path.exists(beside):  # It was moved together with the run.
                new = beside
        if not is_store and not os.path.exists(new):  # It is a Hub id, or will be reported as it was typed.
            return path
        return path if absolute(new) == absolute(path) else str(new)

    return _with_paths(tree, moved) | {"out": str(out or folder)}


def with_absolute_paths(tree: Mapping[str, Any], start: str | Path = "") -> dict[str, Any]:
    return _with_paths(tree, lambda path, is_store: os.path.realpath(absolute(path, start)))


def absolute(path: str | Path, start: str | Path = "") -> Path:
    return Path(os.path.abspath(os.path.join(start, os.path.expanduser(path))))


def _base_directory(tree: Mapping[str, Any], folder: Path, start: str | None) -> Path:
    """The directory that relative paths start from: the likeliest of those from which most of them exist."""
    paths: list[str] = []

    def note(path: str, is_store: bool) -> str:
        paths.append(path)
        return path

    _with_paths(tree, note)
    candidates = _candidate_directories(absolute(folder), tree["out"], start)
    return max(candidates, key=lambda directory: sum(os.path.exists(absolute(path, directory)) for path in paths))


def _candidate_directories(folder: Path, out: str, start: str | None) -> Iterator[Path]:
    """Where relative paths may start, the likeliest first."""
    if not os.path.isabs(os.path.expanduser(out)):  # A project that was moved as a whole comes first.
        for directory in (Path.cwd(), folder, *folder.parents):
            if absolute(out, directory) == folder:
                yield directory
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
        match = None
        if _PATH_KEY.search(str(keys[-1])):
            match = _LOCAL_PATH.fullmatch(value)
        elif not any(map(holds_args, keys)):
            match = _CODE.fullmatch(value)
        if match is None:
            return value
        is_store = ".".join(map(str, keys)) in STORE_KEYS
        return value[: match.start("path")] + change(match["path"], is_store) + value[match.end("path") :]

    return dict(walk(tree, ()))
