"""The sizes that a run takes where its config leaves them unset."""

import gc
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.families import SHARING_TYPES, WRAPPED_SHARING_TYPES
from ding_llm.model.gpu.parts import wants_compilation, wants_triton
from ding_llm.model.language_model import CPU_MICROBATCH_TOKENS
from ding_llm.model.memory import ROW_COUNTS, free_bytes, sampling_bytes, slot_bytes, total_bytes
from ding_llm.model.probe import pick_compute_dtype
from ding_llm.model.shapes import Shapes
from ding_llm.model.source import ModelSource
from ding_llm.model.workload import Workload
from ding_llm.policies.presets import preset_of
from ding_llm.rollout.eager.engine import DEFAULT_ROWS
from ding_llm.rollout.engines import engine_name
from ding_llm.rollout.vllm.settings import sleeps

from .budget import Budget, Device, EngineKind
from .footprints import RewardModels, footprints

# Larger passes gain no more speed.
_MICROBATCH_TOKENS = (16384, 8192, 4096, 2048, 1024, 512)
# A smaller pass would leave a GPU so idle that recomputing the layers is the better deal.
_FEWEST_TOKENS_UNCHECKPOINTED = 2048


@dataclass(frozen=True)
class Sizes:
    """The settings that trade memory for speed."""

    tokens_per_microbatch: int
    max_concurrent_samples: int
    activation_checkpointing: bool
    frozen_dtype: str


def sizes_in(cfg: Config) -> dict[str, Any]:
    """The sizes that the config sets."""
    values = {
        "tokens_per_microbatch": cfg.train.tokens_per_microbatch,
        "max_concurrent_samples": cfg.rollout.max_concurrent_samples,
        "activation_checkpointing": cfg.train.activation_checkpointing,
        "frozen_dtype": None if cfg.model.frozen_dtype == "auto" else cfg.model.frozen_dtype,
    }
    return {name: value for name, value in values.items() if value is not None}


def fixed_sizes(device: torch.device) -> Sizes:
    """The sizes for a CPU, and for a checkpoint that recorded none."""
    return Sizes(4096 if device.type == "cuda" else CPU_MICROBATCH_TOKENS, 128, False, "float32")


def recorded_sizes(state: Mapping[str, Any] | None, cfg: Config, device: torch.device) -> dict[str, Any] | None:
    """The sizes of a checkpoint that this run can use, or None if they are from another kind of device.

    A checkpoint without any was made with the fixed ones.
    """
    recorded = dict(state or {"device": device.type, **asdict(fixed_sizes(device))})
    if recorded.pop("device") != device.type:
        return None
    return recorded


def follows_memory(device: torch.device) -> bool:
    """Whether the sizes are chosen from the free memory, rather than fixed."""
    return device.type == "cuda"


def check_frozen_dtype(cfg: Config) -> None:
    if cfg.distributed.learners > 1 and cfg.model.frozen_dtype == "nf4":
        raise InputError(
            "Sharded learners cannot hold frozen weights in nf4, as FSDP does not shard its scales. "
            "Unset model.frozen_dtype, or set distributed.learners=1."
        )


def choose_sizes(
    cfg: Config,
    source: ModelSource,
    device: torch.device,
    helpers: Collection[str],
    recorded: Mapping[str, Any],
    trains: bool = True,
) -> Sizes:
    """Choose each size from the config, or else from what a checkpoint `recorded`, or else from the free memory.

    No model may be loaded yet. A sharded learner chooses on rank 0, which has the least room, for all ranks.
    """
    given = {**recorded, **sizes_in(cfg)}
    if not follows_memory(device):
        return replace(fixed_sizes(device), **given)
    gc.collect()  # An earlier policy's layers refer to themselves.
    engine = engine_name(cfg, source, device) if samples(cfg) else None
    budget = measured_budget(
        cfg if trains else as_sampler(cfg), source, device, helpers, given.get("frozen_dtype"), engine
    )
    return fit_sizes(budget, given)


def needs_checkpointing(
    cfg: Config, source: ModelSource, device: torch.device, helpers: Collection[str], sizes: Sizes, row_tokens: int
) -> bool:
    """Whether a learner that has loaded must turn activation checkpointing on for a row this long, and may."""
    if not follows_memory(device) or sizes.activation_checkpointing or cfg.train.activation_checkpointing is not None:
        return False
    engine = engine_name(cfg, source, device) if samples(cfg) else None
    if engine == "vllm":  # What it holds is missing from the free memory by now.
        engine = None
    budget = measured_budget(cfg, source, device, helpers, sizes.frozen_dtype, engine, has_loaded=True)
    budget = replace(budget, work=replace(budget.work, longest_row=row_tokens, longest_episode=0))
    tokens = budget.pass_tokens(sizes.tokens_per_microbatch)
    fits = sum(budget.training(tokens, False).values()) <= _room_for_training(budget)
    return tokens > sizes.tokens_per_microbatch and not fits


def samples(cfg: Config) -> bool:
    """Whether the config's run has an engine."""
    return preset_of(cfg).data == "problems" and (not cfg.data.rollouts_path or cfg.evaluates)


def measured_budget(
    cfg: Config,
    source: ModelSource,
    device: torch.device,
    helpers: Collection[str],
    frozen_dtype: str | None,
    engine: str | None,
    has_loaded: bool = False,
) -> Budget:
    """The budget of this process, on its own GPU. `has_loaded` says whether the learner may be there already."""
    gpus = max(torch.cuda.device_count() - (device.index or 0), 1)
    room = Device(total_bytes(device), free_bytes(device) + source.bytes_on(device), gpus)
    budget = make_budget(cfg, source, helpers, frozen_dtype, pick_compute_dtype(cfg.model, device), engine, room)
    # What the budget counts must not also be missing from the free memory. Reward models load before all else.
    counted = sum(budget.kept().values()) if has_loaded else budget.rewards.on_device
    loaded = min(torch.cuda.memory_allocated(device), counted) if counted and device.type == "cuda" else 0
    return replace(budget, device=room._replace(free=room.free + loaded))


def as_sampler(cfg: Config) -> Config:
    """The config by which a process that never trains plans its memory: that of a run with collectors."""
    return cfg.replace({"distributed.collectors": cfg.distributed.collectors or 1})


def make_budget(
    cfg: Config,
    source: ModelSource,
    helpers: Collection[str],
    frozen_dtype: str | None,
    compute_dtype: torch.dtype,
    engine: str | None,
    device: Device,
    work: Workload | None = None,
) -> Budget:
    """`engine` is what `rollout.engine` comes to. Without `work`, each row is as long as the config allows."""
    on_cpu = not device.gpus
    kind = torch.device("cpu" if on_cpu else "cuda")
    compiled = wants_compilation(cfg.model, kind)
    models = footprints(cfg, source, helpers, frozen_dtype or _name(compute_dtype), compute_dtype, compiled, on_cpu)
    work = work or Workload.at_limits(cfg, preset_of(cfg).data, Shapes.of(source.config).context)
    model_type = source.config.get_text_config().model_type
    shares_prefixes = cfg.model.fast_path and model_type in SHARING_TYPES | WRAPPED_SHARING_TYPES
    built_in: EngineKind = "graph" if shares_prefixes and wants_triton(cfg.model, kind) else "eager"
    kinds: dict[str | None, EngineKind] = {"vllm": "vllm", "torch": built_in}
    rewards = RewardModels.of(cfg, work.longest_row, on_cpu)
    return Budget(cfg, models, work, device, kinds.get(engine), shares_prefixes, rewards)


def fit_sizes(budget: Budget, given: Mapping[str, Any]) -> Sizes:
    """The largest sizes that fit, beside the `given` ones. If none does, the smallest."""
    room = _room_for_training(budget)

    def fits(tokens: int, checkpointing: bool) -> bool:
        return sum(budget.training(tokens, checkpointing).values()) <= room

    needed = budget.pass_tokens(given.get("tokens_per_microbatch", _FEWEST_TOKENS_UNCHECKPOINTED))
    checkpointing = given.get("activation_checkpointing", not fits(needed, False))
    useful = [tokens for tokens in _MICROBATCH_TOKENS if _keeps_ranks_busy(budget, tokens)]
    fitting = [tokens for tokens in useful if fits(tokens, checkpointing)] or [_MICROBATCH_TOKENS[-1]]
    # If the longest row that the config allows fits no pass, smaller passes would only slow the other rows.
    tokens = next((tokens for tokens in fitting if fits(budget.pass_tokens(tokens), checkpointing)), fitting[0])
    sizes = replace(Sizes(tokens, ROW_COUNTS[-1], checkpointing, _name(budget.policy.compute_dtype)), **given)
    return replace(sizes, max_concurrent_samples=given.get("max_concurrent_samples") or _rows(budget, sizes))


def _room_for_training(budget: Budget) -> float:
    room = budget.learner_room - sum(budget.kept().values())
    if budget.own_engine != "vllm":
        return room
    least = budget.vllm_in(0)
    if sleeps(budget.cfg):
        return room - least.overhead
    # Unless the config sets vLLM's memory, its cache and the training pass each get half of what is left.
    return (room - least.awake) / (1 if least.has_room else 2)


def _keeps_ranks_busy(budget: Budget, tokens: int) -> bool:
    """Whether a typical minibatch has a pass of so many tokens for each rank."""
    work, ranks = budget.work, budget.policy.ranks
    return ranks == 1 or tokens * ranks * budget.cfg.train.minibatches <= work.episodes * work.typical_rest


def _rows(budget: Budget, sizes: Sizes) -> int:
    """The most rows of a typical length that the engine has room for. A cache that is too small makes rows wait."""
    in_collectors = budget.cfg.distributed.collectors
    if budget.engine == "vllm":
        return (budget.vllm_alone() if in_collectors else budget.vllm_beside(sizes)).rows
    if in_collectors:
        room = budget.sampler_room - sum(budget.sampler_keeps().values())
    else:
        room = budget.learner_room - sum(budget.kept().values())
    shapes, dtype = budget.policy.shapes, budget.policy.compute_dtype
    row = budget.work.typical_rest * slot_bytes(shapes, dtype)
    rows = next(
        (rows for rows in ROW_COUNTS if rows * row + sampling_bytes(shapes, dtype, rows) <= room), ROW_COUNTS[-1]
    )
    return min(rows, DEFAULT_ROWS) if budget.engine == "eager" else rows


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
