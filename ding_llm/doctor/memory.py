"""The memory that the run's sizes need, from the models' shapes and the trial's lengths."""

import math
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from ding_llm.model.gpu.parts import ON
from ding_llm.model.head import LOGITS_PER_CHUNK
from ding_llm.model.memory import FP32, Footprint, mixer_bytes, row_state_bytes, slot_bytes
from ding_llm.model.shapes import RecurrentShape
from ding_llm.policies.learner.sizes import footprints, resident_bytes

from .record import Learner, Trial
from .report import Finding
from .shape import Shape, real_shape

LESS_MEMORY = (
    "Set lora.rank, train.optimizer=adamw_8bit or train.activation_checkpointing=true, lower "
    "train.tokens_per_microbatch or rollout.max_concurrent_samples, or raise distributed.learners."
)
_TIGHT = 0.85
"""Above this share of the memory, there is a warning."""


def held_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return int(psutil.Process().memory_info().rss)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory(trial: Trial) -> Iterator[Finding]:
    """Whether the run's own sizes fit the device."""
    shape = real_shape(trial) if trial.learner else None
    if not trial.learner or not shape:
        return
    cfg, learner, device = trial.cfg, trial.learner, trial.policy.device
    roles = cfg.distributed
    compiled = trial.policy.gpu_parts.get("compilation") == ON
    models = footprints(
        cfg, trial.policy.models.source, learner.helpers, trial.sizes.frozen_dtype, learner.dtype, compiled
    )
    capacity = _capacity(device)
    weights = models["policy"].weights()
    engine = _engine_bytes(trial, learner, shape, models["policy"], capacity) if trial.samples else 0

    parts = _learner_parts(trial, learner, shape, models)
    if trial.engine == "vllm" and not roles.collectors:
        sleeps = device.type == "cuda" and cfg.vllm.sleep is not False
        parts["vLLM"] = 0 if sleeps else engine
    elif trial.samples and not roles.collectors:
        if roles.learners > 1:  # A whole copy, to sample from.
            parts["weights"] += weights
        if engine > parts["activations"]:  # The two are never held at once.
            parts |= {"activations": 0, "KV cache": engine}
    collector = engine + trial.runtime_bytes + weights if trial.engine == "torch" else engine

    needed = sum(parts.values())
    if device.type == "cuda":
        if roles.collectors and trial.engine == "torch":
            needed = max(needed, collector)
    elif roles.address in (None, "local"):  # All on this machine.
        needed = needed * roles.learners + collector * roles.collectors
    text = _describe(trial, parts, collector, capacity)
    if needed > _TIGHT * capacity:
        yield Finding("Memory", "fail" if needed > capacity else "warn", text, LESS_MEMORY)
    else:
        yield Finding("Memory", "ok", text)


def _describe(trial: Trial, parts: dict[str, float], collector: float, capacity: int) -> str:
    roles = trial.cfg.distributed
    total = sum(parts.values())
    listed = ", ".join(f"{name} {size / 1e9:.2g}" for name, size in parts.items() if size >= 0.01 * total)
    text = f"About {_gb(total)}"
    if roles.learners > 1:
        text += " for each rank"
    elif roles.collectors:
        text += " for the learner"
    text += f" ({listed}), estimated"
    if trial.cut_by_trial:
        text += " for replies no longer than the trial's"
    if roles.collectors:
        text += f", and {_gb(collector)} for each collector"
    text += f". The {'GPU' if trial.policy.device.type == 'cuda' else 'machine'} has {_gb(capacity)}."
    return f"{text} In the trial, this process peaked at a measured {_gb(trial.peak_bytes)}."


def _learner_parts(trial: Trial, learner: Learner, shape: Shape, models: dict[str, Footprint]) -> dict[str, float]:
    """The bytes that one learner rank holds, by what they are for."""
    resident = resident_bytes(models)
    ranks = trial.cfg.distributed.learners
    if not (trial.samples and _on_gpu_path(trial) and trial.engine == "torch"):
        del resident["sampler's weights"]
    return {name: size / ranks for name, size in resident.items()} | {
        "activations": _activations(trial, learner, shape, models["policy"]),
        "libraries and data": trial.runtime_bytes,
    }


def _on_gpu_path(trial: Trial) -> bool:
    return trial.policy.gpu_parts.get("tree attention") == ON


def _activations(trial: Trial, learner: Learner, shape: Shape, model: Footprint) -> float:
    """What the largest micro-batch keeps for its backward pass."""
    shapes = model.shapes
    checkpointing = trial.sizes.activation_checkpointing
    fast = trial.cfg.model.fast_path
    device = trial.policy.device.type
    budget = trial.sizes.tokens_per_microbatch
    if fast:  # Beside a long prompt that is held, a pass still takes half the budget.
        budget = max(budget, shape.longest_row + budget // 2)
    tokens = max(min(shape.tokens(learner.shares_prefixes), budget), shape.longest_row)
    if _on_gpu_path(trial):
        return model.training_pass(int(tokens), checkpointing)

    # Two norms, the attention's inputs and output, and the tensors of a gated MLP.
    if not fast:
        floats_per_layer = 10 * shapes.hidden + 4 * shapes.mlp
    elif device == "cpu":
        floats_per_layer = 5 * shapes.hidden + 2 * shapes.mlp
    else:
        floats_per_layer = 8 * shapes.hidden + 2 * shapes.mlp
    recurrent = [mixer_bytes(mixer, learner.dtype) for mixer in shapes.mixers if isinstance(mixer, RecurrentShape)]
    layer = learner.dtype.itemsize * floats_per_layer + max(recurrent, default=0)
    per_token = layer + shapes.layers * FP32 * shapes.hidden if checkpointing else shapes.layers * layer
    logits = 3 * min(tokens * shapes.vocabulary, LOGITS_PER_CHUNK[device] if fast else math.inf)
    in_place = model.parameters.adapter or (fast and device == "cpu")
    output_gradient = 0 if in_place else FP32 * shapes.hidden * shapes.vocabulary
    fragmentation = 1.6 if device == "cpu" else 1  # Measured: what malloc leaves unused between the tensors.
    return float(fragmentation * tokens * per_token + FP32 * logits + output_gradient + model.bf16_copies())


def _engine_bytes(trial: Trial, learner: Learner, shape: Shape, model: Footprint, capacity: int) -> float:
    """All that vLLM takes, or the built-in engine's KV cache."""
    cfg = trial.cfg
    if trial.engine == "vllm":
        if trial.policy.device.type == "cuda" and not cfg.vllm.kv_cache_gb:
            return capacity * (cfg.vllm.gpu_memory_utilization or (0.85 if cfg.distributed.collectors else 0.3))
        cache = (cfg.vllm.kv_cache_gb or 1) * 2**30
        return float(trial.runtime_bytes + model.parameters.total * learner.dtype.itemsize + cache)
    at_once = cfg.rollout.max_concurrent_episodes if trial.noun == "episodes" else trial.sizes.max_concurrent_samples
    groups = min(shape.groups / (cfg.distributed.collectors or 1), at_once / shape.samples)
    tokens = replace(shape, groups=groups).tokens(learner.shares_prefixes)
    slot = slot_bytes(model.shapes, learner.dtype)
    states = groups * shape.samples * row_state_bytes(model.shapes, learner.dtype)
    if trial.policy.gpu_parts.get("paged attention") == ON:  # Rows wait for room, so only one has to fit.
        return float(shape.longest_row * slot + states)
    copies = 3 if learner.shares_prefixes else 1.5  # The pool grows by half, and decoding rows read a copy.
    return float(copies * tokens * slot + states)


def _capacity(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # A container's share.
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return int(min(limits))


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
