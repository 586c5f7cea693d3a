"""How much of its GPUs vLLM gets, and over how many it is split.

vLLM takes `gpu_memory_utilization` times the GPU's whole memory, beyond its CUDA context, and does not start unless so
much is free. Its cache is what is left of that once it has measured how far the GPU's free memory fell as it started.
That counts what another process took meanwhile, so engines that share a GPU are given `kv_cache_memory_bytes` instead.
"""

import math
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

from ding_llm.config import Config
from ding_llm.model.memory import (
    CUDA_CONTEXT,
    NCCL_BUFFERS,
    ROW_COUNTS,
    SAMPLER_BYTES,
    Footprint,
    row_state_bytes,
    slot_bytes,
)
from ding_llm.model.shapes import AttentionShape, Shapes
from ding_llm.model.workload import Workload
from ding_llm.rollout.eager.engine import DEFAULT_ROWS

from .settings import CPU_CACHE_GB

_GIB = 2**30
# vLLM's largest default for the tokens of one pass.
_BATCHED_TOKENS = 16384
# Its CUDA graphs and its kernels' workspaces, which stay while it sleeps. Assumed, not measured.
_GRAPHS = 1.5e9
_FEWEST_CACHED_TOKENS = 4096


@dataclass(frozen=True)
class VllmMemory:
    """The bytes of one engine on each of its GPUs."""

    gpus: int
    rows: int
    overhead: float
    """What stays while it sleeps."""
    weights: float
    activations: float
    cache: float
    cached_tokens: float
    has_room: bool = True
    """If not, these are the least that it needs."""

    @property
    def awake(self) -> float:
        return self.overhead + self.weights + self.activations + self.cache

    def applied_to(self, cfg: Config, total: float, shares_gpu: bool) -> Config:
        """A copy of the config that asks for this, on GPUs of `total` bytes."""
        cache_gb = cfg.vllm.kv_cache_gb or (self.cache / _GIB if shares_gpu else None)
        if cache_gb:  # vLLM then only checks that the share is free.
            share = (self.weights + self.cache) / total
        else:
            share = cfg.vllm.gpu_memory_utilization or (self.awake - _before_start(self.gpus)) / total
        return cfg.replace(
            {
                "vllm.tensor_parallel_size": self.gpus,
                "vllm.gpu_memory_utilization": min(share, 1),
                "vllm.kv_cache_gb": cache_gb,
                "rollout.max_concurrent_samples": self.rows,
            }
        )


def plan_vllm(cfg: Config, model: Footprint, work: Workload, room: float, total: float, ranks: int = 1) -> VllmMemory:
    """vLLM in the `room` that is left of GPUs of `total` bytes.

    Beside several `ranks` on one machine, it takes the fewest of their GPUs whose cache holds a whole step.
    """
    settings = cfg.vllm
    if model.on_cpu:
        rows = cfg.rollout.max_concurrent_samples or DEFAULT_ROWS
        least = _least(model, work, settings.tensor_parallel_size, rows)
        return replace(_with_cache(least, model, (settings.kv_cache_gb or CPU_CACHE_GB) * _GIB), overhead=0)
    sizes = [settings.tensor_parallel_size]
    if settings.tensor_parallel_size == 1 and not (settings.gpu_memory_utilization or settings.kv_cache_gb):
        sizes = splits(model.shapes, ranks)
    plans = [_on_gpus(cfg, model, work, room, total, gpus) for gpus in sizes]
    return next((plan for plan in plans if plan.has_room and plan.cached_tokens >= work.tokens(True)), plans[-1])


def parked_bytes(vllm: VllmMemory, model: Footprint) -> float:
    """The RAM that its weights take while it sleeps. With none installed, that is by the newest vLLM."""
    rounding = 1.0
    if _is_installed_before(0, 34):
        # torch pins each weight in a block of a power of 2 bytes, and most of the bytes are in the MLPs.
        matrix = model.compute_dtype.itemsize * model.shapes.hidden * model.shapes.mlp / vllm.gpus
        rounding = 2 ** math.ceil(math.log2(matrix)) / matrix
    return rounding * vllm.gpus * vllm.weights


def token_table_bytes(cfg: Config, vllm: VllmMemory, config: Any) -> float:
    """The RAM in which each worker keeps the token ids of all rows, for as long a context as they may have."""
    context = Shapes.of(config).context
    context = min(cfg.vllm.max_context_tokens or context, context)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    tables = 4 if "mrope_section" in rope else 1  # With M-RoPE, a token also has three positions.
    return 4 * tables * vllm.gpus * vllm.rows * context


def splits(shapes: Shapes, most: int) -> list[int]:
    """The powers of 2, up to `most`, into which vLLM can split the model."""
    return [2**power for power in range(most.bit_length()) if can_split(shapes, 2**power)]


def can_split(shapes: Shapes, gpus: int) -> bool:
    """Each GPU takes as many heads as the others. Those of keys are repeated if there are too few."""
    keys_split = (layer.kv_heads % gpus == 0 or gpus % layer.kv_heads == 0 for layer in shapes.cached.values())
    return all(layer.heads % gpus == 0 for layer in shapes.mixers) and all(keys_split)


def _on_gpus(cfg: Config, model: Footprint, work: Workload, room: float, total: float, gpus: int) -> VllmMemory:
    """The plan with the most rows that the cache has room for, if their replies are of a typical length."""
    settings = cfg.vllm
    if settings.gpu_memory_utilization:
        room = settings.gpu_memory_utilization * total + _before_start(gpus)
    for rows in [cfg.rollout.max_concurrent_samples] if cfg.rollout.max_concurrent_samples else ROW_COUNTS:
        least = _least(model, work, gpus, rows)
        cache = settings.kv_cache_gb * _GIB if settings.kv_cache_gb else room - least.awake + least.cache
        plan = _with_cache(least, model, cache)
        if plan.cached_tokens >= rows * work.typical_rest:
            break
    if settings.kv_cache_gb or settings.gpu_memory_utilization:
        has_room = plan.cached_tokens >= work.longest_row
    else:
        has_room = cache >= least.cache
    return plan if has_room else replace(least, has_room=False)


def _least(model: Footprint, work: Workload, gpus: int, rows: int) -> VllmMemory:
    """vLLM with the smallest cache that is of use."""
    shapes, counts, size = model.shapes, model.parameters, model.compute_dtype.itemsize
    layer = size * (6 * shapes.hidden + 3 * shapes.mlp / gpus + 2 * shapes.routes * shapes.hidden)
    tokens = max(work.longest_row, min(_FEWEST_CACHED_TOKENS, shapes.context))
    return VllmMemory(
        gpus=gpus,
        rows=rows,
        overhead=_before_start(gpus) + _GRAPHS,
        weights=size * (counts.total / gpus + counts.adapter),
        activations=_BATCHED_TOKENS * layer + rows * shapes.vocabulary * SAMPLER_BYTES,
        cache=tokens * _token_bytes(model, gpus) + _state_bytes(model, gpus, rows),
        cached_tokens=tokens,
    )


def _with_cache(plan: VllmMemory, model: Footprint, cache: float) -> VllmMemory:
    tokens = (cache - _state_bytes(model, plan.gpus, plan.rows)) / _token_bytes(model, plan.gpus)
    return replace(plan, cache=cache, cached_tokens=tokens)


def _token_bytes(model: Footprint, gpus: int) -> float:
    cached = {
        index: AttentionShape(layer.heads, math.ceil(layer.kv_heads / gpus), layer.head_size)
        for index, layer in model.shapes.cached.items()
    }
    return max(slot_bytes(model.shapes._replace(cached=cached), model.compute_dtype), 1)


def _state_bytes(model: Footprint, gpus: int, rows: int) -> float:
    """A hybrid's recurrent states lie in the cache too, and vLLM does not start without room for each row's."""
    return rows * row_state_bytes(model.shapes, model.compute_dtype) / gpus


def _is_installed_before(major: int, minor: int) -> bool:
    package = next(iter(metadata.distributions(name="vllm")), None)
    if package is None:
        return False
    return tuple(int(number) for number in package.version.split(".")[:2]) < (major, minor)


def _before_start(gpus: int) -> float:
    """What a worker takes before vLLM begins to count."""
    return CUDA_CONTEXT + (NCCL_BUFFERS if gpus > 1 else 0)
