"""Stores for problems and experiences, the choice of the next problems, and operators on experiences.

`stores/` holds groups between collector and learner, and `curriculum/` chooses problems. `trinity/` has the same under
Trinity-RFT's names, which are imported only when one of them is asked for.
"""

from typing import TYPE_CHECKING, Any

from ding_llm.config.schema import OperatorConfig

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
from .curriculum.task_pipeline import difficulty_score, quality_score
from .factory import experience_buffer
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
from .stores.sql_engine import init_engine
from .stores.sql_models import DPODataModel, ExperienceModel, SFTDataModel, TaskModel
from .stores.store import BufferedData, BufferShortage, Demand, Store, is_database_url, is_json_file
from .stores.stored import StoredRollouts

if TYPE_CHECKING:
    from .trinity import (
        AsyncPriorityQueue,
        AsyncQueue,
        BaseFileReader,
        BufferReader,
        BufferWriter,
        DataJuicerServiceConfig,
        DPOFormatter,
        DummyProgressBar,
        ExperienceBufferConfig,
        ExperienceFileReader,
        ExperienceFormatter,
        ExperiencePipeline,
        ExperiencePipelineConfig,
        FileStorage,
        FormatConfig,
        JSONReader,
        JSONWriter,
        QueueBuffer,
        QueueReader,
        QueueStorage,
        QueueWriter,
        ReplayBufferConfig,
        SFTFormatter,
        SQLExperienceStorage,
        SQLReader,
        SQLRolloutStorage,
        SQLStorage,
        SQLTaskStorage,
        SQLWriter,
        StorageConfig,
        TaskFileReader,
        TaskFormatter,
        TaskPipeline,
        TaskPipelineConfig,
        TaskSelectorConfig,
        TasksetConfig,
        check_and_run_task_pipeline,
        get_buffer_reader,
        get_buffer_writer,
        get_input_buffers,
        retry_session,
    )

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


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import trinity

    return getattr(trinity, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
