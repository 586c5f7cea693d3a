"""What is wrong with a draft, as far as that shows without its model, its data and the user's code."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ding_llm._core.log import logger
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.config import Config
from ding_llm.config.checks import (
    Finding,
    data_source_findings,
    eval_source_findings,
    expert_source_findings,
    recipe_findings,
    schedule_findings,
)
from ding_llm.config.environment import leaves
from ding_llm.errors import InputError, suggest
from ding_llm.policies.presets import PRESETS
from ding_llm.scrub import HIDDEN
from ding_llm.storage.run_folder import check_unused

from .config_draft import Resolved
from .config_fields import Setting, settings
from .derived import get_train_batch_size, learners_that_fit
from .relevance import data_kind, names_own_code, recipe_facts

_DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz")


def check(draft: Resolved, gpus: int | None = None) -> list[Finding]:
    """All findings, those that block first. `gpus` is how many the run may use, if the user has said."""
    cfg = draft.cfg
    findings = [Finding(text, key) for key, text in draft.invalid.items()]
    for key, setting in settings().items():
        if key not in draft.hidden:
            findings += _value_findings(setting, cfg.value_of(key), key)
    if cfg.algorithm.name in PRESETS:
        findings += _training_findings(cfg)
        findings += _resource_findings(cfg, gpus)
    findings += [finding for finding in _config_findings(cfg) if finding.key not in draft.invalid]
    return sorted(findings, key=lambda finding: not finding.blocks)


def _value_findings(setting: Setting, value: Any, key: str) -> Iterator[Finding]:
    """Names that are not registered, and files that are not there."""
    if setting.parts and isinstance(value, list):
        for entry in value:
            for part in setting.parts:
                yield from _value_findings(part, getattr(entry, part.name), key)
    if not isinstance(value, str):
        return
    names = setting.registered()
    if names and value not in names and not _may_be_own(setting, value):
        yield Finding(f"{setting.key} has no choice {value!r}. {suggest(value, names)}", key)
    file = _file_named(setting, value)
    if file and not os.path.exists(os.path.expanduser(file)):
        yield Finding(f"{file} does not exist here. Paths start from {Path.cwd()}.", key, blocks=False)


def _may_be_own(setting: Setting, name: str) -> bool:
    """Whether a name that is not registered may be the user's code, or an environment of another package."""
    if setting.key == "algorithm.name":
        return False
    return setting.name == "env" or "." in name or ":" in name


def _file_named(setting: Setting, value: str) -> str | None:
    """The local file of data or code that a value names for reading."""
    is_data_path = setting.name == "path" and setting.key != "buffer.path"
    if is_data_path and value.endswith(_DATA_SUFFIXES) and "://" not in value:
        return value
    if ".py:" in value and setting.registered():
        return value.rpartition(":")[0]
    return None


def _config_findings(cfg: Config) -> Iterator[Finding]:
    for place, value in leaves(cfg.model_dump()):
        if isinstance(value, str) and HIDDEN in value:
            key = ".".join(map(str, place))
            yield Finding(f"{key} held a secret, which was not stored. Write ${{env:NAME}} in place of {HIDDEN}.")
    if not cfg.model.path:
        yield Finding("Set model.path to a Hub id or a folder.", "model.path")
    if not (cfg.data.path or cfg.data.tasksets or cfg.env or cfg.data.rollouts_path):
        yield Finding(f"Set data.path to a file, folder or Hub id of {data_kind(cfg.algorithm.name)}.", "data.path")
    yield from data_source_findings(cfg)
    yield from eval_source_findings(cfg)
    if cfg.rollout.temperature > 2:
        text = "Above a rollout.temperature of 2, replies are mostly noise."
        yield Finding(text, "rollout.temperature", blocks=False)
    replay = cfg.buffer.replay
    if replay.enable and replay.priority_fn in PRIORITY_FUNC:
        try:
            PRIORITY_FUNC.build(replay.priority_fn, replay.priority_fn_args)
        except InputError as error:
            yield Finding(str(error), "buffer.replay.priority_fn_args")
    if cfg.resume and "out" not in cfg.model_fields_set:
        yield Finding("resume=true needs the folder of the run. Set out.", "out")
    elif not cfg.resume:
        try:
            check_unused(Path(os.path.expanduser(cfg.out)), hint="To continue it, set resume.")
        except (OSError, ValueError) as error:
            yield Finding(str(error), "out", blocks=False)  # It may be for another machine, or be running by now.


def _resource_findings(cfg: Config, gpus: int | None) -> Iterator[Finding]:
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


def _training_findings(cfg: Config) -> Iterator[Finding]:
    """What `ding-llm train` would say, in making the algorithm's parts and in its checks."""
    if names_own_code(cfg):
        return
    try:
        with _collected_warnings() as warnings:
            facts = recipe_facts(cfg)
    except InputError as error:
        yield Finding(str(error))
    else:
        yield from schedule_findings(cfg, refills=facts.online and facts.max_refills > 0 and not cfg.data.rollouts_path)
        yield from recipe_findings(cfg, facts)
        if facts.online and "expert_mask" in facts.inputs:
            yield from expert_source_findings(cfg)
    for text in warnings:
        yield Finding(text, blocks=False)


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Takes this thread's warnings out of the log, into a list. Each browser tab has a thread of its own."""
    texts: list[str] = []
    thread = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread != thread or record.levelno < logging.WARNING:
            return True
        texts.append(record.getMessage())
        return False

    logger.addFilter(collect)
    try:
        yield texts
    finally:
        logger.removeFilter(collect)
