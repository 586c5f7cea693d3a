"""Files as stores: datasets to read, and JSON Lines to append experiences to."""

import asyncio
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from ding_llm._core.log import logger
from ding_llm._core.log_files import rewind, synced_size
from ding_llm.buffer.access import BufferReader, StoreReader, StoreWriter
from ding_llm.buffer.config import StorageConfig, StorageLike, storage_config
from ding_llm.buffer.formatters import TaskFormatter, experience_formatter
from ding_llm.data import Experience, Problem
from ding_llm.data.experience import is_group
from ding_llm.data.readers.sources import Part, read_rows
from ding_llm.data.records import from_record, to_record, to_text
from ding_llm.errors import InputError

from .store import BufferedData, Demand, References, Store, is_json_file

_VERSION = 1
_references: dict[Path, References] = defaultdict(References)


class DummyProgressBar:
    def update(self, num: int) -> None:
        pass

    def close(self) -> None:
        pass


class BaseFileReader(BufferReader):
    """Goes round a dataset from row `index` on. Batches span epochs; a last short one is kept only for evaluation."""

    def __init__(self, config: StorageConfig, dataset: Sequence[Any]) -> None:
        super().__init__(config)
        self.dataset, self.dataset_size = dataset, len(dataset)
        self._offset = config.index
        self._bar = tqdm(desc=config.name, unit="row") if config.enable_progress_bar else DummyProgressBar()

    def __len__(self) -> int:
        return self.dataset_size

    def read(self, batch_size: int | None = None) -> list[Any]:
        config, size = self.config, self._size(batch_size)
        limit = self.dataset_size * (1 if config.is_eval else config.total_epochs)
        if config.total_steps and not config.is_eval:
            limit = config.total_steps * (config.batch_size or size)
        count = min(size, limit - self._offset)
        if count <= 0 or (count < size and not config.is_eval):
            if count > 0:
                logger.info("The last %d rows of %s make no whole batch, and are left out.", count, config.path)
            self._bar.close()
            raise StopIteration
        batch = self.read_with_indices([(self._offset + at) % self.dataset_size for at in range(count)])
        self._offset += count
        self._bar.update(count)
        return batch

    async def read_async(self, batch_size: int | None = None) -> list[Any]:
        await asyncio.sleep(0)  # The rows are in memory, so this is all the waiting that there is.
        try:
            return self.read(batch_size)
        except StopIteration:
            raise StopAsyncIteration from None

    def read_with_indices(self, indices: Sequence[int]) -> list[Any]:
        """These rows, whatever the position."""
        rows = [self.dataset[index] for index in indices]
        return [
            each for row in rows for each in ([replace(row)] if isinstance(row, Problem) else map(Experience.copy, row))
        ]

    async def read_with_indices_async(self, indices: Sequence[int]) -> list[Any]:
        return self.read_with_indices(indices)

    def state_dict(self) -> dict[str, Any]:
        return {"current_index": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offset = state["current_index"]


def _rows(config: StorageConfig) -> Any:
    named = config.format.model_dump(
        include={"prompt_key", "response_key", "messages_key", "chosen_key", "rejected_key"}
    )
    return read_rows(config.path, Part(config.split, config.subset_name), named.values())


class TaskFileReader(BaseFileReader):
    """Reads `Problem`s."""

    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, TaskFormatter(config).format_rows(*_rows(config)))


class ExperienceFileReader(BaseFileReader):
    """Reads examples or pairs as experiences. A pair counts as one row of a batch, and comes as two, chosen first."""

    def __init__(self, config: StorageConfig) -> None:
        super().__init__(
            config.model_copy(update={"is_eval": False}), experience_formatter(config).format_rows(*_rows(config))
        )


class FileStorage(Store):
    """One JSON object per line. An experience's line says how many of its group follow, so a torn write is found."""

    def __init__(self, config: StorageLike) -> None:
        path = storage_config(config).path
        if not path or not is_json_file(path):
            raise InputError(f"A file store needs a path that ends in .jsonl or .json, not {path!r}.")
        super().__init__(path)
        self._path = Path(path).expanduser().resolve()
        self._references = _references[self._path]
        self._offset = self._line = 0

    def write(self, data: Sequence[Any]) -> None:
        StoreWriter(StorageConfig(), self).write(data)

    def read(self) -> None:
        raise NotImplementedError("Read a file through get_buffer_reader.")

    def offer(self, items: list[BufferedData]) -> bool:
        if self._references.closed:
            raise self._closed_error()
        text = "".join(to_text(record) + "\n" for item in items for record in _records(item.data)).encode()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self._path.with_name(f".{self._path.name}.lock"), 60), self._path.open("a+b", 0) as file:
                end = file.seek(0, os.SEEK_END)
                file.seek(max(end - 1, 0))
                # A writer that was killed may have left half a line.
                unwritten = memoryview(text if file.read(1) in (b"", b"\n") else b"\n" + text)
                try:
                    while unwritten:
                        unwritten = unwritten[file.write(unwritten) :]
                except OSError:
                    file.truncate(end)
                    raise
        except Timeout:
            raise TimeoutError(f"Another process has held {self.name} for a minute. Check on it.") from None
        return True

    def take(self, demand: Demand) -> list[BufferedData]:
        found: list[BufferedData] = []
        position, stale, torn = (self._offset, self._line), 0, 0

        def sizes() -> Iterator[int]:
            nonlocal position, stale, torn
            for group, position in self._groups():  # noqa: B007
                if not group:
                    torn += 1
                elif (BufferedData(group).version() or 0) < demand.min_version:
                    stale += 1
                else:
                    found.append(BufferedData(group))
                    yield len(group)

        if not demand.items_needed(sizes()) and found:
            return []
        self._offset, self._line = position
        self._counts.update({"stale_groups": stale, "torn_writes": torn})
        if torn:
            logger.warning(
                "%s: skipped what %d unfinished writes left before line %d.", self.name, torn, self._line + 1
            )
        return found

    def count(self, min_version: int = 0) -> int:
        return sum(bool(group) and (BufferedData(group).version() or 0) >= min_version for group, _ in self._groups())

    def acquire(self) -> int:
        return self._references.add(1)

    def release(self) -> int:
        return self._references.add(-1)

    def complete(self) -> bool:
        """A file is read as it stands, unless a writer of this process holds it."""
        return self._references.count == 0

    def mark(self) -> dict[str, Any]:
        return {"size": synced_size(self._path)}

    def rewind(self, mark: dict[str, Any]) -> None:
        rewind(self._path, mark["size"])

    def state_dict(self) -> dict[str, Any]:
        return {"offset": self._offset, "line": self._line}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offset, self._line = state["offset"], state["line"]

    def _groups(self) -> Iterator[tuple[list[Experience], tuple[int, int]]]:
        """Each group from the position on, with the position after it. An empty one stands for a torn write."""
        if not self._path.exists():
            if self.complete() and not self._references.closed:
                raise InputError(f"The file {self.name} does not exist. Check the path; it starts from {Path.cwd()}.")
            return
        with self._path.open("rb") as file:
            offset, group = file.seek(self._offset), list[Experience]()
            for number, line in enumerate(file, self._line + 1):
                before, offset, where = (offset, number - 1), offset + len(line), f"{self.name}, line {number}"
                try:
                    record = json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    if not line.startswith(b'{"version"'[: len(line.rstrip())]):
                        raise InputError(f"{where}: not valid JSON. Correct or remove the line.") from None
                    if line.endswith(b"\n"):  # Otherwise it may still be growing.
                        group = []
                        yield [], (offset, number)
                    continue
                if record is None:
                    continue
                experience = from_record(record, where)
                if record.get("version", _VERSION) != _VERSION:
                    raise InputError(f"{where} has format version {record['version']}. Upgrade ding_llm to read it.")
                place, size = record.get("member", (0, 1))
                if place != len(group):
                    group = []
                    yield [], before if place == 0 else (offset, number)
                if place == len(group):
                    group.append(experience)
                if len(group) == size:
                    yield group, (offset, number)
                    group = []


def _records(data: Any) -> list[Any]:
    if not is_group(data):
        return [data.row or {"prompt": data.prompt, "answer": data.answer} if isinstance(data, Problem) else data]
    return [{"version": _VERSION, "member": (place, len(data)), **to_record(each)} for place, each in enumerate(data)]


class JSONReader(StoreReader):
    """Reads the experiences that a `JSONWriter` stored. Each reader has its own position."""

    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, FileStorage(config))


class JSONWriter(StoreWriter):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, FileStorage(config))
