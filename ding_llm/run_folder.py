"""The folder that a run writes to."""

import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from filelock import BaseFileLock, FileLock, Timeout

from .config import Config
from .errors import InputError

_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "rollouts.jsonl",
    "evals.jsonl",
    "eval_rollouts.jsonl",
    "tensorboard",
    "checkpoints",
    "model",
    "buffer.db",
)


def check_unused(folder: Path, names: Iterable[str] = _OUTPUTS) -> None:
    """Refuse a folder that cannot be written, or in which any of `names` holds something."""
    nearest = next(each for each in [folder, *folder.absolute().parents] if os.path.lexists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: {nearest} is not a writable folder. Choose another `out`.")
    for name in names:
        path = folder / name
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise InputError(f"{folder} already holds a run ({name} is there). Choose another `out`, or remove it.")


def without_password(text: str) -> str:
    """For logs and the saved config. PostgreSQL's driver also takes one from PGPASSWORD or ~/.pgpass."""
    if "://" not in text:
        return text
    return re.sub(r"(?<=[?&])password=[^&\s]*&?", "", re.sub(r"(://[^:/@\s]*):\S*@", r"\1@", text))


def _without_passwords(tree: Any, key: str = "") -> Any:
    if isinstance(tree, dict):
        return {name: _without_passwords(branch, name) for name, branch in tree.items()}
    if isinstance(tree, list):
        return [_without_passwords(each) for each in tree]
    return without_password(tree) if isinstance(tree, str) and key.endswith("path") else tree


def claim(folder: Path) -> BaseFileLock:
    """Keep this machine's other processes out of a folder for as long as the result lives."""
    # The lock lies elsewhere, so that the folder need not exist yet. With the home folder, each user has their own.
    name = hashlib.sha256(os.fsencode(f"{Path.home()}:{folder.resolve()}")).hexdigest()[:16]
    lock = FileLock(Path(tempfile.gettempdir(), f"ding-llm-{name}.lock"), thread_local=False, is_singleton=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another run is using {folder}. Choose another `out`.") from None
    return lock


class RunFolder:
    """Is created by its first write, so a run that fails at the start leaves nothing in the way of the next try."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self._path = Path(cfg.out).expanduser().absolute()
        self._created = False
        self._claim = claim(self._path)
        check_unused(self._path)

    def check_unused(self, name: str) -> None:
        check_unused(self._path, [name])

    def path(self, name: str) -> Path:
        """Where to write `name`."""
        if not self._created:
            self._path.mkdir(parents=True, exist_ok=True)
            tree = _without_passwords(self.cfg.model_dump(mode="json"))
            text = yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)
            try:
                with (self._path / "config.yaml").open("x", encoding="utf-8") as file:
                    file.write(text)
            except FileExistsError:
                raise InputError(f"Another run has started in {self._path}. Choose another `out`.") from None
            self._created = True
        return self._path / name

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        """Add lines of strict JSON to a file."""
        lines = "".join(json.dumps(to_json(record)) + "\n" for record in records)
        with self.path(name).open("a", encoding="utf-8") as file:
            file.write(lines)


def to_json(value: Any) -> Any:
    """`value` in JSON's types. JSON has no NaN or infinity, so those become null."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
