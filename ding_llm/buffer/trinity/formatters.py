"""Rows as problems, examples or pairs, by the column names of a `FormatConfig`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ding_llm.config.schema import Config, DataConfig
from ding_llm.data import Experience, Problem
from ding_llm.data.chat.encoder import PromptEncoder
from ding_llm.data.chat.transcript import Transcriber
from ding_llm.data.columns import CONVERSATION_KEYS, columns_of, find_column, matching
from ding_llm.data.layouts import Sample, read_examples, read_pairs, read_problems
from ding_llm.data.offline import OfflineDataset, encode_samples
from ding_llm.data.readers import Rows
from ding_llm.errors import InputError, one_of
from ding_llm.model.image_processor import ImageProcessor, image_processor
from ding_llm.model.source import ModelSource, tokenizer_and_stop_ids
from ding_llm.rewards import REWARD_FN
from ding_llm.rollout.episodes.workflows import workflow_names
from ding_llm.rollout.options import checked_options

from .config import FormatConfig, StorageConfig, StorageLike, storage_config

_DEFAULTS = FormatConfig()
_STANDARD_COLUMNS = {
    "messages_key": "messages",
    "tools_key": "tools",
    "chosen_key": "chosen",
    "rejected_key": "rejected",
}
# The fields of a `StorageConfig` that go into each problem's `settings`.
_PROBLEM_SETTINGS = {"repeat_times", "rollout_args", "workflow_args", "reward_fn_args", "is_eval"}


def _standardised(settings: FormatConfig, name: str, rows: Rows) -> tuple[DataConfig, Rows]:
    """The `data` keys that mean the same, and the rows with the usual names for columns that have no such key."""
    if settings.video_key:
        raise InputError("Only text and images are supported. Unset video_key.")
    columns = columns_of(rows)

    def column(key: str) -> str | None:
        given = getattr(settings, key)
        if given == getattr(_DEFAULTS, key):
            return given if given in columns else None
        return find_column(name, columns, f"format.{key}", given)

    renamed: dict[str, str] = {}
    for key, standard in _STANDARD_COLUMNS.items():
        found = column(key)
        if found is not None and found != standard:
            renamed[found] = standard
    ignored: set[str | None] = set()
    if settings.prompt_type == "plaintext" and column("prompt_key"):  # A row may hold a conversation too.
        ignored = {column("messages_key"), *matching(columns, CONVERSATION_KEYS)}
    if renamed or ignored & set(columns):
        ignored |= set(renamed.values()) - renamed.keys()
        rows = [
            (where, {renamed.get(key, key): value for key, value in row.items() if key not in ignored})
            for where, row in rows
        ]
    data = DataConfig(
        prompt_key=column("prompt_key"),
        answer_key=column("response_key"),
        image_key=settings.image_key,
        system_prompt=settings.system_prompt,
        system_prompt_key=column("system_prompt_key"),
        train_on="replies" if settings.enable_concatenated_multi_turn else "last_reply",
    )
    return data, rows


class TaskFormatter:
    """Makes problems of rows. A row may name a built-in or registered workflow and reward of its own."""

    def __init__(self, config: StorageLike) -> None:
        self.config = storage_config(config)
        checked_options(self.config.rollout_args, "rollout_args")

    def format(self, sample: Mapping[str, Any]) -> Problem:
        return self.format_rows("The sample", [("the sample", sample)])[0]

    def format_rows(self, name: str, rows: Rows) -> list[Problem]:
        settings = self.config.format
        data, rows = _standardised(settings, name, rows)
        problems = read_problems(data, name, rows)
        shared = self.config.model_dump(include=_PROBLEM_SETTINGS)
        columns = columns_of(rows)
        workflow_key = find_column(name, columns, "format.workflow_key", settings.workflow_key)
        reward_key = find_column(name, columns, "format.reward_fn_key", settings.reward_fn_key)
        for problem in problems:
            own = {"workflow": self.config.default_workflow_type, "reward_fn": self.config.default_reward_fn_type}
            # Only names, never a path to a file: data must not choose code to run.
            if workflow_key and (workflow := problem.row.get(workflow_key)):
                own["workflow"] = one_of(f"workflow in {problem.where}:", workflow, workflow_names())
            if reward_key and (reward := problem.row.get(reward_key)):
                own["reward_fn"] = one_of(f"reward in {problem.where}:", reward, list(REWARD_FN))
            problem.settings = {key: value for key, value in (shared | own).items() if value} or None
            problem.system_prompt = problem.system_prompt or settings.system_prompt
            if settings.reply_prefix:
                prompt = problem.prompt
                turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                problem.prompt = [*turns, {"role": "assistant", "content": settings.reply_prefix}]
                problem.text_prompt = None
        return problems


class ExperienceFormatter(ABC):
    """Tokenises rows as examples or pairs."""

    def __init__(self, tokenizer_path: str | None, format_config: FormatConfig) -> None:
        if tokenizer_path is None:
            raise InputError("Examples and pairs need a tokenizer. Set tokenizer_path to a Hub id or a folder.")
        self.format_config = format_config
        self.tokenizer, self._stop_ids = tokenizer_and_stop_ids(tokenizer_path)
        self.tokenizer.chat_template = format_config.chat_template or self.tokenizer.chat_template
        self._tokenizer_path = tokenizer_path

    @cached_property
    def _image_processor(self) -> ImageProcessor:
        """That of the model at `tokenizer_path`, as it is published."""
        return image_processor(ModelSource(self._tokenizer_path, "tokenizer_path"), Config())

    @abstractmethod
    def format(self, sample: Mapping[str, Any]) -> Any: ...

    def format_rows(self, name: str, rows: Rows) -> OfflineDataset:
        """One group for each usable row. Each experience has its whole conversation in `info["messages"]`."""
        data, rows = _standardised(self.format_config, name, rows)
        samples = self._samples(data, name, rows)
        encoder = PromptEncoder(self.tokenizer, data, None, lambda: self._image_processor)
        dataset = encode_samples(samples, Transcriber(encoder, self._stop_ids))
        for group in dataset:
            sample = samples[int(group[0].group)]
            if len(sample.replies) == 2 and len(group) > 2:
                raise InputError(
                    f"{sample.problem.where}: the template rewrites earlier turns, so this pair is more than two rows. "
                    "Unset enable_concatenated_multi_turn."
                )
            for place, experience in enumerate(group):
                experience.info["messages"] = sample.messages(sample.replies[place % len(sample.replies)])
        return dataset

    @abstractmethod
    def _samples(self, data: DataConfig, name: str, rows: Rows) -> list[Sample]: ...


class SFTFormatter(ExperienceFormatter):
    """Trains every assistant turn; without `enable_concatenated_multi_turn`, only the last."""

    def format(self, sample: Mapping[str, Any]) -> Experience:
        first, *others = self.format_rows("The sample", [("the sample", sample)])[0]
        if others:
            raise InputError("The template rewrites earlier turns, so this sample is several rows. Use format_rows.")
        return first

    def _samples(self, data: DataConfig, name: str, rows: Rows) -> list[Sample]:
        if "messages" in columns_of(rows) and data.prompt_key is None:  # The reply is among the messages.
            data = data.model_copy(update={"answer_key": None})
        return read_examples(data, name, rows)


class DPOFormatter(ExperienceFormatter):
    def format(self, sample: Mapping[str, Any]) -> list[Experience]:
        """The chosen row and the rejected one."""
        return self.format_rows("The sample", [("the sample", sample)])[0]

    def _samples(self, data: DataConfig, name: str, rows: Rows) -> list[Sample]:
        return read_pairs(data, name, rows)


def experience_formatter(config: StorageConfig) -> ExperienceFormatter:
    formatters = {"sft": SFTFormatter, "dpo": DPOFormatter}
    schema_type = one_of("schema_type", str(config.schema_type), formatters)
    return formatters[schema_type](config.tokenizer_path, config.format)
