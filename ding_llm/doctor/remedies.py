"""The changes of keys that would make a run fit. Each is checked by planning again."""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple

from ding_llm.config import Config
from ding_llm.config.machine import Machine
from ding_llm.errors import InputError
from ding_llm.model.shapes import Shapes
from ding_llm.preflight import config_findings
from ding_llm.rollout.vllm.memory import splits

from .layout import Layout, Run, lay_out

_MOST_REMEDIES = 4
_MOST_CHANGES = 3
# Unset, these follow the memory.
_SIZE_KEYS = (
    *("train.tokens_per_microbatch", "train.activation_checkpointing", "rollout.max_concurrent_samples"),
    *("vllm.gpu_memory_utilization", "vllm.kv_cache_gb", "vllm.sleep"),
)


class Remedy(NamedTuple):
    changes: dict[str, Any]
    layout: Layout

    def __str__(self) -> str:
        """The changes as they are typed."""
        typed = {key: value if isinstance(value, str) else json.dumps(value) for key, value in self.changes.items()}
        return " ".join(f"{key}={value}" for key, value in typed.items())


def remedies(cfg: Config, run: Run, machine: Machine) -> list[Remedy]:
    """A few ways to make the run fit, none with a change that it could do without.

    Those with fewer changes come first, and among them those that leave what is learned as it is.
    """
    options = [changed for option in _options(cfg, run, machine) if (changed := _differing(cfg, option))]
    refused = refusals(cfg)
    found: list[Remedy] = []
    for count in range(1, _MOST_CHANGES + 1):
        for chosen in combinations(options, count):
            changes = {key: value for option in chosen for key, value in option.items()}
            sets_a_key_twice = len(changes) < sum(map(len, chosen))
            if sets_a_key_twice or any(remedy.changes.items() <= changes.items() for remedy in found):
                continue
            with suppress(InputError):  # The keys do not go together.
                tried = cfg.replace(changes)
                layout = lay_out(tried, run, machine)
                if layout.fits and refusals(tried) <= refused:
                    found.append(Remedy(changes, layout))
            if len(found) == _MOST_REMEDIES:
                return found
    return found


def refusals(cfg: Config) -> set[str]:
    """Why `train` would refuse the config on any machine. It need not name its data."""
    if not (cfg.data.path or cfg.data.tasksets or cfg.env or cfg.data.rollouts_path):
        cfg = cfg.replace({"data.path": "any.jsonl"})
    return {finding.text for finding in config_findings(cfg) if finding.blocks and not finding.of_machine}


def _options(cfg: Config, run: Run, machine: Machine) -> Iterator[dict[str, Any]]:
    for key in _SIZE_KEYS:
        yield {key: None}
    if machine.gpus:
        yield from _other_roles(cfg, run, machine)
        if not cfg.distributed.collectors:  # A sleeping vLLM parks a LoRA base in RAM.
            yield {"vllm.sleep": False}
        yield {"model.autocast": True, "model.fast_path": True}
        yield {"model.frozen_dtype": "auto"}
    else:
        yield {"train.activation_checkpointing": True}
        yield {"rollout.max_concurrent_samples": min(cfg.rollout.max_concurrent_samples or 16, 16)}
        yield {"distributed.learners": 1, "distributed.collectors": 0, "distributed.max_staleness": 0}
        yield {"model.frozen_dtype": "bfloat16"}
    yield {"train.optimizer": "adamw_8bit"}
    if not run.source.adapter_rank:
        yield {"lora.rank": min(cfg.lora.rank or 16, 16)}
    yield {"model.frozen_dtype": "nf4"}
    if run.work is None:
        yield {"rollout.max_new_tokens": max(cfg.rollout.max_new_tokens // 2, 1)}
        if cfg.plays_episodes and not cfg.rollout.max_episode_tokens:
            yield {"rollout.max_turns": max(cfg.rollout.max_turns // 2, 1)}


def _other_roles(cfg: Config, run: Run, machine: Machine) -> Iterator[dict[str, Any]]:
    """Other ways to share the GPUs out."""
    roles, gpus = cfg.distributed, machine.gpus * machine.nodes
    size = cfg.vllm.tensor_parallel_size
    yield {"rollout.engine": "auto"}
    if (left := gpus - size * (roles.collectors + roles.evaluator)) > 0:
        yield {"distributed.learners": left}
    if roles.collectors:
        for split in splits(Shapes.of(run.source.config), machine.gpus):
            if (collectors := (gpus - roles.learners) // split - roles.evaluator) > 0:
                yield {"distributed.collectors": collectors, "vllm.tensor_parallel_size": split}
    beside = {"distributed.collectors": 0, "distributed.max_staleness": 0, "distributed.evaluator": False}
    if roles.collectors or roles.evaluator or size > 1:
        yield beside | {"distributed.learners": gpus, "vllm.tensor_parallel_size": 1}


def _differing(cfg: Config, changes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in changes.items() if cfg.value_of(key) != value}
