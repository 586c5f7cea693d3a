"""Finds what to evaluate on, and keeps it out of training."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ding_llm._core.log import logger
from ding_llm.buffer.curriculum.scheduler import Taskset, load_tasksets
from ding_llm.buffer.curriculum.task_pipeline import is_table
from ding_llm.config import Config
from ding_llm.config.checks import enforce, eval_source_findings
from ding_llm.config.schema import CurationConfig, TasksetEntry
from ding_llm.data import Problem
from ding_llm.data.loading import entry_data, may_lack_prompts, named_entries, to_problems, to_samples
from ding_llm.data.overlap import HeldOut, Item, without
from ding_llm.data.problems import ProblemSource
from ding_llm.data.readers import Part, Rows, read_rows
from ding_llm.errors import InputError
from ding_llm.policies.presets import preset_of

_FIRST_SEED = 2**30  # Training seeds count up from 0.
_DEFAULT_SEEDS = 100


def held_out_rows(cfg: Config, given: ProblemSource | None) -> tuple[str, Rows]:
    """The name and the rows of `given`, or else of `eval.path` or `eval.split`."""
    settings = cfg.eval
    if given is not None:
        return read_rows(given, Part(default_split="test"), data=cfg.data)
    if settings.path is None and not (settings.split and cfg.data.path):
        raise InputError("There is nothing to evaluate on. Set eval.path, or eval.split for a part of data.path.")
    subset = settings.subset or (None if settings.path else cfg.data.subset)
    return read_rows(settings.path or cfg.data.path, Part(settings.split, subset, "test"), data=cfg.data)


def held_out_sets(cfg: Config, sources: Mapping[str, ProblemSource], has_env: bool) -> dict[str, list[Problem]]:
    """The problems of each set by its name, which is empty for a lone one. Without `sources`, the config's."""
    settings = cfg.eval
    if not sources and settings.sets:
        enforce(eval_source_findings(cfg))
        return {name: _entry_problems(cfg, entry) for name, entry in named_entries(settings.sets).items()}
    if not (sources or has_env or settings.path or settings.split) and settings.seeds:
        entries = (*cfg.data.tasksets, *cfg.workflows.values())
        example = next((entry.env for entry in entries if entry.env), "file.py:Class")
        raise InputError(
            "eval.seeds plays the top-level `env`, which is not set. Name each environment to evaluate on, with its "
            f"env_args, in eval.sets: eval.sets=\"[{{env: '{example}', seeds: {settings.seeds}}}]\"."
        )
    default = _seeds(settings.seeds) if has_env and not (settings.path or settings.split) else None
    given: Mapping[str, ProblemSource | None] = sources or {"": default}
    return {name: to_problems(cfg, *held_out_rows(cfg, source), has_env=has_env) for name, source in given.items()}


def without_held_out(cfg: Config, items: list[Item]) -> list[Item]:
    """The problems, examples or pairs that `eval.*` does not hold out."""
    return _taken_out(items, _configured_sets(cfg))


def tasksets_without_held_out(cfg: Config, tasksets: Sequence[Taskset]) -> list[Taskset]:
    held_out = _configured_sets(cfg)
    return [replace(taskset, dataset=_taken_out(taskset.dataset, held_out)) for taskset in tasksets]


def training_data(run: Config) -> list[Any]:
    """The problems, examples or pairs that a config trains on, before any `data.pipeline`."""
    # As if it were resumed, so that its folder tells what it held out.
    run = run.replace({"data.pipeline": CurationConfig(), "resume": True})
    sets: list[list[Any]] = []
    try:
        if preset_of(run).data == "problems":
            if not run.data.rollouts_path and (run.data.path or run.data.tasksets or run.env):
                sets = [taskset.dataset for taskset in load_tasksets(run)]
        elif run.data.path and not is_table(run.data, run.data.path):
            sets = [_items(run, *read_rows(None, data=run.data))]
    except InputError as error:
        logger.info("The training data cannot be compared with what is evaluated. %s", error)
    held_out = _configured_sets(run)
    return [item for items in sets for item in without(items, held_out)]


def _taken_out(items: list[Item], held_out: list[HeldOut]) -> list[Item]:
    """The items that are not held out. It logs how many are."""
    kept = without(items, held_out) if held_out else items
    if count := len(items) - len(kept):
        logger.info("%d of %d training rows are held out for evaluation, and are not trained on.", count, len(items))
    return kept


def _configured_sets(cfg: Config) -> list[HeldOut]:
    """Each set of rows that the config evaluates on."""
    if cfg.resume and _began_with_all_rows(cfg):
        return []
    plays = may_lack_prompts(cfg)
    sets = []
    # The evaluator reports a set that cannot be read, unless a script gives it other problems.
    if cfg.eval.path or cfg.eval.split:
        with suppress(InputError):
            sets.append(HeldOut(_items(cfg, *held_out_rows(cfg, None)), plays))
    for entry in cfg.eval.sets:
        if entry.path:
            with suppress(InputError):
                sets.append(HeldOut(_entry_problems(cfg, entry), plays))
    return sets


def _entry_problems(cfg: Config, entry: TasksetEntry) -> list[Problem]:
    """The problems of one entry of `eval.sets`."""
    source = entry.path or _seeds(entry.seeds or cfg.eval.seeds)
    name, rows = read_rows(source, Part(entry.split, entry.subset, "test"), data=entry_data(cfg, entry))
    return to_problems(cfg, name, rows, entry)


def _items(cfg: Config, name: str, rows: Rows) -> list[Any]:
    """Rows in the layout of the config's algorithm, or else as problems, which any algorithm can be scored on."""
    kind = preset_of(cfg).data
    if kind != "problems":
        with suppress(InputError):
            return to_samples(cfg, name, rows, pairs=kind == "pairs")
    return to_problems(cfg, name, rows)


def _began_with_all_rows(cfg: Config) -> bool:
    """Whether release 0.1.0 began the run. It held nothing out, so the saved position counts all rows."""
    folder = Path(cfg.out).expanduser()
    try:
        with (folder / "evals.jsonl").open(encoding="utf-8") as file:
            first = json.loads(file.readline())
    except (OSError, ValueError):
        return False
    # That release logged the counts of an evaluation, but not `in_training_data`.
    return ("problems" in first or "rows" in first) and "in_training_data" not in first


def _seeds(count: int | None) -> range:
    return range(_FIRST_SEED, _FIRST_SEED + (count or _DEFAULT_SEEDS))
