"""The methods that we add to vLLM's workers. They import this file by itself, so it uses nothing of ding_llm."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor

# Where `reduce_tensor` puts the GPU's index, which differs between processes.
_DEVICE_ARGUMENT = 6


class WeightReceiver:
    """vLLM mixes this into its worker class. Each call goes to all workers."""

    rank: int
    device: torch.device
    vllm_config: Any
    model_runner: Any

    def why_no_ipc(self, handle: tuple[Any, ...]) -> str | None:
        """What keeps the first worker from reading a tensor of ones in the sender's memory, if anything."""
        try:
            return None if self.rank or _open_shared(handle, self.device).eq(1).all() else "it read other values"
        except RuntimeError as error:
            return str(error)

    @torch.no_grad()
    def receive_layer(
        self, source: str | tuple[Any, ...], size: int, layout: list[tuple[str, torch.dtype, torch.Size, slice]]
    ) -> None:
        """Load the weights that lie packed in a file or behind an IPC handle. The first worker passes them on."""
        from vllm.config import set_current_vllm_config
        from vllm.distributed import get_tp_group

        if self.rank:
            packed = torch.empty(size, dtype=torch.uint8, device=self.device)
        elif isinstance(source, str):
            packed = torch.from_file(source, size=size, dtype=torch.uint8).to(self.device)
        else:
            packed = _open_shared(source, self.device)
        get_tp_group().broadcast(packed)
        # vLLM may hold a weight until the update ends. A view would keep the whole layer alive.
        weights = ((name, packed[place].view(dtype).view(shape).clone()) for name, dtype, shape, place in layout)
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.get_model().load_weights(weights)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def tidy_after_update(self) -> None:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return
        # CPU kernels read packed weights, and an update does not pack those of a tied output layer or of experts.
        for layer in self.model_runner.get_model().modules():
            if isinstance(layer, ParallelLMHead):
                layer.quant_method.process_weights_after_loading(layer)
            elif isinstance(layer, RoutedExperts):
                layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    @torch.no_grad()
    def survey_weights(self) -> dict[str, tuple[bool, bool]]:
        """For each weight, whether it holds a NaN, and whether it holds a number other than the 0 of padding."""
        is_quantized = bool(self.vllm_config.model_config.quantization)
        return {  # These reductions copy nothing, and the GPU may be full.
            name: (bool(values.max().isnan()), bool(values.nansum()))
            for name, values in _weights_in_use(self.model_runner.get_model(), is_quantized)
            if values.is_floating_point() and values.numel()
        }

    def survey_adapter(self) -> set[float]:
        """The largest value of each matrix that the LoRA kernels read."""
        largest = set()
        for layer in self.model_runner.get_model().modules():
            for matrices in (getattr(layer, "lora_a_stacked", ()), getattr(layer, "lora_b_stacked", ())):
                largest |= {matrix.max().item() for matrix in matrices if matrix.numel()}
        return largest


def _open_shared(handle: tuple[Any, ...], device: torch.device) -> Tensor:
    arguments = list(handle)
    arguments[_DEVICE_ARGUMENT] = device.index
    shared: Tensor = rebuild_cuda_tensor(*arguments)
    return shared


def _weights_in_use(model: Any, is_quantized: bool) -> Iterator[tuple[str, Tensor]]:
    """The parameters. Where a CPU kernel has its own copy of a matrix, that shows in the sums of its rows."""
    for prefix, layer in model.named_modules():
        if is_quantized and hasattr(layer, "quant_method"):  # No NaN need outlast quantization.
            continue
        yield from layer.named_parameters(prefix, recurse=False)
        if hasattr(layer, "cpu_linear"):
            width = getattr(layer, "embedding_dim", None) or getattr(layer, "input_size_per_partition", None)
            ones = torch.ones(1, width or layer.input_size, dtype=layer.params_dtype)
            yield prefix, layer.quant_method.apply(layer, ones)
