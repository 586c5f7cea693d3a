"""The GPUs and the memory that a policy's vLLM takes, by what is free when it starts."""

from dataclasses import replace

from ding_llm._core.log import logger
from ding_llm.config import Config

from .learner.models import Models
from .learner.sizes import as_sampler, follows_memory, measured_budget

# Beside collectors, ranks sample only for a script's own rollouts. These keys are then meant for the collectors.
_WITHOUT_COLLECTORS = {
    "distributed.collectors": 0,
    "distributed.max_staleness": 0,
    "vllm.tensor_parallel_size": 1,
    "vllm.gpu_memory_utilization": None,
    "vllm.kv_cache_gb": None,
    "vllm.sleep": None,
}


def plan_vllm_share(cfg: Config, models: Models) -> tuple[Config, list[int]]:
    """The config with vLLM's memory and its number of GPUs filled in, and the GPUs of the learner's ranks."""
    if cfg.distributed.collectors and cfg.distributed.learners > 1:
        cfg = cfg.replace(_WITHOUT_COLLECTORS)
    device = models.device
    if not follows_memory(device):
        return cfg, []
    sizes = models.sizes  # They go by the memory that is free before vLLM starts.
    trains = models.engine_dtype is None
    planned = cfg if trains else as_sampler(cfg)
    has_learner = trains and models.holds_weights  # What a sampler has loaded is missing from its free memory.
    budget = measured_budget(planned, models.source, device, models.helpers, sizes.frozen_dtype, "vllm", has_learner)
    if gpus := models.gpus_of_ranks():
        budget = replace(budget, device=budget.device._replace(gpus=len(gpus)))

    # Where the learner could not even load, the policy can only be meant to sample.
    learner = sum(size for part, size in budget.kept().items() if part != "batch")
    is_alone = budget.own_engine is None or learner > budget.device.free
    memory = budget.vllm_alone() if is_alone else budget.vllm_beside(sizes)
    logger.info(
        "vLLM takes %.1f GB on each of %d GPU(s), with a cache of %d tokens for up to %d replies at a time.",
        *(memory.awake / 1e9, memory.gpus, memory.cached_tokens, memory.rows),
    )
    if not memory.has_room:
        logger.warning("By its estimate, vLLM lacks the room for that. `ding-llm doctor --gpus` says what would fit.")
    own_gpus = cfg.distributed.gpus_per_collector if is_alone else cfg.distributed.gpus_per_learner
    return memory.applied_to(cfg, budget.device.total, shares_gpu=(own_gpus or 1) < 1), gpus
