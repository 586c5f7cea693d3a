"""Writes TensorBoard's events."""

import re
import time
from pathlib import Path
from typing import Any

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
        folder.mkdir(parents=True, exist_ok=True)
        names = [re.match(re.escape(_PREFIX) + r"(\d{10})", each.name) for each in folder.iterdir()]
        second = max([int(time.time()), *(int(each[1]) + 1 for each in names if each)])
        self._file = (folder / f"{_PREFIX}{second:010d}").open("xb")
        self._write(file_version="brain.Event:2")

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._write(summary=summary.scalar(tag, value), step=int(step))

    def add_histogram(self, tag: str, values: Any, step: int) -> None:
        self._write(summary=summary.histogram(tag, values, _BINS), step=int(step))

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, **fields: Any) -> None:
        RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
