"""From a `StorageConfig` to its reader or writer."""

from .access import BufferReader, BufferWriter
from .config import StorageLike, storage_config
from .files import ExperienceFileReader, JSONReader, JSONWriter, TaskFileReader
from .queues import QueueReader, QueueWriter
from .sql import SQLReader, SQLWriter


def get_buffer_reader(config: StorageLike) -> BufferReader:
    """Readers and writers share a store if their configs have the same name, and for files and SQL the same path."""
    config = storage_config(config)
    if config.storage_type == "queue":
        return QueueReader(config)
    if config.storage_type == "sql":
        return SQLReader(config)
    if config.schema_type is None:
        return TaskFileReader(config)
    if config.schema_type == "experience":
        return JSONReader(config)
    return ExperienceFileReader(config)


def get_buffer_writer(config: StorageLike) -> BufferWriter:
    config = storage_config(config)
    writer_class = {"file": JSONWriter, "queue": QueueWriter, "sql": SQLWriter}[config.storage_type]
    return writer_class(config)
