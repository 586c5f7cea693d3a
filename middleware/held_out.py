"""Finds what to evaluate on."""

from collections.abc import Mapping

from ding_llm.config import Config
from ding_llm.data import Problem
from ding_llm.data.entries import entry_data, entry_problems, named_entries
from ding_llm.data.problems import ProblemSource, configured_rows, may_lack_prompts, to_problems
from ding_llm.data.sources import Part, Rows
from ding_llm.errors import InputError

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


def _seeds(count: int | None) -> range:
    return range(_FIRST_SEED, _FIRST_SEED + (count or _SEEDS))
