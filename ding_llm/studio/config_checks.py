"""What is wrong with a draft: its invalid values, what `ding-llm train` would refuse, and the form's own advice."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ding_llm._core.dry_run import dry_run
from ding_llm.config import Config
from ding_llm.config.checks import Finding
from ding_llm.config.environment import leaves
from ding_llm.config.schema import covers
from ding_llm.data.readers.folders import is_folder_or_hub_id
from ding_llm.errors import InputError
from ding_llm.model.source import ModelSource
from ding_llm.policies.presets import PRESETS
from ding_llm.preflight import config_findings
from ding_llm.preflight.attempts import refusal
from ding_llm.scrub import HIDDEN, REFERENCE
from ding_llm.storage.run_folder import check_unused

from .config_draft import Resolved
from .derived import get_train_batch_size, learners_that_fit
from .relevance import data_kind

_MODELS = ("model.path", "algorithm.teacher_path", "critic.path")


def check(draft: Resolved, gpus: int | None = None) -> list[Finding]:
    """All findings, those that block first, each at its place in the draft. The run may use `gpus`, if that is said."""
    cfg = draft.cfg
    texts = {".".join(map(str, place)): value for place, value in leaves(cfg.model_dump()) if isinstance(value, str)}
    # What these will hold is not known here, so nothing can be said of it.
    unknown = {place: text for place, text in texts.items() if HIDDEN in text or REFERENCE.search(text)}
    findings = [*config_findings(cfg), *_path_findings(cfg), *_run_folder_findings(cfg), *_advice(cfg, gpus)]
    findings = list(_allowing_for(unknown, findings))
    findings += [_unknown_value(place, text) for place, text in unknown.items()]
    placed = [replace(finding, key=_place_in_draft(finding.key, draft)) for finding in findings]
    invalid = [Finding(text, place) for place, text in draft.invalid.items()]
    # The config lacks the invalid values, which is no further mistake.
    valid = [finding for finding in placed if not _holds(finding, draft.invalid)]
    return sorted([*invalid, *valid], key=lambda finding: not finding.blocks)


def _allowing_for(unknown: dict[str, str], findings: Iterable[Finding]) -> Iterator[Finding]:
    """Drop what is said of an unknown value. What is said of arguments that hold one may be its fault, so it warns."""
    for finding in findings:
        if finding.key not in unknown and not REFERENCE.search(finding.text):
            yield replace(finding, blocks=False) if _holds(finding, unknown) else finding


def _holds(finding: Finding, places: Iterable[str]) -> bool:
    """Whether the finding is about one of these places, or about a key that holds one."""
    return finding.key is not None and any(covers([finding.key], place) for place in places)


def _place_in_draft(key: str | None, draft: Resolved) -> str | None:
    for place, in_draft in draft.places.items():
        if key and covers([place], key):
            return in_draft + key.removeprefix(place)
    return key


def _unknown_value(place: str, text: str) -> Finding:
    if HIDDEN in text:
        return Finding(f"{place} held a secret, which was not stored. Write ${{env:NAME}} in place of {HIDDEN}.", place)
    name = next(name for name in REFERENCE.findall(text) if not os.environ.get(name))
    return Finding(f"{name} is not set here, so {place} is not checked. Export it before training.", place, False)


def _path_findings(cfg: Config) -> Iterator[Finding]:
    """Warn of models and data that are not here. They may be made or fetched later."""
    for key in _MODELS:
        if path := cfg.value_of(key):
            with dry_run():
                refused = refusal(key, ModelSource, path, key)
            yield from (replace(finding, blocks=False) for finding in refused)
            if not refused and not _exists(path) and not _is_cached(path, "config.json", "model"):
                yield _not_downloaded(path, key)
    paths = {key: cfg.value_of(key) for key in ("data.path", "data.expert_path", "data.rollouts_path", "eval.path")}
    for key in ("data.tasksets", "eval.sets"):
        paths |= {f"{key}.{index}.path": entry.path for index, entry in enumerate(cfg.value_of(key))}
    for key, given in paths.items():
        path = (given or "").removeprefix("sqlite:///")
        if not path or "://" in path or _exists(path):
            continue
        if key == "data.rollouts_path" or not is_folder_or_hub_id(path):
            yield Finding(f"{path} does not exist here. Paths start from {Path.cwd()}.", key, blocks=False)
        elif not _is_cached(path, "README.md", "dataset"):
            yield _not_downloaded(path, key)


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path))


def _is_cached(hub_id: str, file: str, repo_type: str) -> bool:
    """Whether this has been downloaded from the Hub before. The Hub is not asked."""
    try:
        return try_to_load_from_cache(hub_id, file, repo_type=repo_type) is not None
    except ValueError:  # It is no Hub id.
        return False


def _not_downloaded(path: str, key: str) -> Finding:
    return Finding(f"{path} does not exist here, so training will look for it on the Hub.", key, blocks=False)


def _run_folder_findings(cfg: Config) -> list[Finding]:
    if cfg.resume:
        return []
    folder = Path(os.path.expanduser(cfg.out))
    return refusal("out", lambda: check_unused(folder, hint="To continue it, set resume."), of_machine=True)


def _advice(cfg: Config, gpus: int | None) -> Iterator[Finding]:
    if cfg.rollout.temperature > 2:
        yield Finding("Above a rollout.temperature of 2, replies are mostly noise.", "rollout.temperature", False)
    if cfg.algorithm.name not in PRESETS:
        return
    buffer, groups = cfg.buffer, cfg.rollout.prompts_per_step
    fills_up = buffer.storage_type == "queue" and not buffer.replay.enable and groups > buffer.capacity_groups
    if fills_up and data_kind(cfg.algorithm.name) == "problems":
        text = f"A step's {groups:,} groups do not fit a queue of {buffer.capacity_groups:,}."
        yield Finding(f"{text} Raise buffer.capacity_groups.", "buffer.capacity_groups", blocks=False)
    key = "distributed.learners"
    learners = cfg.distributed.learners
    rows = get_train_batch_size(cfg)
    if rows % learners:
        text = f"A batch of {rows} rows is not divisible by {learners} learners. It trains, but some get less to do."
        yield Finding(text, key, blocks=False)
    if not gpus:
        return
    try:
        fit = learners_that_fit(cfg, gpus)
    except InputError as error:
        yield Finding(str(error), key)
        return
    if fit != learners:
        yield Finding(f"{gpus} GPUs have room for {key}={fit}, and it is {learners}.", key, blocks=fit < learners)
