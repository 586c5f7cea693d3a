"""Readers and writers of files: datasets to read, and JSON Lines to append experiences to."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from ding_llm._core.log import logger
from ding_llm.buffer.stores.jsonl import JsonlStore
from ding_llm.config.schema import DataConfig
from ding_llm.data import Problem
from ding_llm.data.readers import Part, Rows, read_rows

from .access import BufferReader, StoreReader, StoreWriter
from .config import StorageConfig, StorageLike, storage_config
from .formatters import TaskFormatter, experience_formatter


class DummyProgressBar:
    def update(self, num: int) -> None:
        pass

    def close(self) -> None:
        pass


class BaseFileReader(BufferReader):
    """Goes round a dataset from row `index` on. Batches span epochs; a last short one is kept only for evaluation."""

    def __init__(self, config: StorageConfig, dataset: Sequence[Any]) -> None:
        super().__init__(config)
        self.dataset = dataset
        self.dataset_size = len(dataset)
        self._offset = config.index
        self._bar = tqdm(desc=config.name, unit="row") if config.enable_progress_bar else DummyProgressBar()

    def __len__(self) -> int:
        return self.dataset_size

    def read(self, batch_size: int | None = None) -> list[Any]:
        config = self.config
        size = self._batch_size(batch_size)
        if config.is_eval:
            limit = self.dataset_size
        elif config.total_steps:
            limit = config.total_steps * (config.batch_size or size)
        else:
            limit = self.dataset_size * config.total_epochs
        count = min(size, limit - self._offset)
        if count <= 0 or (count < size and not config.is_eval):
            if count > 0:
                logger.info("The last %d rows of %s make no whole batch, and are left out.", count, config.path)
            self._bar.close()
            raise StopIteration
        batch = self.read_with_indices([(self._offset + index) % self.dataset_size for index in range(count)])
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
        """Copies of these rows, whatever the position."""
        batch: list[Any] = []
        for index in indices:
            row = self.dataset[index]
            if isinstance(row, Problem):
                batch.append(replace(row))
            else:
                batch += [experience.copy() for experience in row]
        return batch

    async def read_with_indices_async(self, indices: Sequence[int]) -> list[Any]:
        return self.read_with_indices(indices)

    def state_dict(self) -> dict[str, Any]:
        return {"current_index": self._offset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._offset = state["current_index"]


def _rows(config: StorageConfig) -> tuple[str, Rows]:
    named = config.format.model_dump(
        include={"prompt_key", "response_key", "messages_key", "chosen_key", "rejected_key"}
    )
    return read_rows(
        config.path,
        Part(config.split, config.subset_name),
        named.values(),
        DataConfig(image_key=config.format.image_key),
    )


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


class FileStorage(JsonlStore):
    """The JSON Lines file at a config's `path`."""

    def __init__(self, config: StorageLike) -> None:
        super().__init__(storage_config(config).path)

    def write(self, data: Sequence[Any]) -> None:
        StoreWriter(StorageConfig(), self).write(data)

    def read(self) -> None:
        raise NotImplementedError("Read a file through get_buffer_reader.")


class JSONReader(StoreReader):
    """Reads the experiences that a `JSONWriter` stored. Each reader has its own position."""

    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, FileStorage(config))


class JSONWriter(StoreWriter):
    def __init__(self, config: StorageConfig) -> None:
        super().__init__(config, FileStorage(config))
