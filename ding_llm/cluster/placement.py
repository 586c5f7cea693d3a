"""Shares out GPUs through Ray's resources."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from ding_llm.errors import InputError

from .connection import ray_session
from .scheduling import check_gpus, on_this_node

if TYPE_CHECKING:  # Each placeholder's process imports this module.
    import torch

    from ding_llm.config.schema import DistributedConfig, VllmConfig

_RESERVE_TIMEOUT_S = 60
# How long Ray may take to place ranks on GPUs that are free.
_PLACE_TIMEOUT_S = 5

# The learner's GPUs are reserved once, for as long as any session is open.
_open_sessions = 0
_reservation = ExitStack()


def learner_gpus(settings: DistributedConfig, device: torch.device) -> float:
    """The GPUs that each rank of the learner reserves."""
    if settings.gpus_per_learner is not None:
        return settings.gpus_per_learner
    return 1.0 if device.type == "cuda" else 0.0


def gpus_beyond_ranks(settings: DistributedConfig, vllm: VllmConfig, device: torch.device) -> int:
    """The GPUs that a vLLM in the learner's process takes beside those of the ranks."""
    of_ranks = math.ceil(settings.learners * learner_gpus(settings, device))
    return 0 if settings.collectors or not of_ranks else max(vllm.tensor_parallel_size - of_ranks, 0)


def sampler_gpus(settings: DistributedConfig, vllm: VllmConfig, device: torch.device) -> float:
    """The GPUs that each collector reserves, and the evaluator."""
    if settings.gpus_per_collector is not None:
        return settings.gpus_per_collector
    return vllm.tensor_parallel_size if device.type == "cuda" else 0


def sampler_count(settings: DistributedConfig) -> int:
    """The processes that have an engine of their own: the collectors and the evaluator."""
    return settings.collectors + 1 if settings.evaluator else settings.collectors


@contextmanager
def learner_session(settings: DistributedConfig, vllm: VllmConfig, device: torch.device) -> Iterator[Any]:
    """Yield `ray`, once it is known to have the GPUs for the whole run.

    `device` is reserved for this process, with as many GPUs after it as its vLLM needs beyond the ranks'.
    """
    global _open_sessions
    with ray_session(settings.address) as ray:
        per_learner = learner_gpus(settings, device)
        per_sampler = sampler_gpus(settings, vllm, device)
        samplers = sampler_count(settings)
        beyond = gpus_beyond_ranks(settings, vllm, device)
        needed = per_learner * settings.learners + beyond + per_sampler * samplers
        check_gpus(ray, needed, per_sampler if samplers else 0)
        _open_sessions += 1
        try:
            if per_learner and _open_sessions == 1:
                first = device.index or 0
                _reservation.callback(ray.kill, _reserve_gpu(ray, first, per_learner))
                after = first + math.ceil(per_learner)
                for index in range(after, after + beyond):
                    _reservation.callback(ray.kill, _reserve_gpu(ray, index, 1))
            yield ray
        finally:
            _open_sessions -= 1
            if not _open_sessions:
                _reservation.close()


@contextmanager
def places_for_ranks(ray: Any, count: int, gpus: float, timeout_s: float) -> Iterator[list[dict[str, Any]]]:
    """Yield Ray's options for each of `count` actors: as many as fit beside this process, and the rest on few nodes."""
    # Ray refuses a bundle that asks for nothing.
    bundle = {"GPU": gpus} if gpus else {"CPU": 0.01}
    group = _reserve_together(ray, count, bundle, timeout_s)
    strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
    try:
        resources = {"num_cpus": bundle.get("CPU", 0), "num_gpus": gpus}
        yield [resources | {"scheduling_strategy": strategy(group, index)} for index in range(count)]
    finally:
        if ray.is_initialized():  # The program may have ended its own connection.
            ray.util.remove_placement_group(group)


def _reserve_together(ray: Any, count: int, bundle: dict[str, float], timeout_s: float) -> Any:
    """A placement group. Other jobs may hold some of this node's GPUs, so it tries fewer and fewer bundles there."""
    node_id = ray.get_runtime_context().get_node_id()
    gpus_here = next(node for node in ray.nodes() if node["NodeID"] == node_id)["Resources"].get("GPU", 0)
    most = min(count, int(gpus_here / bundle["GPU"]) - 1) if "GPU" in bundle else count
    for here in range(max(most, 0), -1, -1):
        selectors = [{"ray.io/node-id": node_id} if index < here else {} for index in range(count)]
        group = ray.util.placement_group([bundle] * count, "PACK", bundle_label_selector=selectors)
        is_placed = False
        try:
            is_placed = group.wait(_PLACE_TIMEOUT_S if here else timeout_s)
        finally:
            if not is_placed:
                ray.util.remove_placement_group(group)
        if is_placed:
            return group
    raise TimeoutError(
        f"Ray has had no room for {count} more ranks of the learner in distributed.timeout_s={timeout_s:g}. "
        "Free some GPUs, or lower distributed.learners."
    )


class _Placeholder:
    """An idle actor, which keeps others off its GPU."""

    def gpus(self) -> list[str]:
        import ray

        return list(ray.get_runtime_context().get_accelerator_ids()["GPU"])


def _reserve_gpu(ray: Any, index: int, share: float) -> Any:
    """Put a placeholder on a GPU. Ray cannot be asked for a certain one, so they are started until one lands there."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else []
    wanted = names[index] if index < len(names) else str(index)
    actor_class = ray.remote(num_cpus=0, num_gpus=share, scheduling_strategy=on_this_node(ray))(_Placeholder)
    placeholders = []
    try:
        while True:
            placeholders.append(actor_class.remote())
            if wanted in ray.get(placeholders[-1].gpus.remote(), timeout=_RESERVE_TIMEOUT_S):
                return placeholders.pop()
    except ray.exceptions.RayError as error:
        raise InputError(
            f"Ray cannot give the learner GPU {wanted} of this machine. Start the run on a node of the cluster, "
            "and set model.device to a GPU that is free there."
        ) from error
    finally:
        for placeholder in placeholders:
            ray.kill(placeholder)
