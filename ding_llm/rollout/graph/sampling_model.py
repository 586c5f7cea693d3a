"""The learner's model as the sampler runs it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ding_llm.model.language_model import LanguageModel
from ding_llm.model.layers import LayerMode, follow


class SamplingModel:
    """A copy of the learner's module tree, with its tensors. Only fp32 matrices that compute in bf16 are copied.

    Autocast would convert those again for every token.
    """

    def __init__(self, learner: LanguageModel, mode: LayerMode) -> None:
        self._learner, self._signature = learner, _signature(learner.module)
        self._sources: list[Tensor] = []
        self._copies: list[Tensor] = []
        module = self._clone(learner.module)
        self.model = LanguageModel(module, learner.device, learner.compute_dtype, shares_prefixes=True, mode=mode)
        for layer in self.model.layers():
            follow(mode, layer)

    def is_current(self) -> bool:
        """False once a module, setting, hook or tensor of the learner's has been replaced."""
        return _signature(self._learner.module) == self._signature

    def has_hooks(self) -> bool:
        if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
            return True
        return any(_hooks(layer) for layer in self.model.module.modules())

    @torch.no_grad()
    def refresh(self) -> None:
        """Takes on the learner's weights in place, as graphs hold the addresses."""
        for target, source in zip(self._copies, self._sources, strict=True):
            target.copy_(source)

    def _clone(self, module: nn.Module) -> nn.Module:
        clone = copy.copy(module)
        clone._modules = {
            name: None if child is None else self._clone(child) for name, child in module._modules.items()
        }
        clone._parameters = dict(module._parameters)
        own = dict(module.named_parameters(recurse=False))
        multiplies = not isinstance(module, nn.Embedding) and any(weight.ndim > 1 for weight in own.values())
        for name, weight in own.items():
            if multiplies and weight.dtype == torch.float32 != self._learner.compute_dtype:
                narrow = nn.Parameter(weight.detach().to(self._learner.compute_dtype), requires_grad=False)
                clone._parameters[name] = narrow
                self._sources.append(weight)
                self._copies.append(narrow)
        return clone


def _hooks(module: nn.Module) -> list[int]:
    """Leaves out transformers' own, which only collect outputs for a call that asks for them."""
    hooks = module._forward_hooks | module._forward_pre_hooks
    return [key for key, hook in hooks.items() if not getattr(hook, "__module__", "").startswith("transformers.")]


def _settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}


def _signature(module: nn.Module) -> list[Any]:
    tensors = [(id(tensor), tensor.data_ptr()) for tensor in (*module.parameters(), *module.buffers())]
    return [tensors, [(layer, layer.forward, _hooks(layer), _settings(layer)) for layer in module.modules()]]
