"""Our own backward passes cannot be differentiated. With torch's `once_differentiable`, that can pass unnoticed."""

import torch

from ding_llm.errors import InputError


def refuse_create_graph() -> None:
    if torch.is_grad_enabled():
        raise InputError(
            "The fast path has no second derivatives. Leave out create_graph=True, or set model.fast_path=false and "
            "run the model inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
