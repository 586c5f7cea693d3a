"""torch's attention kernel for a CPU, with the layouts of `tree_attention.attend_folded`.

Called by name, it hands over the softmax's log-sum-exp, so that the backward pass need not repeat the forward.
"""

import torch
from torch import Tensor


def serves(query: Tensor) -> bool:
    return query.is_cpu


def forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp."""
    output, log_sum_exp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(  # noqa: SLF001
        query, key.transpose(1, 2), value.transpose(1, 2), attn_mask=bias, scale=scale
    )
    return output, log_sum_exp


def backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    scale: float | None,
    output: Tensor,
    log_sum_exp: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value."""
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    d_query, d_key, d_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(  # noqa: SLF001
        grad, query, key, value, output, log_sum_exp, dropout_p=0.0, is_causal=False, attn_mask=bias, scale=scale
    )
    return d_query, d_key.transpose(1, 2), d_value.transpose(1, 2)
