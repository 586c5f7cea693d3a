"""From a config to its store, reader or writer."""

from ding_llm._core.log import logger
from ding_llm.config import ConfigLike, load_config
from ding_llm.errors import InputError

from .access import BufferReader, BufferWriter
from .config import ExperienceBufferConfig, StorageLike, buffer_config, storage_config
from .stores.file import ExperienceFileReader, FileStorage, JSONReader, JSONWriter, TaskFileReader
from .stores.queue import QueueReader, QueueStorage, QueueWriter
from .stores.sql import SQLReader, SQLWriter
from .stores.sql_run import RunStorage
from .stores.store import Store, is_json_file


def get_buffer_reader(config: StorageLike) -> BufferReader:
    """Readers and writers share a store if their configs have the same name, and for files and SQL the same path."""
    config = storage_config(config)
    if config.storage_type != "file":
        return QueueReader(config) if config.storage_type == "queue" else SQLReader(config)
    if config.schema_type is None:
        return TaskFileReader(config)
    return JSONReader(config) if config.schema_type == "experience" else ExperienceFileReader(config)


def get_buffer_writer(config: StorageLike) -> BufferWriter:
    config = storage_config(config)
    return {"file": JSONWriter, "queue": QueueWriter, "sql": SQLWriter}[config.storage_type](config)


def experience_buffer(cfg: ConfigLike) -> Store:
    """A new buffer for `data_pusher` and `offpolicy_data_fetcher`, as the config's `buffer` section describes it."""
    cfg = load_config(cfg)
    config = buffer_config(cfg)
    replay = config.replay_buffer
    if config.storage_type == "queue":
        if replay.priority_fn == "decay_limit_randomization":
            replay.priority_fn_args = {"seed": cfg.seed} | replay.priority_fn_args
        return QueueStorage(config)
    storage = RunStorage(config)
    # The default file is made by the first write, so that a run which fails to start leaves nothing behind.
    if cfg.buffer.path and not cfg.resume and (waiting := storage.count()):
        logger.warning("%s already holds %d groups, which are offered to this run too.", storage.name, waiting)
    return storage


def open_log(path: str, table: str) -> Store:
    """A store that only gets copies: a JSONL file, or a table of a database."""
    if "://" in path:
        return RunStorage(ExperienceBufferConfig(name=table, storage_type="sql", path=path)).connect()
    if is_json_file(path):
        return FileStorage({"path": path})
    raise InputError(f"{path!r} can hold no copy of experiences. Name a .jsonl file, or a URL such as sqlite:///FILE.")
