"""The sizes that a run takes where its config leaves them unset."""

import gc
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.gpu.parts import wants_compilation
from ding_llm.model.language_model import CPU_MICROBATCH_TOKENS
from ding_llm.model.memory import USABLE_SHARE, Footprint, Moments, Parameters, free_bytes, sampling_bytes, slot_bytes
from ding_llm.model.probe import pick_compute_dtype
from ding_llm.model.shapes import Shapes
from ding_llm.model.source import ModelSource

# Larger passes and batches gain no more speed.
_MICROBATCH_TOKENS = (16384, 8192, 4096, 2048, 1024, 512)
_CONCURRENT_SAMPLES = (1024, 768, 512, 384, 256, 192, 128, 64, 32, 16, 8)
# A smaller pass would leave a GPU so idle that recomputing the layers is the better deal.
_FEWEST_TOKENS_UNCHECKPOINTED = 2048
_TYPICAL_REPLY_TOKENS = 512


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
    """The sizes for a CPU, for sharded learners, and for a checkpoint that recorded none."""
    return Sizes(4096 if device.type == "cuda" else CPU_MICROBATCH_TOKENS, 128, False, "float32")


def recorded_sizes(state: Mapping[str, Any] | None, cfg: Config, device: torch.device) -> dict[str, Any] | None:
    """The sizes of a checkpoint that this run can use, or None if they are from another kind of device.

    A checkpoint without any was made with the fixed ones.
    """
    recorded = dict(state or {"device": device.type, **asdict(fixed_sizes(device))})
    if recorded.pop("device") != device.type:
        return None
    return recorded


def follows_memory(cfg: Config, device: torch.device) -> bool:
    """Whether the sizes are chosen from the free memory, rather than fixed."""
    return device.type == "cuda" and cfg.distributed.learners == 1


def check_frozen_dtype(cfg: Config) -> None:
    if cfg.distributed.learners > 1 and cfg.model.frozen_dtype == "nf4":
        raise InputError(
            "Sharded learners cannot hold frozen weights in nf4, as FSDP does not shard its scales. "
            "Unset model.frozen_dtype, or set distributed.learners=1."
        )


def choose_sizes(
    cfg: Config, source: ModelSource, device: torch.device, helpers: Collection[str], recorded: Mapping[str, Any]
) -> Sizes:
    """Choose each size from the config, or else from what a checkpoint `recorded`, or else from the free memory.

    No model may be loaded yet.
    """
    given = {**recorded, **sizes_in(cfg)}
    if not follows_memory(cfg, device):
        return replace(fixed_sizes(device), **given)
    compute_dtype = pick_compute_dtype(cfg.model, device)
    frozen_dtype = given.get("frozen_dtype", str(compute_dtype).removeprefix("torch."))
    models = footprints(cfg, source, helpers, frozen_dtype, compute_dtype, wants_compilation(cfg.model, device))
    gc.collect()  # An earlier policy's layers refer to themselves.
    free = free_bytes(device) + source.bytes_on(device)  # The footprints count a given model again.
    return fit_sizes(cfg, models, free, {**given, "frozen_dtype": frozen_dtype})


def footprints(
    cfg: Config,
    source: ModelSource,
    helpers: Collection[str],
    frozen_dtype: str,
    compute_dtype: torch.dtype,
    compiled: bool,
) -> dict[str, Footprint]:
    """The memory needs of each model, by its role. `helpers` are among `reference`, `teacher` and `critic`."""
    models = {}
    paths = {"teacher": cfg.algorithm.teacher_path, "critic": cfg.critic.path}
    for role in ("policy", *helpers):
        path = paths.get(role)
        role_source = ModelSource(path) if path else source
        trains = role in ("policy", "critic")
        rank = role_source.adapter_rank or (cfg.lora.rank if trains else None)
        parameters = Parameters.of(role_source.config, rank, cfg.lora.target_modules, cfg.model.train_vision)
        dtype = "float32" if trains and not rank else role_source.held_dtype(frozen_dtype)
        shapes = Shapes.of(role_source.config)
        models[role] = Footprint(shapes, parameters, dtype, compute_dtype, compiled, Moments.of(cfg.train))
    if models["policy"].parameters.adapter:  # With an adapter, the reference takes no second model.
        models.pop("reference", None)
    return models


def resident_bytes(models: Mapping[str, Footprint]) -> dict[str, float]:
    """What stays in memory through sampling and training alike."""
    return {
        "weights": sum(model.weights() for model in models.values()),
        "gradients and optimizer": sum(models[role].optimizer() for role in ("policy", "critic") if role in models),
        "sampler's weights": models["policy"].bf16_copies(),
    }


def fit_sizes(cfg: Config, models: Mapping[str, Footprint], free: float, given: Mapping[str, Any]) -> Sizes:
    """The largest sizes that fit `free` bytes, beside the `given` ones. If none does, the smallest."""
    policy = models["policy"]
    room = USABLE_SHARE * free - sum(resident_bytes(models).values())

    def pass_fits(tokens: int, checkpointing: bool) -> bool:
        trained = [models[role] for role in ("policy", "critic") if role in models]
        return all(model.training_pass(tokens, checkpointing) <= room for model in trained)

    def rows_fit(rows: int) -> bool:
        # A collector has a GPU to itself. A cache that proves too small only makes rows wait.
        space = USABLE_SHARE * free - policy.weights() - policy.bf16_copies() if cfg.distributed.collectors else room
        cache = (
            rows
            * min(cfg.rollout.max_new_tokens, _TYPICAL_REPLY_TOKENS)
            * slot_bytes(policy.shapes, policy.compute_dtype)
        )
        return cache + sampling_bytes(policy.shapes, policy.compute_dtype, rows) <= space

    needed = max(given.get("tokens_per_microbatch", _FEWEST_TOKENS_UNCHECKPOINTED), cfg.rollout.max_new_tokens)
    checkpointing = given.get("activation_checkpointing", not pass_fits(needed, False))
    tokens = next((tokens for tokens in _MICROBATCH_TOKENS if pass_fits(tokens, checkpointing)), _MICROBATCH_TOKENS[-1])
    rows = next(filter(rows_fit, _CONCURRENT_SAMPLES), _CONCURRENT_SAMPLES[-1])
    return replace(Sizes(tokens, rows, checkpointing, policy.dtype), **given)
