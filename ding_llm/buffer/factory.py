"""Makes the stores that a run's config describes."""

from pathlib import Path

from ding_llm._core.log import logger
from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.schema import BufferConfig
from ding_llm.errors import InputError

from .stores.jsonl import JsonlStore
from .stores.queue import FifoQueue, QueueStore
from .stores.replay import ReplayQueue
from .stores.sql_run import SQLRunStore
from .stores.store import Store, is_json_file

INPUT_TABLE = "pipeline_input"
"""The table that `buffer.input_save_path` gets, if that is a database."""


def experience_buffer(cfg: ConfigLike) -> Store:
    """A new buffer for `data_pusher` and `offpolicy_data_fetcher`, as the config's `buffer` section describes it."""
    cfg = load_config(cfg)
    if cfg.buffer.storage_type == "queue":
        return _queue(cfg)
    store = SQLRunStore(cfg.buffer.model_copy(update={"path": buffer_path(cfg)}))
    # Only a table that is named is looked into, as that would make the default file.
    if cfg.buffer.path and not cfg.resume and (waiting := store.count()):
        logger.warning("%s already holds %d groups, which are offered to this run too.", store.name, waiting)
    return store


def buffer_path(cfg: Config) -> str | None:
    """`buffer.path`, which for SQL defaults to a file in the run folder."""
    if cfg.buffer.path or cfg.buffer.storage_type != "sql":
        return cfg.buffer.path or None
    return f"sqlite:///{Path(cfg.out).expanduser().absolute() / 'buffer.db'}"


def open_log(path: str, table: str) -> Store:
    """A store that only gets copies: a JSONL file, or a table of a database."""
    if "://" in path:
        return SQLRunStore(BufferConfig(name=table, path=path)).connect()
    if is_json_file(path):
        return JsonlStore(path)
    raise InputError(f"{path!r} can hold no copy of experiences. Name a .jsonl file, or a URL such as sqlite:///FILE.")


def _queue(cfg: Config) -> QueueStore:
    settings = cfg.buffer
    replay = settings.replay
    queue: QueueStore
    if replay.enable:
        args = replay.priority_fn_args
        if replay.priority_fn == "decay_limit_randomization":
            args = {"seed": cfg.seed} | args
        queue = ReplayQueue(settings.capacity_groups, replay.reuse_cooldown_time, replay.priority_fn, args)
    else:
        queue = FifoQueue(settings.capacity_groups)
    queue.name = settings.name or queue.name
    if settings.path:
        queue.mirror = open_log(settings.path, settings.name or "experiences")
    return queue
