"""fp32 matrix products through oneDNN, on the CPUs where torch's default library is much slower."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.model.autograd import refuse_create_graph

_FEW_ROWS = 128
_FEW_WEIGHTS = 4096  # Up to here, a call of oneDNN costs more than it saves.
_any_layout = ContextVar("any_layout", default=False)


@cache
def _amd_has(feature: str) -> bool:
    """Whether this is an AMD CPU with the feature. It goes by the name, not by a timing, so that runs repeat."""
    if not hasattr(torch.cpu, "get_capabilities"):  # An older torch.
        return False
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and "AMD" in cpu.get("cpu_name", "") and cpu.get(feature, False)


def uses_onednn() -> bool:
    """Whether any product on this CPU goes through oneDNN."""
    return _amd_has("avx2")


def _takes_onednn(x: Tensor, weights: int, feature: str = "avx512_f") -> bool:
    """Whether oneDNN is the faster library for this product. On AMD, MKL leaves AVX-512 unused."""
    if weights <= _FEW_WEIGHTS or not _amd_has(feature):
        return False
    plain_fp32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain_fp32 and x.numel() > 0 and bool(torch.backends.mkldnn.enabled)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # noqa: SLF001
    return result


@contextmanager
def any_layout() -> Iterator[None]:
    """Lets the product of a few rows come back column by column, which not every model's code accepts."""
    token = _any_layout.set(True)
    try:
        yield
    finally:
        _any_layout.reset(token)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, on any device, for use where no gradient is recorded."""
    if _any_layout.get() and x.numel() <= _FEW_ROWS * x.shape[-1] and _takes_onednn(x, weight.numel(), "avx2"):
        # oneDNN packs its second operand in each call. Swapped, this is as fast as weights that are packed ahead.
        result = _onednn(weight, x.reshape(-1, x.shape[-1])).t().view(*x.shape[:-1], -1)
        return result if bias is None else result.add_(bias)
    if _takes_onednn(x, weight.numel()):
        return _onednn(x, weight, bias)
    return nn.functional.linear(x, weight, bias)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`."""
    return _onednn(by_rows(grad.T), x.T) if _takes_onednn(grad, grad.shape[1] * x.shape[1]) else grad.T @ x


def by_rows(matrix: Tensor) -> Tensor:
    """`contiguous()` for a transposed matrix. A channel shuffle of narrow strips is torch's only vectorised way."""
    rows, columns = matrix.shape
    if matrix.is_contiguous():
        return matrix
    strip = 32 if rows % 32 == 0 else rows
    strips = matrix.T.reshape(columns, -1, strip).transpose(0, 1).reshape(-1, 1, 1, columns * strip)
    return nn.functional.channel_shuffle(strips.permute(0, 3, 1, 2), columns).reshape(rows, columns)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # As in torch's own linear, a frozen weight keeps no input alive.
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph()
        x, weight = ctx.saved_tensors
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight.T) if ctx.needs_input_grad[0] else None,
            weight_gradient(rows, x.reshape(len(rows), -1)) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


class Linear(nn.Linear):
    """A linear layer that multiplies through `product`, forward and backward."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return product(x, self.weight, self.bias)
        if _takes_onednn(x, self.weight.numel()):
            return _Product.apply(x, self.weight, self.bias)
        return super().forward(x)


def use_fastest_linear(module: nn.Module) -> None:
    """Turns each linear layer that gains by oneDNN into a `Linear`."""
    for layer in module.modules():
        if type(layer) is nn.Linear and _takes_onednn(layer.weight, layer.weight.numel(), "avx2"):
            layer.__class__ = Linear
