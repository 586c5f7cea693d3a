"""Stores for problems and experiences, the choice of the next problems, and operators on experiences."""

from ding_llm.config.schema import OperatorConfig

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
from .curriculum.estimators import BaseBetaPREstimator, InterpolationBetaPREstimator
from .curriculum.scheduler import Taskset, TasksetScheduler, load_tasksets
from .curriculum.selectors import (
    SELECTORS,
    BaseSelector,
    DifficultyBasedSelector,
    OfflineEasy2HardSelector,
    RandomSelector,
    SequentialSelector,
    ShuffleSelector,
)
from .curriculum.task_pipeline import TaskPipeline, check_and_run_task_pipeline, difficulty_score, quality_score
from .experience_pipeline import ExperiencePipeline, get_input_buffers
from .factory import experience_buffer, get_buffer_reader, get_buffer_writer
from .formatters import DPOFormatter, ExperienceFormatter, SFTFormatter, TaskFormatter
from .operators import (
    EXPERIENCE_OPERATORS,
    DataJuicerOperator,
    ExperienceOperator,
    PassRateCalculator,
    RewardFilter,
    RewardShapingMapper,
    RewardSTDFilter,
)
from .priority import PRIORITY_FUNC, LinearDecayPriority, LinearDecayUseCountControlPriority, PriorityFunction
from .stores.file import (
    BaseFileReader,
    DummyProgressBar,
    ExperienceFileReader,
    FileStorage,
    JSONReader,
    JSONWriter,
    TaskFileReader,
)
from .stores.memory import AsyncPriorityQueue, AsyncQueue
from .stores.queue import QueueReader, QueueStorage, QueueWriter
from .stores.queue_base import QueueBuffer
from .stores.sql import SQLExperienceStorage, SQLReader, SQLTaskStorage, SQLWriter
from .stores.sql_client import SQLStorage
from .stores.sql_engine import init_engine, retry_session
from .stores.sql_models import DPODataModel, ExperienceModel, SFTDataModel, TaskModel
from .stores.sql_rollouts import SQLRolloutStorage
from .stores.store import BufferedData, BufferShortage, Demand, Store, is_database_url, is_json_file
from .stores.stored import StoredRollouts

__all__ = [
    "EXPERIENCE_OPERATORS",
    "PRIORITY_FUNC",
    "SELECTORS",
    "AsyncPriorityQueue",
    "AsyncQueue",
    "BaseBetaPREstimator",
    "BaseFileReader",
    "BaseSelector",
    "BufferReader",
    "BufferShortage",
    "BufferWriter",
    "BufferedData",
    "DPODataModel",
    "DPOFormatter",
    "DataJuicerOperator",
    "DataJuicerServiceConfig",
    "Demand",
    "DifficultyBasedSelector",
    "DummyProgressBar",
    "ExperienceBufferConfig",
    "ExperienceFileReader",
    "ExperienceFormatter",
    "ExperienceModel",
    "ExperienceOperator",
    "ExperiencePipeline",
    "ExperiencePipelineConfig",
    "FileStorage",
    "FormatConfig",
    "InterpolationBetaPREstimator",
    "JSONReader",
    "JSONWriter",
    "LinearDecayPriority",
    "LinearDecayUseCountControlPriority",
    "OfflineEasy2HardSelector",
    "OperatorConfig",
    "PassRateCalculator",
    "PriorityFunction",
    "QueueBuffer",
    "QueueReader",
    "QueueStorage",
    "QueueWriter",
    "RandomSelector",
    "ReplayBufferConfig",
    "RewardFilter",
    "RewardSTDFilter",
    "RewardShapingMapper",
    "SFTDataModel",
    "SFTFormatter",
    "SQLExperienceStorage",
    "SQLReader",
    "SQLRolloutStorage",
    "SQLStorage",
    "SQLTaskStorage",
    "SQLWriter",
    "SequentialSelector",
    "ShuffleSelector",
    "StorageConfig",
    "Store",
    "StoredRollouts",
    "TaskFileReader",
    "TaskFormatter",
    "TaskModel",
    "TaskPipeline",
    "TaskPipelineConfig",
    "TaskSelectorConfig",
    "Taskset",
    "TasksetConfig",
    "TasksetScheduler",
    "check_and_run_task_pipeline",
    "difficulty_score",
    "experience_buffer",
    "get_buffer_reader",
    "get_buffer_writer",
    "get_input_buffers",
    "init_engine",
    "is_database_url",
    "is_json_file",
    "load_tasksets",
    "quality_score",
    "retry_session",
]
