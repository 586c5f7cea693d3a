"""Trinity-RFT's reader, writer and config classes, as adapters over the stores. The engine never imports them."""

from .access import BufferReader, BufferWriter
from .config import (
    DataJuicerServiceConfig,
    ExperienceBufferConfig,
    ExperiencePipelineConfig,
    FormatConfig,
    ReplayBufferConfig,
    StorageConfig,
    TaskPipelineConfig,
    TaskSelectorConfig,
    TasksetConfig,
)
from .experience_pipeline import ExperiencePipeline, get_input_buffers
from .factory import get_buffer_reader, get_buffer_writer
from .files import (
    BaseFileReader,
    DummyProgressBar,
    ExperienceFileReader,
    FileStorage,
    JSONReader,
    JSONWriter,
    TaskFileReader,
)
from .formatters import DPOFormatter, ExperienceFormatter, SFTFormatter, TaskFormatter
from .queues import AsyncPriorityQueue, AsyncQueue, QueueBuffer, QueueReader, QueueStorage, QueueWriter
from .sql import (
    SQLExperienceStorage,
    SQLReader,
    SQLRolloutStorage,
    SQLStorage,
    SQLTaskStorage,
    SQLWriter,
    retry_session,
)
from .task_pipeline import TaskPipeline, check_and_run_task_pipeline

__all__ = [
    "AsyncPriorityQueue",
    "AsyncQueue",
    "BaseFileReader",
    "BufferReader",
    "BufferWriter",
    "DPOFormatter",
    "DataJuicerServiceConfig",
    "DummyProgressBar",
    "ExperienceBufferConfig",
    "ExperienceFileReader",
    "ExperienceFormatter",
    "ExperiencePipeline",
    "ExperiencePipelineConfig",
    "FileStorage",
    "FormatConfig",
    "JSONReader",
    "JSONWriter",
    "QueueBuffer",
    "QueueReader",
    "QueueStorage",
    "QueueWriter",
    "ReplayBufferConfig",
    "SFTFormatter",
    "SQLExperienceStorage",
    "SQLReader",
    "SQLRolloutStorage",
    "SQLStorage",
    "SQLTaskStorage",
    "SQLWriter",
    "StorageConfig",
    "TaskFileReader",
    "TaskFormatter",
    "TaskPipeline",
    "TaskPipelineConfig",
    "TaskSelectorConfig",
    "TasksetConfig",
    "check_and_run_task_pipeline",
    "get_buffer_reader",
    "get_buffer_writer",
    "get_input_buffers",
    "retry_session",
]
