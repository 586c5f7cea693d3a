"""The GPUs that a sweep has, and how many each run takes."""

import math
import os

import torch

from ding_llm.cluster.placement import learner_gpus, sampler_count, sampler_gpus
from ding_llm.config import Config
from ding_llm.errors import InputError


def visible_gpus() -> list[str]:
    """The GPUs that torch finds, by the names that select them in a child's CUDA_VISIBLE_DEVICES."""
    count = torch.cuda.device_count()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in visible.split(",")][:count]  # CUDA stops at the first name that it lacks.
    return [str(index) for index in range(count)]


def gpus_for(cfg: Config, available: int, gpus_per_run: int | None) -> int:
    """How many GPUs a run gets to itself. It is 0 for one that is on the CPU, on a named GPU or on a cluster."""
    roles = cfg.distributed
    is_placed = cfg.model.device not in ("auto", "cuda") or roles.address not in (None, "local")
    if gpus_per_run is None and (is_placed or not available):
        return 0
    cuda = torch.device("cuda")
    samplers = sampler_gpus(roles, cfg.vllm, cuda) * sampler_count(roles)
    own_engine = 1 if roles.collectors else cfg.vllm.tensor_parallel_size
    needed = max(math.ceil(round(learner_gpus(roles, cuda) * roles.learners + samplers, 6)), own_engine)
    if gpus_per_run is not None and gpus_per_run < needed:
        raise InputError(f"It needs {needed} GPUs, and each run is to get {gpus_per_run}. Raise --gpus-per-run.")
    given = gpus_per_run or needed
    if given > available:
        raise InputError(f"It is to get {given} GPUs, and torch finds {available}. Check CUDA_VISIBLE_DEVICES.")
    return given
