"""Values that follow from a config. The presets and registries import torch, so each is imported when it is needed."""

import json
from typing import Any

from ding_llm.config import Config, ConfigLike, load_config
from ding_llm.errors import InputError


def get_train_batch_size(cfg: ConfigLike) -> int:
    """Rows in a training batch: its groups times `rollout.samples_per_prompt`, or offline `train.rows_per_batch`."""
    cfg = load_config(cfg)
    if not _is_online(cfg):
        return cfg.train.rows_per_batch
    return (cfg.train.groups_per_batch or cfg.rollout.prompts_per_step) * cfg.rollout.samples_per_prompt


def get_train_batch_size_per_gpu(cfg: ConfigLike, gpus: int | None = None) -> int:
    """Each learner's share of those rows, rounded down but at least 1.

    The learners are `distributed.learners`, or as many as fit on `gpus` GPUs beside the collectors and the evaluator.
    """
    cfg = load_config(cfg)
    learners = cfg.distributed.learners if gpus is None else learners_that_fit(cfg, gpus)
    return max(get_train_batch_size(cfg) // learners, 1)


def parse_priority_fn_args(raw_data: str | None, priority_fn: str = "linear_decay") -> dict[str, Any]:
    """The `fn_args` of the JSON `{"priority_fn", "fn_args"}` if it names `priority_fn`, or else that one's defaults."""
    stored: Any
    try:
        stored = json.loads(raw_data or "")
    except (ValueError, RecursionError):
        stored = None
    is_for_this_function = isinstance(stored, dict) and stored.get("priority_fn") == priority_fn
    if is_for_this_function and isinstance(stored.get("fn_args"), dict):
        return dict(stored["fn_args"])
    from ding_llm.buffer.priority import PRIORITY_FUNC

    function = PRIORITY_FUNC.get(priority_fn)
    return dict(function.default_config()) if hasattr(function, "default_config") else {}


def sampler_gpus(cfg: Config) -> float:
    """What the collectors and the evaluator reserve together, on a machine with GPUs."""
    if not _is_online(cfg):
        return 0
    roles = cfg.distributed
    samplers = roles.collectors + (1 if roles.evaluator else 0)
    per_sampler = cfg.vllm.tensor_parallel_size if roles.gpus_per_collector is None else roles.gpus_per_collector
    return samplers * per_sampler


def learners_that_fit(cfg: Config, gpus: int) -> int:
    """How many learners `gpus` GPUs hold beside the collectors and the evaluator."""
    taken = sampler_gpus(cfg)
    per_learner = cfg.distributed.gpus_per_learner
    if per_learner == 0 and taken <= gpus:
        return cfg.distributed.learners
    learners = int((gpus - taken) / (per_learner or 1) + 1e-9)  # Shares such as 0.1 do not divide exactly.
    if learners < 1:
        raise InputError(
            f"No GPU is left to train on: sampling takes {taken:g} of {gpus}. "
            "Add GPUs, or lower distributed.collectors or vllm.tensor_parallel_size."
        )
    return learners


def _is_online(cfg: Config) -> bool:
    from ding_llm.policies.presets import preset_of

    return preset_of(cfg).data == "problems"
