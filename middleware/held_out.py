"""Finds what to evaluate on, and keeps it out of training."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ding_llm._core.log import logger
from ding_llm.buffer import Taskset, load_tasksets
from ding_llm.buffer.curriculum.task_pipeline import is_table
from ding_llm.config import Config
from ding_llm.config.schema import CurationConfig
from ding_llm.data import Problem
from ding_llm.data.entries import entry_data, entry_problems, named_entries
from ding_llm.data.layouts import read_examples, read_pairs
from ding_llm.data.overlap import HeldOut, Item, without
from ding_llm.data.problems import ProblemSource, configured_rows, may_lack_prompts, to_problems
from ding_llm.data.readers.sources import Part, Rows
from ding_llm.errors import InputError
from ding_llm.policies.presets import preset_of

# Training seeds count up from 0.
_FIRST_SEED = 2**30
_SEEDS = 100


def held_out_rows(cfg: Config, given: ProblemSource | None) -> tuple[str, Rows]:
    settings = cfg.eval
    if given is not None:
        return configured_rows(cfg.data, given, Part(default_split="test"))
    if settings.path is None and not (settings.split and cfg.data.path):
        raise InputError("There is nothing to evaluate on. Set eval.path, or eval.split for a part of data.path.")
    subset = settings.subset or (None if settings.path else cfg.data.subset)
    return configured_rows(cfg.data, settings.path or cfg.data.path, Part(settings.split, subset, "test"))


def held_out_sets(cfg: Config, sources: Mapping[str, ProblemSource], has_env: bool) -> dict[str, list[Problem]]:
    """The problems of each set by its name, which is empty for a lone one. Without `sources`, the config's."""
    settings = cfg.eval
    if not sources and settings.sets:
        if settings.path or settings.split:
            raise InputError("eval.sets is set beside eval.path or eval.split. Make those an entry of the list.")
        sets = {}
        for name, entry in named_entries(settings.sets).items():
            source, part = entry.path or _seeds(entry.seeds or settings.seeds), Part(entry.split, entry.subset, "test")
            sets[name] = entry_problems(cfg, entry, *configured_rows(entry_data(cfg, entry), source, part))
        return sets
    if not (sources or has_env or settings.path or settings.split) and settings.seeds:
        entries = (*cfg.data.tasksets, *cfg.workflows.values())
        example = next((each.env for each in entries if each.env), "file.py:Class")
        raise InputError(
            "eval.seeds plays the top-level `env`, which is not set. Name each environment to evaluate on, with its "
            f"env_args, in eval.sets: eval.sets=\"[{{env: '{example}', seeds: {settings.seeds}}}]\"."
        )
    default = _seeds(settings.seeds) if has_env and not (settings.path or settings.split) else None
    given: Mapping[str, ProblemSource | None] = sources or {"": default}
    return {
        name: to_problems(cfg.data, *held_out_rows(cfg, source), needs_prompts=not (has_env or may_lack_prompts(cfg)))
        for name, source in given.items()
    }


def without_held_out(cfg: Config, items: list[Item]) -> list[Item]:
    """The problems, examples or pairs that `eval.*` does not hold out."""
    return _taken_out(items, _configured_sets(cfg))


def tasksets_without_held_out(cfg: Config, tasksets: Sequence[Taskset]) -> list[Taskset]:
    held_out = _configured_sets(cfg)
    return [replace(taskset, dataset=_taken_out(taskset.dataset, held_out)) for taskset in tasksets]


def training_data(run: Config) -> list[Any]:
    """The problems, examples or pairs that a config trains on, before any `data.pipeline`."""
    run = run.model_copy(deep=True)
    run.data.pipeline, run.resume = CurationConfig(), True
    sets: list[list[Any]] = []
    try:
        if preset_of(run).data == "problems":
            if not run.data.rollouts_path and (run.data.path or run.data.tasksets or run.env):
                sets = [taskset.dataset for taskset in load_tasksets(run)]
        elif run.data.path and not is_table(run.data, run.data.path):
            sets = [_items(run, *configured_rows(run.data, None))]
    except InputError as error:
        logger.info("The training data cannot be compared with what is evaluated. %s", error)
    held_out = _configured_sets(run)
    return [item for items in sets for item in without(items, held_out)]


def _taken_out(items: list[Item], held_out: list[HeldOut]) -> list[Item]:
    kept = without(items, held_out) if held_out else items
    if count := len(items) - len(kept):
        logger.info("%d of %d training rows are held out for evaluation, and are not trained on.", count, len(items))
    return kept


def _configured_sets(cfg: Config) -> list[HeldOut]:
    """Each set of rows that the config evaluates on."""
    if cfg.resume and _began_with_all_rows(cfg):
        return []
    sets, plays = [], may_lack_prompts(cfg)
    # The evaluator reports a set that cannot be read, unless a script gives it other problems.
    if cfg.eval.path or cfg.eval.split:
        with suppress(InputError):
            sets.append(HeldOut(_items(cfg, *held_out_rows(cfg, None)), plays))
    for entry in cfg.eval.sets:
        if entry.path:
            with suppress(InputError):
                rows = configured_rows(entry_data(cfg, entry), entry.path, Part(entry.split, entry.subset, "test"))
                sets.append(HeldOut(entry_problems(cfg, entry, *rows), plays))
    return sets


def _items(cfg: Config, name: str, rows: Rows) -> list[Any]:
    """Rows in the layout of the config's algorithm, or else as problems, which any algorithm can be scored on."""
    kind = preset_of(cfg).data
    if kind != "problems":
        with suppress(InputError):
            return (read_pairs if kind == "pairs" else read_examples)(cfg.data, name, rows)
    return to_problems(cfg.data, name, rows, needs_prompts=not may_lack_prompts(cfg))


def _began_with_all_rows(cfg: Config) -> bool:
    """Whether the run is of the first release, which took nothing out. Its position counts all rows, so they stay."""
    folder = Path(cfg.out).expanduser()
    try:
        with (folder / "evals.jsonl").open(encoding="utf-8") as file:
            first = json.loads(file.readline())
    except (OSError, ValueError):
        return False
    # Its evaluations have the engine's counts, but for this one.
    return ("problems" in first or "rows" in first) and "in_training_data" not in first


def _seeds(count: int | None) -> range:
    return range(_FIRST_SEED, _FIRST_SEED + (count or _SEEDS))
