"""`status.json`, which says whether a run is under way, and if not, how it ended.

A process that is killed cannot say so. It holds a lock on the file while it runs, which the system then releases.
"""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from .lines import parse

STATUS_FILE = "status.json"
_ENDINGS = ("finished", "stopped", "failed")


class Status(NamedTuple):
    state: str
    """`running`, `finished`, `stopped`, `failed`, `killed`, `evaluation` or `unknown`."""
    steps: int | None
    """How many steps the run is to make, if that is known."""


class StatusWriter:
    """The status of one call of `task.run`. A folder that cannot be written is for the logs to report."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / STATUS_FILE
        self._file: BinaryIO | None = None
        self._steps: int | None = None
        self._earlier = self._path.read_bytes() if self._path.is_file() else None

    def running(self, steps: int | None) -> None:
        if self._file is None or steps != self._steps:
            self._steps = steps
            self._write({"state": "running", "host": socket.gethostname()})

    def end(self, state: str) -> None:
        if self._file is not None:
            self._write({"state": state})
            self._release()

    def restore(self) -> None:
        """Leave the file as it was found."""
        if self._earlier is not None:
            self._replace(self._earlier)
        self._release()

    def _write(self, record: dict[str, Any]) -> None:
        self._replace(f"{json.dumps({'version': 1, 'steps': self._steps} | record)}\n".encode())

    def _replace(self, content: bytes) -> None:
        partial = self._path.with_name(f".{STATUS_FILE}.partial")
        with suppress(OSError):
            partial.write_bytes(content)
            file = partial.open("rb+")
            _lock(file, shared=False)  # Before any reader can see it.
            partial.replace(self._path)
            self._release()
            self._file = file

    def _release(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def read_status(folder: Path) -> Status | None:
    """What the folder's `status.json` says; None if there is no such file, or it is damaged."""
    path = folder / STATUS_FILE
    try:
        with path.open("rb") as file:
            record = parse(file.read()) or {}
            is_free = _lock(file, shared=True)
            was_replaced = not os.path.samestat(os.fstat(file.fileno()), path.stat())
    except OSError:
        return None
    steps = record["steps"] if isinstance(record.get("steps"), int) else None
    if record.get("state") in _ENDINGS:
        return Status(record["state"], steps)
    if record.get("state") != "running":
        return None
    if is_free is False or was_replaced:
        return Status("running", steps)
    # Not every file system shows one machine the locks of another.
    return Status("killed" if is_free and record.get("host") == socket.gethostname() else "unknown", steps)


def _lock(file: BinaryIO, shared: bool) -> bool | None:
    """Lock the file until it is closed. False if another holds it, and None where there are no locks."""
    try:
        import fcntl

        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True
