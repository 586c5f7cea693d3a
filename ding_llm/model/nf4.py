"""Linear layers in 4-bit NormalFloat, through bitsandbytes."""

from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.errors import import_extra

from .architecture import is_multimodal, name_of, skeleton, tower_names

bnb = import_extra("bitsandbytes", "nf4", "model.frozen_dtype=nf4")


def quantization_config(config: Any) -> Any:
    """Quantises the linear layers of a model's text model, but for its head."""
    from transformers import BitsAndBytesConfig

    skipped = None  # transformers then finds the head.
    if is_multimodal(config):
        module = skeleton(config)
        skipped = [*tower_names(module), name_of(module.get_output_embeddings(), module)]
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=skipped)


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
