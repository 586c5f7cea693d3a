"""What a sweep's folder remembers from one command to the next."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ding_llm._core.log_files import sync
from ding_llm.errors import InputError, first_line
from ding_llm.scrub import scrub

from .values import Settings

RECORD = "sweep.json"
LOG = "log.txt"
FINISHED = ".finished"
"""A run's process writes this file last."""
_VERSION = 1
_VALUE_LENGTH = 40
_NAME_LENGTH = 150


@dataclass
class Record:
    """The content of `sweep.json`. Its configs are dumped as a checkpoint's are, without secrets."""

    base: dict[str, Any]
    """The config of the first command, before each run's own settings."""
    fork: dict[str, Any] | None = None
    """The `folder`, `digest` and `train_iter` of the checkpoint that the runs start from."""
    varied: list[str] = field(default_factory=list)
    """The keys that any run has set for itself."""
    held_out: str | None = None
    """The fingerprint of the held-out data."""
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By the name of its folder, each run's `config`, and the fingerprint of its training `data`."""
    id: str = field(default_factory=lambda: os.urandom(4).hex())
    """Keeps the runs' tables on a database server apart from those of other sweeps."""

    @classmethod
    def read(cls, root: Path) -> Self | None:
        try:
            stored = json.loads((root / RECORD).read_bytes())
            if stored.pop("version") == _VERSION:
                return cls(**stored)
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"Cannot read {root / RECORD}: {first_line(error)}. Choose another `out`.") from None
        raise InputError(f"A later release wrote {root / RECORD}. Upgrade ding_llm to go on with it.")

    def write(self, root: Path) -> None:
        partial = root / f".{RECORD}.partial"
        partial.write_text(json.dumps({"version": _VERSION, **asdict(self)}))
        sync(partial)
        partial.replace(root / RECORD)

    def new_name(self, settings: Settings) -> str:
        """A folder name such as `train.lr=1e-05_seed=0`, which no run has yet, even where case does not count."""
        parts = (f"{_safe(key)}={_shortened(_safe(_as_text(value)))}" for key, value in settings.items())
        wanted = "_".join(parts)
        if len(wanted) > _NAME_LENGTH:  # The seed comes last, and stays.
            wanted = _shortened(wanted, _NAME_LENGTH)
        taken = {name.lower() for name in self.runs}
        name = wanted
        number = 1
        while name.lower() in taken:
            number += 1
            name = f"{wanted}_{number}"
        return name


def _as_text(value: Any) -> str:
    return scrub("null" if value is None else str(value))


def _safe(text: str) -> str:
    """The text in characters that no shell, URL or file system gives a meaning, and that no sweep would split."""
    sign = "-" if text.startswith("-") else ""
    return sign + re.sub(r"[^A-Za-z0-9._+]+", "-", text).strip("-.")


def _shortened(text: str, length: int = _VALUE_LENGTH) -> str:
    return text if len(text) <= length else f"{text[: length // 2 - 1]}..{text[1 - length // 2 :]}"
