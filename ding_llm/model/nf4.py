"""Linear layers in 4-bit NormalFloat, through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.errors import import_extra

bnb = import_extra("bitsandbytes", "nf4", "model.frozen_dtype=nf4")


def quantization_config() -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")


class Nf4Linear(bnb.nn.Linear4bit):  # type: ignore[name-defined]
    """bitsandbytes' own layer ignores autocast, and on some CPUs repacks its weight so that no gradient passes."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        product: Tensor = bnb.matmul_4bit(x, self.weight, quant_state=self.weight.quant_state)
        return product if self.bias is None else product + self.bias.to(product.dtype)


def compute_in_activation_dtype(module: nn.Module) -> None:
    for layer in module.modules():
        if type(layer) is bnb.nn.Linear4bit:
            layer.__class__ = Nf4Linear
