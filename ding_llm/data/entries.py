"""Sets of problems that a config lists, for training or for evaluation."""

from collections.abc import Sequence
from pathlib import Path

from ding_llm.config import Config
from ding_llm.config.schema import DataConfig, TasksetEntry
from ding_llm.errors import InputError
from ding_llm.scrub import hide_forms

from .problems import Problem, may_lack_prompts, to_problems
from .readers.sources import Rows


def named_entries(entries: Sequence[TasksetEntry]) -> dict[str, TasksetEntry]:
    named: dict[str, TasksetEntry] = {}
    for number, entry in enumerate(entries):
        source = hide_forms(entry.path) if entry.path else (entry.env or "seeds").rpartition(":")[2]
        name = entry.name or Path(source).name.partition(".")[0]
        named[name + f"_{number}" * (name in named)] = entry
    return named


def entry_data(cfg: Config, entry: TasksetEntry) -> DataConfig:
    if not entry.path and not may_lack_prompts(cfg, entry):
        raise InputError("A set of problems has no `path`. Give it one, or an `env` whose seeds they are.")
    own = entry.model_dump(exclude_none=True, include=set(DataConfig.model_fields))
    if entry.selector:  # The features and arguments of `data` are for its selector.
        own = {"feature_keys": [], "selector_args": {}} | own
    return cfg.data.model_copy(
        update=own | ({} if entry.path else {"prompt_key": None, "answer_key": None, "workflow_key": None})
    )


def entry_problems(cfg: Config, entry: TasksetEntry, name: str, rows: Rows) -> list[Problem]:
    problems = to_problems(entry_data(cfg, entry), name, rows, needs_prompts=not may_lack_prompts(cfg, entry))
    settings = entry.workflow_settings() | ({"reward_fn": entry.model_dump()["reward"]} if entry.reward else {})
    for each in problems:
        each.system_prompt, each.settings = each.system_prompt or entry.system_prompt, settings or None
    return problems
