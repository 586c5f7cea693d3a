"""Makes what a config trains or evaluates on, from the rows that `read_rows` gives."""

from collections.abc import Sequence
from pathlib import Path

from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.config.schema import DataConfig, TasksetEntry, WorkflowEntry
from ding_llm.errors import InputError
from ding_llm.scrub import hide_forms

from .layouts import Sample, read_examples, read_pairs, read_problems
from .problems import Problem, ProblemSource
from .readers import Part, Rows, read_rows


def load_problems(cfg: ConfigLike, source: ProblemSource | None = None, part: Part | None = None) -> list[Problem]:
    """Read and check the problems of a file, folder, Hub id, `datasets.Dataset` or list; by default, `data.path`."""
    cfg = load_config(cfg)
    name, rows = read_rows(source, part, data=cfg.data)
    return to_problems(cfg, name, rows)


def to_problems(
    cfg: Config, name: str, rows: Rows, entry: TasksetEntry | None = None, has_env: bool = False
) -> list[Problem]:
    """The rows as problems, with the settings of their `entry` in `data.tasksets` or `eval.sets`, if they have one.

    `has_env` says that an environment from outside the config plays them, so that they need no prompt.
    """
    needs_prompts = not (has_env or may_lack_prompts(cfg, entry))
    if entry is None:
        return read_problems(cfg.data, name, rows, needs_prompts)
    problems = read_problems(entry_data(cfg, entry), name, rows, needs_prompts)
    settings = entry.workflow_settings()
    if entry.reward:
        settings = settings | {"reward_fn": entry.model_dump()["reward"]}
    for problem in problems:
        problem.system_prompt = problem.system_prompt or entry.system_prompt
        problem.settings = settings or None
    return problems


def to_samples(cfg: Config, name: str, rows: Rows, pairs: bool) -> list[Sample]:
    """The rows as preference pairs, or else as supervised examples."""
    return read_pairs(cfg.data, name, rows) if pairs else read_examples(cfg.data, name, rows)


def may_lack_prompts(cfg: Config, entry: WorkflowEntry | None = None) -> bool:
    """Whether an environment, agent or workflow plays the rows, and can give the prompt itself."""
    return bool((entry and entry.reads_rows) or cfg.reads_rows or cfg.data.workflow_key)


def named_entries(entries: Sequence[TasksetEntry]) -> dict[str, TasksetEntry]:
    """Each entry of `data.tasksets` or `eval.sets` by a unique name: its own, or its file's or environment's."""
    named: dict[str, TasksetEntry] = {}
    for number, entry in enumerate(entries):
        source = hide_forms(entry.path) if entry.path else (entry.env or "seeds").rpartition(":")[2]
        name = entry.name or Path(source).name.partition(".")[0]
        if name in named:
            name = f"{name}_{number}"
        named[name] = entry
    return named


def entry_data(cfg: Config, entry: TasksetEntry) -> DataConfig:
    """The `data` section, with the entry's own keys in place of the config's."""
    if not entry.path and not may_lack_prompts(cfg, entry):
        raise InputError("A set of problems has no `path`. Give it one, or an `env` whose seeds they are.")
    changes = entry.model_dump(exclude_none=True, include=set(DataConfig.model_fields))
    if entry.selector:  # The features and arguments of `data` are for its selector.
        changes = {"feature_keys": [], "selector_args": {}} | changes
    if not entry.path:  # Seeds have no columns to name.
        changes |= {"prompt_key": None, "answer_key": None, "image_key": None, "workflow_key": None}
    return cfg.data.model_copy(update=changes)
