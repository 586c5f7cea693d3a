"""Moves weights into vLLM's workers, one layer at a time.

A layer is packed into one buffer on the first worker's device. That worker opens it by CUDA IPC, or reads it from a
file, and broadcasts it over vLLM's own group, which is NCCL on GPUs. vLLM's NCCL transfer would put this process into
that group, and a group cannot have two processes of one GPU. Its IPC transfer wants a copy on every GPU.
"""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from ding_llm._core.log import logger
from ding_llm.model.packed_layer import PackedLayer

from .process import VllmProcess


class Transfer:
    def __init__(self, process: VllmProcess, device: torch.device) -> None:
        self._process = process
        self._device = device

    def update(self, layers: Iterable[dict[str, Tensor]]) -> None:
        """Replace all of vLLM's weights. Each layer's dict is emptied, so that it is gone before the next comes."""
        self._process.call("on_workers", "start_weight_update")
        for layer in layers:
            self._send(layer)
        self._process.call("on_workers", "finish_weight_update")
        self._process.call("on_workers", "tidy_after_update")

    def _send(self, layer: dict[str, Tensor]) -> None:
        if not layer:
            return
        packing = PackedLayer.of(layer)
        packed = packing.pack(layer, self._device if self._has_ipc else torch.device("cpu"))
        layer.clear()
        size, layout = len(packed), list(packing.layout())
        if self._has_ipc:
            self._process.call("on_workers", "receive_layer", _share(packed), size, layout)
            return
        file = self._process.folder / "layer"
        packed.numpy().tofile(file)
        del packed
        self._process.call("on_workers", "receive_layer", str(file), size, layout)
        file.unlink()

    @cached_property
    def _has_ipc(self) -> bool:
        if self._device.type != "cuda":
            return False
        ones = torch.ones(1, device=self._device)
        try:
            handle = _share(ones)
        except RuntimeError as error:
            obstacle = str(error)
        else:
            obstacle = self._process.call("on_workers", "why_no_ipc", handle)[0]
        if obstacle:
            logger.warning(
                "CUDA IPC does not work here (%s), so weights reach vLLM through a file, which is slower. "
                "One cause is expandable_segments in PYTORCH_CUDA_ALLOC_CONF.",
                obstacle.splitlines()[0],
            )
        return not obstacle


def _share(tensor: Tensor) -> tuple[Any, ...]:
    """The IPC handle of a tensor on a GPU."""
    torch.cuda.synchronize(tensor.device)
    handle: tuple[Any, ...] = reduce_tensor(tensor)[1]
    return handle
