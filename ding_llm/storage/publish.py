"""Writes a folder beside its place, and renames it only once it is whole."""

import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ding_llm._core.log_files import sync
from ding_llm.errors import InputError

# What file browsers leave in any folder that they show.
_IGNORED_FILES = {".DS_Store", "Thumbs.db"}


class OccupiedError(InputError):
    """A folder holds something else than an earlier save."""


@contextmanager
def publishing(folder: Path, layouts: Collection[set[str]] = ()) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block ends well.

    Only an earlier save of the same kind is replaced: one with exactly the same file names, or one of `layouts`.
    """
    folder = folder.expanduser().resolve()
    partial = folder.with_name(f".{folder.name}.partial")
    old = folder.with_name(f".{folder.name}.old")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        _follow_umask(partial)
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        if folder.exists():
            replaceable = [set(), set(os.listdir(partial)), *layouts]
            if not folder.is_dir() or set(os.listdir(folder)) - _IGNORED_FILES not in replaceable:
                raise OccupiedError(f"{folder} holds other files than this save would write. Name a new folder.")
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
        sync(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _follow_umask(folder: Path) -> None:
    """Give the files the permissions that this new folder got, but for execution. safetensors writes 0600."""
    mode = folder.stat().st_mode & 0o666
    for file in filter(Path.is_file, folder.rglob("*")):
        with suppress(OSError):  # Some file systems have no permissions to change.
            file.chmod(mode)


def recover(parent: Path) -> None:
    """Clear up in a folder after a process that was killed while `publishing` there."""
    for old in parent.glob(".*.old"):
        folder = old.with_name(old.name[1:].removesuffix(".old"))
        if not folder.exists():
            old.rename(folder)
    for leftover in [*parent.glob(".*.old"), *parent.glob(".*.partial")]:
        shutil.rmtree(leftover, ignore_errors=True)
