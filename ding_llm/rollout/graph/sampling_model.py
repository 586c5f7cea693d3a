"""The learner's model as the sampler runs it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from ding_llm.model import recurrent
from ding_llm.model.architecture import is_within, tower_names
from ding_llm.model.hooks import forward_hooks, has_global_forward_hooks
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.layers import LayerMode, run_in_mode, text_model


class SamplingModel:
    """A copy of the learner's module tree, with its tensors. Only fp32 matrices that compute in bf16 are copied.

    Autocast would convert those again for every token.
    """

    def __init__(self, learner: LanguageModel, mode: LayerMode) -> None:
        self._learner = learner
        self._signature = _signature(learner.module)
        self._sources: list[Tensor] = []
        self._copies: list[Tensor] = []
        module = self._clone_tree(learner.module)
        self.model = LanguageModel(
            module,
            learner.device,
            learner.compute_dtype,
            shares_prefixes=True,
            is_hybrid=recurrent.install(text_model(module)),
            vision=learner.vision,
            mode=mode,
        )
        for layer in self.model.layers():
            run_in_mode(layer, mode)

    def is_current(self) -> bool:
        """False once a module, setting, hook or tensor of the learner's has been replaced."""
        return _signature(self._learner.module) == self._signature

    def has_hooks(self) -> bool:
        return has_global_forward_hooks() or any(_hooks(layer) for layer in self.model.module.modules())

    @torch.no_grad()
    def refresh(self) -> None:
        """Takes on the learner's weights in place, as graphs hold the addresses."""
        for target, source in zip(self._copies, self._sources, strict=True):
            target.copy_(source)

    def _clone_tree(self, root: nn.Module) -> nn.Module:
        clones: dict[str, nn.Module] = {}
        towers = tower_names(root)
        for path, module in root.named_modules(remove_duplicate=False):  # Parents come before their children.
            clones[path] = _shallow_copy(module)
            if not is_within(path, towers):  # Images go through the learner's own tower.
                self._narrow_weights(clones[path])
            if path:
                parent, _, name = path.rpartition(".")
                clones[parent].add_module(name, clones[path])
        return clones[""]

    def _narrow_weights(self, clone: nn.Module) -> None:
        """Gives a module that multiplies by its fp32 weights its own copies of them, in the compute dtype."""
        dtype = self._learner.compute_dtype
        weights = dict(clone.named_parameters(recurse=False))
        multiplies = not isinstance(clone, nn.Embedding) and any(weight.ndim > 1 for weight in weights.values())
        if dtype == torch.float32 or not multiplies:
            return
        for name, weight in weights.items():
            if weight.dtype == torch.float32:
                narrow = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
                clone.register_parameter(name, narrow)
                self._sources.append(weight)
                self._copies.append(narrow)


def _shallow_copy(module: nn.Module) -> nn.Module:
    """A copy whose children and parameters can be replaced without touching the original. All else is shared.

    `copy.copy` alone would also share the dicts that hold those two.
    """
    state = dict(module.__getstate__())
    for name, value in state.items():
        if isinstance(value, dict) and any(isinstance(item, nn.Module | nn.Parameter) for item in value.values()):
            state[name] = value.copy()
    clone = copy.copy(module)
    clone.__setstate__(state)
    return clone


def _hooks(module: nn.Module) -> list[int]:
    """The ids of a module's forward hooks, but for transformers' own, which only collect outputs on request."""
    hooks = forward_hooks(module)
    return [key for key, hook in hooks.items() if not getattr(hook, "__module__", "").startswith("transformers.")]


def _settings(module: nn.Module) -> dict[str, Any]:
    """A module's plain attributes, such as a scale, which a graph or compiled code takes as constants."""
    return {name: value for name, value in vars(module).items() if isinstance(value, int | float | str)}


def _signature(module: nn.Module) -> list[Any]:
    """All that the copy and its graphs depend on, but for the values of the weights."""
    tensors = [(id(tensor), tensor.data_ptr()) for tensor in (*module.parameters(), *module.buffers())]
    return [tensors, [(layer, layer.forward, _hooks(layer), _settings(layer)) for layer in module.modules()]]
