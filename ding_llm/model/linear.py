"""fp32 matrix products through oneDNN, on the CPUs where torch's default library is much slower."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@cache
def _onednn_is_faster() -> bool:
    # MKL leaves AVX-512 unused on AMD. Decided by the CPU's name, not by a timing, so that runs repeat exactly.
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_f", False)


def _takes_onednn(x: Tensor) -> bool:
    plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain_fp32 and x.numel() > 0 and bool(torch.backends.mkldnn.enabled) and _onednn_is_faster()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, for use where no gradient is recorded."""
    if not _takes_onednn(x):
        return nn.functional.linear(x, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # As in torch's own linear, a frozen weight keeps no input alive.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight.T) if ctx.needs_input_grad[0] else None,
            product(rows.T, x.reshape(len(rows), -1).T) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return product(x, self.weight, self.bias)
        return _Product.apply(x, self.weight, self.bias) if _takes_onednn(x) else super().forward(x)


def use_fastest_linear(module: nn.Module) -> None:
    if _takes_onednn(next(module.parameters())):
        for layer in module.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = Linear
