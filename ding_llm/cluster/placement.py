"""Shares out GPUs through Ray's resources."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ding_llm.config.schema import DistributedConfig, VllmConfig
from ding_llm.errors import InputError

from .connection import check_gpus, on_this_node, ray_session

_WAIT_S = 60
_users = 0
_held = ExitStack()


def learner_gpus(settings: DistributedConfig, device: torch.device) -> float:
    return float(device.type == "cuda") if settings.gpus_per_learner is None else settings.gpus_per_learner


def sampler_gpus(settings: DistributedConfig, vllm: VllmConfig, device: torch.device) -> float:
    usual = vllm.tensor_parallel_size * (device.type == "cuda")
    return usual if settings.gpus_per_collector is None else settings.gpus_per_collector


@contextmanager
def learner_session(settings: DistributedConfig, vllm: VllmConfig, device: torch.device) -> Iterator[Any]:
    """Yields `ray`, which has the GPUs for the whole run and knows that this process uses `device`."""
    global _users
    with ray_session(settings.address) as ray:
        own, samplers = learner_gpus(settings, device), settings.collectors + settings.evaluator
        check_gpus(ray, own * settings.learners + sampler_gpus(settings, vllm, device) * samplers)
        if own and not _users:
            _held.callback(ray.kill, _hold(ray, device.index or 0, own))
        _users += 1
        try:
            yield ray
        finally:
            _users -= 1
            if not _users:
                _held.close()


class _Placeholder:
    def gpus(self) -> list[str]:
        import ray

        return list(ray.get_runtime_context().get_accelerator_ids()["GPU"])


def _hold(ray: Any, index: int, share: float) -> Any:
    """An idle actor on the GPU. Ray cannot be asked for a certain one, so those that it offers first are held too."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    wanted = visible.split(",")[index].strip() if visible else str(index)
    kind = ray.remote(num_cpus=0, num_gpus=share, scheduling_strategy=on_this_node(ray))(_Placeholder)
    others = []
    try:
        while True:
            others.append(kind.remote())
            if wanted in ray.get(others[-1].gpus.remote(), timeout=_WAIT_S):
                return others.pop()
    except ray.exceptions.RayError as error:
        raise InputError(
            f"Ray cannot give the learner GPU {wanted} of this machine. Start the run on a node of the cluster, "
            "and set model.device to a GPU that is free there."
        ) from error
    finally:
        for each in others:
            ray.kill(each)
