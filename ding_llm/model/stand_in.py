"""A model that has the memory of one layer, and stands in for the whole one wherever its values do not matter."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import layer_of, owner_of
from .cpu.heap import return_freed_memory
from .residual import Residual, needs_residual, without_residuals
from .source import ModelSource
from .stored import StoredModel
from .weight_stream import by_layer


class StandIn:
    """What `ModelSource.load_weights` gives, but that all layers of a kind share the values of the first.

    It runs, so the fast paths can be tried on it, and peft gives it the same adapter as the whole model. All that lies
    outside the layers has its own values, and so has what the source's adapter writes to.
    """

    def __init__(self, source: ModelSource, device: torch.device, dtype: str) -> None:
        self._stored = StoredModel(source, dtype)
        self.module = self._stored.module
        self._shared: dict[tuple[nn.Module, str], str] = {}
        """The checkpoint's weight that belongs in each place which has another's."""
        self._residuals: dict[str, list[Residual]] = defaultdict(list)
        """What is yet to be done to each of those. A replicated layer has several."""
        tensors = self.module.state_dict(keep_vars=True)
        uses = Counter(map(id, tensors.values()))
        of_adapter = _needed_by_adapter(source, tensors)
        kinds: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            if layer_of(name) is None or uses[id(tensor)] > 1 or name in of_adapter:
                kinds[id(tensor)].append(name)
            else:
                kinds[re.sub(r"\.\d+\.", ".", name, count=1), tensor.shape, tensor.dtype].append(name)
                self._shared[owner_of(self.module, name)] = name

        names_by_first = {names[0]: names for names in kinds.values()}
        for layer in by_layer(self._stored.weights(names_by_first)):
            for first in layer:
                shared = _like(tensors[first], layer[first].to(device))
                for name in names_by_first[first]:
                    setattr(*owner_of(self.module, name), shared)
            del layer
        source.finish_loading(self.module.to(device), dtype)
        # Only now does each place get an object of its own, as a change of dtype would have made a copy for each.
        for owner, attribute in self._shared:
            shared = getattr(owner, attribute)
            setattr(owner, attribute, _like(shared, shared.data))

    def load_adapter(self, folder: str, config: Any, **options: Any) -> Any:
        """peft's `from_pretrained` on `module`. What that would do to the layers' own weights is left to `read`."""
        import peft
        from peft.tuners.lora import LoraLayer

        name_by_weight = {getattr(*place): name for place, name in self._shared.items()}
        has_residuals = needs_residual(vars(config))
        with without_residuals(config, self.module) as plain:
            adapted = peft.PeftModel.from_pretrained(
                self.module, folder, config=plain, ignore_mismatched_sizes=has_residuals, **options
            )
        adapted.active_peft_config.init_lora_weights = config.init_lora_weights

        if has_residuals:
            for layer in filter(lambda layer: isinstance(layer, LoraLayer), self.module.modules()):
                self._take_residual(layer, adapted.active_peft_config, name_by_weight)
            adapted.load_adapter(folder, "default", **options)  # A head in its file is a residual already.
        if config.layer_replication:
            self._separate_replicas(name_by_weight)
        return adapted

    def stored_names(self, module: nn.Module) -> dict[str, str]:
        """For each tensor in `module` that lacks its own values, the name to `read`. peft may have renamed it."""
        return {
            name: self._shared[place]
            for name in module.state_dict()
            if (place := owner_of(module, name)) in self._shared
        }

    def read(self, names: Sequence[str], rows: Mapping[str, slice] | None = None) -> list[Tensor]:
        """The values that the whole model would have, or some of their `rows`."""
        rows = rows or {}
        plain_rows = {name: part for name, part in rows.items() if name not in self._residuals}
        weights = dict(zip(names, self._stored.read(names, plain_rows), strict=True))
        for name in weights.keys() & self._residuals.keys():
            for residual in self._residuals[name]:
                weights[name] = residual.of(weights[name])
            weights[name] = weights[name][rows.get(name, ...)]
            return_freed_memory()  # The holes that a factorization leaves would add up.
        return [weights[name] for name in names]

    def _take_residual(self, layer: Any, config: Any, name_by_weight: Mapping[Tensor, str]) -> None:
        weight, residual = layer.get_base_layer().weight, Residual(layer, config)
        if weight in name_by_weight:
            self._residuals[name_by_weight[weight]].append(residual)
        else:
            weight.data = residual.of(weight.data)

    def _separate_replicas(self, name_by_weight: Mapping[Tensor, str]) -> None:
        """Replicated layers are new modules that share their weights. Apart, each can be sharded and merged."""
        for name, weight in list(self.module.named_parameters(remove_duplicate=False)):
            if weight in name_by_weight:
                place = owner_of(self.module, name)
                setattr(*place, _like(weight, weight.data))
                self._shared[place] = name_by_weight[weight]


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """The values as a parameter, if the tensor is one."""
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _needed_by_adapter(source: ModelSource, tensors: Mapping[str, Tensor]) -> set[str]:
    """The tensors that the source's adapter replaces, trains or copies, and which so need values of their own."""
    if not source.adapter_path:
        return set()
    replaced = {_from_layer_on(name.replace(".base_layer.", ".")) for name in source.adapter_weights()}
    needed = {name for name in tensors if _from_layer_on(name) in replaced}
    if source.adapter_config.get("bias", "none") != "none":
        needed |= {name for name in tensors if name.endswith(".bias")}
    if source.adapter_config.get("layer_replication"):  # Replicas share parameters, but not buffers.
        needed |= {name for name, tensor in tensors.items() if not isinstance(tensor, nn.Parameter)}
    return needed


def _from_layer_on(name: str) -> str:
    """A weight's name from its layer's number on. What comes before differs between a model and its adapter."""
    return re.sub(r"^.*?\.(?=\d+\.)", "", name)
