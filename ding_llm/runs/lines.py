"""JSONL files that another process appends to, and cuts back when it resumes."""

import json
import re
import threading
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_TAIL_BYTES = 1 << 16


def parse(line: bytes) -> dict[str, Any] | None:
    """The line's object; None if it holds none."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


class _GrowingFile(ABC):
    """Reads each line of a file once, and starts over if what it has read is no longer there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._forget()

    def _forget(self) -> None:
        self.damaged: set[int] = set()
        """Where the lines begin that cannot be read."""
        self._edition = object()
        self._end = 0
        self._tail = b""  # The last bytes before `_end`, which show whether the file is still the same.

    def edition(self) -> object:
        """A value that stays the same for as long as the file only grows."""
        with self._lock:
            self._catch_up()
            return self._edition

    @abstractmethod
    def _take(self, line: bytes, start: int) -> bool:
        """Take note of the line that begins at byte `start`. Return False if it is damaged."""

    def _catch_up(self) -> None:
        try:
            with self.path.open("rb") as file:
                # The size would not tell: a resumed run may have grown past its old end already.
                file.seek(self._end - len(self._tail))
                if file.read(len(self._tail)) != self._tail:
                    self._forget()
                self._read_on(file)
        except FileNotFoundError:
            if self._end:
                self._forget()

    def _read_on(self, file: BinaryIO) -> None:
        file.seek(self._end)
        for line in (line for chunk in file for line in chunk.splitlines(keepends=True)):  # Also at a lone CR.
            if not line.endswith((b"\n", b"\r")) and parse(line) is None:  # It is being written.
                return
            if line.removeprefix(BOM_UTF8).strip() and not self._take(line, self._end):
                self.damaged.add(self._end)
            self._end += len(line)
            self._tail = (self._tail + line)[-_TAIL_BYTES:]


class Records(_GrowingFile):
    """A small file, held whole."""

    def read(self) -> list[dict[str, Any]]:
        with self._lock:
            self._catch_up()
            return [dict(record) for record in self._records]

    def _forget(self) -> None:
        super()._forget()
        self._records: list[dict[str, Any]] = []

    def _take(self, line: bytes, start: int) -> bool:
        record = parse(line)
        if record is not None:
            self._records.append(record)
        return record is not None


class Merged(_GrowingFile):
    """A file whose lines each add to one mapping, under `key`. An entry that is true stays so."""

    def __init__(self, path: Path, key: str) -> None:
        super().__init__(path)
        self._key = key

    def find(self, names: Iterable[str]) -> dict[str, Any]:
        """The entries that it has of these names."""
        with self._lock:
            self._catch_up()
            return {name: self._entries[name] for name in names if name in self._entries}

    def _forget(self) -> None:
        super()._forget()
        self._entries: dict[str, Any] = {}

    def _take(self, line: bytes, start: int) -> bool:
        entries = (parse(line) or {}).get(self._key)
        if not isinstance(entries, dict):
            return False
        self._entries |= {name: self._entries.get(name) or value for name, value in entries.items()}
        return True


class Indexed(_GrowingFile):
    """A file of any size, of which only the byte ranges of each value of `key` are held."""

    def __init__(self, path: Path, key: str) -> None:
        super().__init__(path)
        self._key = key
        self._opening = re.compile(rb'\{"%b": (\d+),' % key.encode())

    def values(self) -> list[int]:
        with self._lock:
            self._catch_up()
            return sorted(self._ranges)

    def read(self, value: int | None = None) -> Iterator[dict[str, Any]]:
        """The records of one value, or of all from the highest down."""
        with self._lock:
            self._catch_up()
            wanted = sorted(self._ranges, reverse=True) if value is None else [value]
            ranges = [(number, *span) for number in wanted for span in self._ranges.get(number, ())]
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for number, start, end in ranges:
                file.seek(start)
                for line in file.read(end - start).splitlines(keepends=True):
                    if (record := parse(line)) is None:
                        self.damaged.add(start)
                    elif record.get(self._key) == number:  # Otherwise the file was cut back just now.
                        yield record
                    start += len(line)

    def _forget(self) -> None:
        super()._forget()
        self._ranges: dict[int, list[tuple[int, int]]] = {}

    def _take(self, line: bytes, start: int) -> bool:
        # Our own lines begin with the key, which spares parsing their tokens.
        opening = self._opening.match(line)
        value = int(opening[1]) if opening else (parse(line) or {}).get(self._key)
        if not isinstance(value, int):
            return False
        ranges = self._ranges.setdefault(value, [])
        end = start + len(line)
        if ranges and ranges[-1][1] == start:
            start = ranges.pop()[0]
        ranges.append((start, end))
        return True
