"""One rank: a Ray actor, or for rank 0 a thread of the policy's process."""

import gc
import logging
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel
from ding_llm.cluster.failure import Failure
from ding_llm.cluster.rendezvous import Rendezvous, gpu_of
from ding_llm.model.cpu.heap import return_freed_memory
from ding_llm.policies.learner.models import Role
from ding_llm.policies.learner.sizes import Sizes

from . import group
from .shard import Layout, Shard


class Rank:
    def __init__(self, number: int, device: torch.device) -> None:
        self._number = number
        self._device = device
        self._shards: dict[int, Shard] = {}
        self._mesh: Any = None
        if number:
            logger.setLevel(logging.ERROR)  # Rank 0 says all the same things.

    def answer(self, *request: Any) -> Any:
        """`call` for an actor, which returns its exception as a `Failure`."""
        try:
            return self.call(*request)
        except Exception as error:
            return Failure.of(error, f"rank {self._number} of the learner")

    def call(self, model: int | None, method: str, *arguments: Any) -> Any:
        """Call a method of one model's shard, or with None of the rank itself."""
        target = self if model is None else self._shards[model]
        return getattr(target, method)(*arguments)

    def locate(self) -> tuple[str, str | None]:
        """Its machine's address, and its GPU."""
        import ray

        if self._device.type == "cuda":
            self._device = torch.device("cuda", self._device.index or 0)
            torch.cuda.set_device(self._device)
        return ray.util.get_node_ip_address(), gpu_of(self._device)

    def join(self, threads: int, rendezvous: Rendezvous) -> None:
        if self._device.type == "cpu":
            torch.set_num_threads(threads)
        group.join(rendezvous, self._number, self._device)
        world: Any = dist.group.WORLD
        self._mesh = DeviceMesh.from_group(world, self._device.type)

    def load(self, model: int, role: Role, cfg: Parcel, sizes: Sizes) -> Layout | None:
        self._shards[model] = Shard(cfg.open(), sizes, role, self._device, self._mesh)
        if self._device.type == "cuda":  # peft's layers refer to themselves, and hold what was not sharded.
            gc.collect()
        self._empty_cache()
        return self._shards[model].layout if self._number == 0 else None

    def free_memory(self, models: list[int]) -> None:
        """Drop what a failed step has left in these models, and give the cache back to the GPU's other processes."""
        for model in models:
            self._shards[model].zero_grad()
        self._empty_cache()

    def leave(self) -> None:
        if self._mesh is not None and dist.is_initialized():
            dist.destroy_process_group()
        self._mesh = None
        self.drop(*self._shards)

    def drop(self, *models: int) -> None:
        for model in models:
            if model in self._shards:
                self._shards.pop(model).free()
        self._empty_cache()

    def _empty_cache(self) -> None:
        return_freed_memory()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
