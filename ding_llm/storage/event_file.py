"""Writes TensorBoard's events."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO
from uuid import uuid4

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

_PREFIX = "events.out.tfevents."
_EDGES = 1e-12 * 1.1 ** np.arange(774)  # TensorBoard's usual bins, up to 1e20.
_BINS = np.concatenate([-_EDGES[::-1], [0], _EDGES])


class EventFile:
    """TensorBoard reads a folder's files in the order of their names, so this one is named to follow all others.

    `SummaryWriter` would go by the clock, the host and a counter, any of which may put a later file first.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: BinaryIO | None = None

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._write(summary=summary.scalar(_encodable(tag), value), step=int(step))

    def add_histogram(self, tag: str, values: Any, step: int) -> None:
        self._write(summary=summary.histogram(_encodable(tag), values, _BINS), step=int(step))

    def close(self) -> None:
        file = self._file
        self._file = None
        if file:
            file.close()

    def _write(self, **fields: Any) -> None:
        if self._file is None:
            self._file = _next_path(self._folder).open("xb")
            self._write(file_version="brain.Event:2")
        try:
            RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._file.flush()
        except OSError:
            with suppress(OSError):
                self.close()  # Readers stop at a torn record, so later events need another file.
            raise


def _encodable(tag: str) -> str:
    """A tag must be UTF-8, so a lone surrogate is written as its escape."""
    return tag.encode(errors="backslashreplace").decode()


def _next_path(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    matches = [re.match(re.escape(_PREFIX) + r"(\d{10})", path.name) for path in folder.iterdir()]
    second = max([int(time.time()), *(int(match[1]) + 1 for match in matches if match)])
    # An open TensorBoard would not read a new file under the name of one that a resume has removed.
    return folder / f"{_PREFIX}{second:010d}.{uuid4().hex[:8]}"
