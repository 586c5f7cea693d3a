"""Adapters such as PiSSA, which start as a part of their base's weights and train on top of the residual."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.errors import InputError

# Values of peft's `init_lora_weights`. These leave the base as it is.
_PLAIN = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# These are subtracted again whenever the adapter loads. The others went by random numbers or by data.
_REPEATABLE = ("pissa", "olora", "loftq")


def needs_residual(adapter_config: Mapping[str, Any]) -> bool:
    return _init_of(adapter_config) not in _PLAIN


def check_residual(adapter_config: Mapping[str, Any], path: str) -> None:
    """Refuses an adapter that peft would load onto other weights than it was trained with."""
    init = _init_of(adapter_config)
    if init not in (*_PLAIN, *_REPEATABLE):
        raise InputError(
            f"{path} has init_lora_weights={init}, which changed its base model in a way that cannot be repeated. "
            "Save it with peft's path_initial_model_for_weight_conversion. Or, in its adapter_config.json, name the "
            "changed model as base_model_name_or_path and set init_lora_weights to true."
        )


def _init_of(adapter_config: Mapping[str, Any]) -> str:
    return str(adapter_config.get("init_lora_weights", True)).lower()


class Residual:
    """Has peft compute the residual of one LoRA layer's weight, apart from the model."""

    def __init__(self, layer: Any, config: Any) -> None:
        import peft

        base = layer.get_base_layer()
        self._device, self._dtype = base.weight.device, base.weight.dtype
        self._blank = deepcopy(base).to("meta")
        self._config = peft.LoraConfig(
            r=layer.r["default"],
            lora_alpha=layer.lora_alpha["default"],
            use_rslora=config.use_rslora,
            fan_in_fan_out=config.fan_in_fan_out,
            init_lora_weights=config.init_lora_weights,
            loftq_config=config.loftq_config,
            target_modules=["0"],
        )

    def of(self, weight: Tensor) -> Tensor:
        import peft

        base = deepcopy(self._blank)
        base.weight = nn.Parameter(weight.to(self._device, self._dtype, copy=True))
        with torch.random.fork_rng([]):
            peft.inject_adapter_in_model(deepcopy(self._config), nn.Sequential(base))
        residual = base.weight.detach()
        del base.weight  # peft's layer refers to itself, and would keep it until the next garbage collection.
        return residual
