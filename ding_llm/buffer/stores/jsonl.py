"""The store in a JSON Lines file, which writers append to and each reader goes through by itself."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from ding_llm._core.log import logger
from ding_llm._core.log_files import rewind, synced_size
from ding_llm.data import Experience, Problem
from ding_llm.data.experience import is_group
from ding_llm.data.records import format_version, from_record, to_record, to_text
from ding_llm.data.stored_images import NamedImages, in_folder
from ding_llm.errors import InputError
from ding_llm.storage.codec import Deferred

from .store import BufferedData, Demand, Store, WriterCount, is_json_file

LINE_START = '{"version"'
"""How the line of each experience begins."""
_VERSIONS = (1, 2)
_LOCK_TIMEOUT_S = 60
_writers_by_path: dict[Path, WriterCount] = defaultdict(WriterCount)


class _Position(NamedTuple):
    offset: int
    line: int
    """The number of lines before `offset`."""


@dataclass
class _Offset(Deferred):
    """A reader's offset, which is all that is saved, with what the same store needs to undo its writes and counts."""

    offset: int
    store: "JsonlStore"
    writes: int
    size: int
    counts: dict[str, int]

    def resolve(self) -> int:
        return self.offset


class JsonlStore(Store):
    """One JSON object per line. An experience's line has its place in its group, so a torn write is found."""

    def __init__(self, path: str | None) -> None:
        if not path or not is_json_file(path):
            raise InputError(f"A file store needs a path that ends in .jsonl or .json, not {path!r}.")
        super().__init__(path)
        self._path = Path(path).expanduser().resolve()
        self._writers = _writers_by_path[self._path]
        self._position = _Position(0, 0)
        self._writes = 0

    def offer(self, items: list[BufferedData]) -> bool:
        if self._writers.closed:
            raise self._closed_error()
        images = NamedImages()
        text = "".join(to_text(record, images) + "\n" for item in items for record in _records(item.data))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        images.write(self._path.parent)
        self._writes += 1
        try:
            with FileLock(self._path.with_name(f".{self._path.name}.lock"), _LOCK_TIMEOUT_S):
                _append(self._path, text.encode())
        except Timeout:
            raise TimeoutError(f"Another process has held {self.name} for a minute. Check on it.") from None
        return True

    def take(self, demand: Demand) -> list[BufferedData]:
        found: list[BufferedData] = []
        position = self._position
        size = stale = torn = 0
        for group, after in self._groups():
            position = after
            if not group:
                torn += 1
            elif _version(group) < demand.min_version:
                stale += 1
            else:
                found.append(BufferedData(group))
                size += len(group) if demand.in_rows else 1
                if size >= demand.size:
                    break
        if found and size < demand.size and not demand.partial:
            return []
        self._position = position
        self._counts.update({"stale_groups": stale, "torn_writes": torn})
        if torn:
            logger.warning(
                "%s: skipped what %d unfinished writes left before line %d.", self.name, torn, position.line + 1
            )
        return found

    def count(self, min_version: int = 0) -> int:
        return sum(1 for group, _ in self._groups() if group and _version(group) >= min_version)

    def acquire(self) -> int:
        return self._writers.add(1)

    def release(self) -> int:
        return self._writers.add(-1)

    def complete(self) -> bool:
        """A file is read as it stands, unless a writer of this process holds it."""
        return self._writers.count == 0

    def mark(self) -> dict[str, Any]:
        return {"size": synced_size(self._path)}

    def rewind(self, mark: dict[str, Any]) -> None:
        rewind(self._path, mark["size"])

    def state_dict(self) -> dict[str, Any]:
        size = self._path.stat().st_size if self._path.exists() else 0
        offset = _Offset(self._position.offset, self, self._writes, size, dict(self._counts))
        return {"offset": offset, "line": self._position.line}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        offset = state["offset"]
        if isinstance(offset, _Offset):
            if offset.store is self:
                self._undo_since(offset)
            offset = offset.resolve()
        self._position = _Position(offset, state["line"])

    def _undo_since(self, earlier: _Offset) -> None:
        if self._writes > earlier.writes:
            self.rewind({"size": earlier.size})
        self._writes = earlier.writes
        self._counts = Counter(earlier.counts)

    def _groups(self) -> Iterator[tuple[list[Experience], _Position]]:
        """Each group from the position on, with the position after it. An empty one stands for a torn write."""
        group: list[Experience] = []
        find_image = in_folder(self._path.parent, self.name)
        for record, before, after in self._lines():
            if record is _TORN_LINE:
                group = []
                yield [], after
                continue
            where = f"{self.name}, line {after.line}"
            experience = from_record(record, where, find_image)
            if record.get("version", 1) not in _VERSIONS:
                raise InputError(f"{where} has format version {record['version']}. Upgrade ding_llm to read it.")
            place, size = record.get("member", (0, 1))
            if place != len(group):  # Members are missing. This line is of use only if it begins a new group.
                group = []
                yield [], before if place == 0 else after
            if place == len(group):
                group.append(experience)
            if len(group) == size:
                yield group, after
                group = []

    def _lines(self) -> Iterator[tuple[Any, _Position, _Position]]:
        """Each record from the position on, with the positions before and after it."""
        if not self._path.exists():
            if self.complete() and not self._writers.closed:
                raise InputError(f"The file {self.name} does not exist. Check the path; it starts from {Path.cwd()}.")
            return
        with self._path.open("rb") as file:
            after = self._position
            file.seek(after.offset)
            for line in file:
                before = after
                after = _Position(before.offset + len(line), before.line + 1)
                try:
                    record = json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    if not line.startswith(LINE_START.encode()[: len(line.rstrip())]):
                        raise InputError(
                            f"{self.name}, line {after.line}: not valid JSON. Correct or remove the line."
                        ) from None
                    record = _TORN_LINE if line.endswith(b"\n") else None  # Without its end, it may still be growing.
                if record is not None:
                    yield record, before, after


_TORN_LINE = object()


def _append(path: Path, lines: bytes) -> None:
    """Add all of the lines or, if the disk fails, none."""
    with path.open("a+b", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # A writer that was killed has left half a line.
            lines = b"\n" + lines
        unwritten = memoryview(lines)
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError:
            file.truncate(end)
            raise


def _version(group: list[Experience]) -> int:
    return min(row.model_version for row in group)


def _records(data: Any) -> list[Any]:
    """The lines of one item: a group's experiences, a problem's row, or any other value as it is."""
    if is_group(data):
        version = format_version(data)
        return [{"version": version, "member": (place, len(data)), **to_record(row)} for place, row in enumerate(data)]
    if isinstance(data, Problem):
        return [data.row or {"prompt": data.prompt, "answer": data.answer}]
    return [data]
