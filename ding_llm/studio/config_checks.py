"""What is wrong with a draft, as far as that shows without its model, its data and the user's code."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_llm._core.log import logger
from ding_llm.buffer.priority import PRIORITY_FUNC
from ding_llm.config import Config
from ding_llm.config.environment import leaves
from ding_llm.errors import InputError, suggest
from ding_llm.middleware import advantage_estimator
from ding_llm.policies.presets import PRESETS
from ding_llm.scrub import HIDDEN
from ding_llm.settings_check import check_settings
from ding_llm.storage.run_folder import check_unused

from .config_draft import Resolved
from .config_fields import Setting, settings
from .derived import get_train_batch_size, learners_that_fit
from .relevance import data_kind, idle_policy, names_own_code

_FILES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".gz")


@dataclass(frozen=True)
class Finding:
    text: str
    key: str | None = None
    blocks: bool = True
    """`ding-llm train` would refuse the config. Otherwise, this is a warning."""


def check(draft: Resolved, gpus: int | None = None) -> list[Finding]:
    """`gpus` is how many the run may use, if the user has said."""
    cfg, shown = draft.cfg, [each for each in settings().values() if each.key not in draft.hidden]
    found = [Finding(text, key) for key, text in draft.invalid.items()]
    for setting in shown:
        value: Any = cfg
        for part in setting.key.split("."):
            value = getattr(value, part)
        found += _values(setting, value, setting.key)
    if cfg.algorithm.name in PRESETS:
        found += [*_as_training_would(cfg), *_resources(cfg, gpus)]
    found += [each for each in _whole(cfg) if each.key not in draft.invalid]
    return sorted(found, key=lambda each: not each.blocks)


def _values(setting: Setting, value: Any, key: str) -> Iterator[Finding]:
    if setting.parts and isinstance(value, list):
        for entry in value:
            for part in setting.parts:
                yield from _values(part, getattr(entry, part.name), key)
    if not isinstance(value, str):
        return
    names, is_preset = setting.registered(), setting.key == "algorithm.name"
    file = value.rpartition(":")[0] if names and ".py:" in value else None
    if names and value not in names and (is_preset or not (set(value) & set(".:") or setting.name == "env")):
        yield Finding(f"{setting.key} has no choice {value!r}. {suggest(value, names)}", key)
    if setting.name == "path" and setting.key != "buffer.path" and value.endswith(_FILES) and "://" not in value:
        file = value
    if file and not os.path.exists(os.path.expanduser(file)):
        yield Finding(f"{file} does not exist here. Paths start from {Path.cwd()}.", key, blocks=False)


def _whole(cfg: Config) -> Iterator[Finding]:
    for place, value in leaves(cfg.model_dump()):
        if isinstance(value, str) and HIDDEN in value:
            key = ".".join(map(str, place))
            yield Finding(f"{key} held a secret, which was not stored. Write ${{env:NAME}} in place of {HIDDEN}.")
    if not cfg.model.path:
        yield Finding("Set model.path to a Hub id or a folder.", "model.path")
    if not (cfg.data.path or cfg.data.tasksets or cfg.env or cfg.data.rollouts_path):
        yield Finding(f"Set data.path to a file, folder or Hub id of {data_kind(cfg.algorithm.name)}.", "data.path")
    if cfg.data.path and cfg.data.tasksets:
        yield Finding("data.path and data.tasksets are both set. Make the first an entry of the second.", "data.path")
    if cfg.eval.sets and (cfg.eval.path or cfg.eval.split):
        yield Finding("eval.sets is set beside eval.path or eval.split. Make those an entry of the list.", "eval.sets")
    if cfg.rollout.temperature > 2:
        yield Finding("Above a rollout.temperature of 2, replies are mostly noise.", "rollout.temperature", False)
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


def _resources(cfg: Config, gpus: int | None) -> Iterator[Finding]:
    key, learners, rows = "distributed.learners", cfg.distributed.learners, get_train_batch_size(cfg)
    if rows % learners:
        text = f"A batch of {rows} rows is not divisible by {learners} learners. It trains, but some get less to do."
        yield Finding(text, key, blocks=False)
    try:
        fit = learners_that_fit(cfg, gpus) if gpus else learners
    except InputError as error:
        yield Finding(str(error), key)
    else:
        if fit != learners:
            yield Finding(f"{gpus} GPUs have room for {key}={fit}, and it is {learners}.", key, fit < learners)


def _as_training_would(cfg: Config) -> Iterator[Finding]:
    if names_own_code(cfg):
        return
    with _collected_warnings() as warnings:
        try:
            online = data_kind(cfg.algorithm.name) == "problems"
            needs_rewards = online and "trajectories.reward" in advantage_estimator(cfg).reads
            named = cfg.reward or any(each.reward for each in cfg.data.tasksets)
            rewarded = online and bool(named or (needs_rewards and not cfg.data.rollouts_path))
            check_settings(cfg, policy := idle_policy(cfg), needs_rewards, rewarded)
            if online and "expert_mask" in policy.inputs and not cfg.data.expert_path:
                raise InputError(f"{cfg.algorithm.name} mixes examples into each batch. Set data.expert_path.")
        except InputError as error:
            yield Finding(str(error))
    yield from (Finding(each, blocks=False) for each in warnings)


@contextmanager
def _collected_warnings() -> Iterator[list[str]]:
    """Those of this thread, as each browser tab has its own."""
    texts, thread = [], threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if mine := record.thread == thread and record.levelno >= logging.WARNING:
            texts.append(record.getMessage())
        return not mine

    logger.addFilter(collect)
    try:
        yield texts
    finally:
        logger.removeFilter(collect)
