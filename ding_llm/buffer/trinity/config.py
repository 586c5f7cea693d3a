"""The settings of one store, selector or pipeline. A run uses its `Config` instead."""

from typing import Any, Literal, TypeAlias

from pydantic import Field

from ding_llm.buffer.curriculum.selectors import SelectorConfig
from ding_llm.buffer.factory import buffer_path
from ding_llm.config.schema import (
    Config,
    Count,
    CurationConfig,
    OperatorConfig,
    PathText,
    ReplayConfig,
    Section,
    Weight,
    Whole,
)


class ReplayBufferConfig(ReplayConfig):
    reuse_cooldown_time: Weight | None = None


class TaskSelectorConfig(SelectorConfig):
    """A task set's selector, with its seed and arguments."""


class FormatConfig(Section):
    """A column that is left at its default is guessed, as it is for `data.path`."""

    prompt_type: Literal["messages", "plaintext"] = "messages"
    prompt_key: str = "prompt"
    response_key: str = "response"
    messages_key: str = "message"
    tools_key: str = "tools"
    chosen_key: str = "chosen"
    rejected_key: str = "rejected"
    enable_concatenated_multi_turn: bool = True
    system_prompt_key: str | None = None
    system_prompt: str | None = None
    image_key: str | None = None
    video_key: str | None = None
    reply_prefix: str | None = None
    workflow_key: str | None = None
    reward_fn_key: str | None = None
    chat_template: str | None = None


class StorageConfig(Section):
    name: str = ""
    storage_type: Literal["file", "queue", "sql"] = "file"
    path: PathText | None = None
    schema_type: Literal["experience", "sft", "dpo"] | None = None
    """None: problems."""
    batch_size: Count | None = None
    index: Whole = 0
    total_epochs: Count = 1
    total_steps: Count | None = None
    is_eval: bool = False
    split: str = "train"
    subset_name: str | None = None
    format: FormatConfig = Field(default_factory=FormatConfig)
    capacity: Count = 10_000
    """In groups."""
    max_read_timeout: Weight = 1800
    """Seconds that a read may wait for data, or a write for room."""
    replay_buffer: ReplayBufferConfig = Field(default_factory=ReplayBufferConfig)
    max_retry_times: Count = 3
    max_retry_interval: Weight = 1
    lease_seconds: float = Field(default=60, gt=0)
    """For SQL: after so long without a sign of life, a process counts as dead and its batch is offered again."""
    wait_for_rewards: bool = False
    """For SQL: hold a group back until each of its rows has a reward."""
    tokenizer_path: PathText | None = None
    enable_progress_bar: bool = False
    repeat_times: Count | None = None
    default_workflow_type: str | None = None
    default_reward_fn_type: str | None = None
    rollout_args: dict[str, Any] = Field(default_factory=dict)
    workflow_args: dict[str, Any] = Field(default_factory=dict)
    reward_fn_args: dict[str, Any] = Field(default_factory=dict)
    task_selector: TaskSelectorConfig = Field(default_factory=TaskSelectorConfig)

    def to_storage_config(self) -> "StorageConfig":
        return StorageConfig(**self.model_dump())


class TasksetConfig(StorageConfig):
    schema_type: None = None


class ExperienceBufferConfig(StorageConfig):
    storage_type: Literal["file", "queue", "sql"] = "queue"
    schema_type: Literal["experience", "sft", "dpo"] = "experience"


class ExperiencePipelineConfig(Section):
    operators: list[OperatorConfig] = Field(default_factory=list)
    save_input: bool = True
    input_save_path: PathText | None = None
    inputs: dict[str, StorageConfig] = Field(default_factory=dict)
    output: StorageConfig | None = None


class TaskPipelineConfig(CurationConfig):
    inputs: list[PathText] = Field(default_factory=list)
    output: StorageConfig | None = None
    """Its `path` is the folder for `output.jsonl`."""


class DataJuicerServiceConfig(Section):
    """Data-Juicer runs in a child process, so only the defaults are accepted."""

    server_url: None = None
    auto_start: bool = False
    port: None = None


StorageLike: TypeAlias = StorageConfig | dict[str, Any]


def storage_config(config: StorageLike) -> StorageConfig:
    return config if isinstance(config, StorageConfig) else StorageConfig(**config)


def buffer_config(cfg: Config) -> ExperienceBufferConfig:
    """The run's `buffer` section under these names."""
    settings = cfg.buffer
    return ExperienceBufferConfig(
        name=settings.name,
        storage_type=settings.storage_type,
        path=buffer_path(cfg),
        capacity=settings.capacity_groups,
        max_retry_times=settings.max_retry_times,
        max_retry_interval=settings.max_retry_interval,
        lease_seconds=settings.lease_seconds,
        wait_for_rewards=settings.wait_for_rewards,
        replay_buffer=ReplayBufferConfig(**settings.replay.model_dump()),
    )
