"""Adapters such as PiSSA, which take a part out of their base's weights and train on top of the residual."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.errors import InputError

# Values of peft's `init_lora_weights`. These leave the base as it is.
_PLAIN = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# These change it again whenever the adapter loads. The others depend on random numbers or data, and cannot be repeated.
_REPEATABLE = ("pissa", "olora", "loftq")
# The settings that a residual depends on, beside its layer's rank and alpha.
_SETTINGS = ("init_lora_weights", "use_rslora", "fan_in_fan_out", "loftq_config", "kasa_config")


def needs_residual(adapter_config: Mapping[str, Any]) -> bool:
    return _init_of(adapter_config) not in _PLAIN or adapter_config.get("kasa_config") is not None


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
    return str(adapter_config.get("init_lora_weights") or False).lower()


@contextmanager
def without_residuals(config: Any, module: nn.Module) -> Iterator[Any]:
    """A config with which peft loads the adapter, and leaves the module's own weights as they are."""
    from peft.tuners.tuners_utils import check_target_module_exists

    config = deepcopy(config)
    if _init_of(vars(config)) in _REPEATABLE:
        config.init_lora_weights = True
    values = {}
    if getattr(config, "kasa_config", None):  # No setting keeps it from truncating a weight, so it gets a small one.
        size = max([config.r, *config.rank_pattern.values()]) + 1
        for name, layer in module.named_modules():
            if isinstance(layer, nn.Linear) and check_target_module_exists(config, name):
                values[layer.weight] = layer.weight.data
                layer.weight.data = layer.weight.new_ones(size, size)
    yield config
    for weight, data in values.items():
        weight.data = data


class Residual:
    """Has peft compute the residual of one LoRA layer's weight, apart from the model."""

    def __init__(self, layer: Any, config: Any) -> None:
        import peft

        base = layer.get_base_layer()
        self._device, self._dtype = base.weight.device, base.weight.dtype
        self._blank = deepcopy(base, {id(weight): nn.Parameter(weight.to("meta")) for weight in base.parameters()})
        self._config = peft.LoraConfig(
            r=layer.r["default"],
            lora_alpha=layer.lora_alpha["default"],
            target_modules=["0"],
            **{name: value for name, value in vars(config).items() if name in _SETTINGS},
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
