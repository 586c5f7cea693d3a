"""A model that has the memory of one layer, and stands in for the whole one wherever its values do not matter."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor, nn

from ding_llm._core.log import logger

from .architecture import layer_of, owner_of
from .source import ModelSource
from .stored import StoredModel
from .weight_stream import by_layer

# The other ways to start an adapter, such as PiSSA, subtract it from the base model whenever it loads.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class StandIn:
    """What `ModelSource.load_weights` gives, but that all layers of a kind share the values of the first.

    It runs, so the fast paths can be tried on it, and peft gives it the same adapter as the whole model. All that lies
    outside the layers has its own values.
    """

    def __init__(self, source: ModelSource, device: torch.device, dtype: str) -> None:
        self.stored = StoredModel(source, dtype)
        self.module = self.stored.module
        self._shared: dict[tuple[nn.Module, str], str] = {}
        """The checkpoint's weight that belongs in each place which has another's."""
        tensors = self.module.state_dict(keep_vars=True)
        uses = Counter(map(id, tensors.values()))
        is_whole = _adapter_changes_layers(source)
        kinds: dict[Hashable, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            if is_whole or layer_of(name) is None or uses[id(tensor)] > 1:
                kinds[id(tensor)].append(name)
            else:
                kinds[re.sub(r"\.\d+\.", ".", name, count=1), tensor.shape, tensor.dtype].append(name)
                self._shared[owner_of(self.module, name)] = name

        names_by_first = {names[0]: names for names in kinds.values()}
        for layer in by_layer(self.stored.weights(names_by_first)):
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

    def stored_names(self, module: nn.Module) -> dict[str, str]:
        """For each tensor in `module` that lacks its own values, its name in `stored`. peft may have renamed it."""
        return {
            name: self._shared[place]
            for name in module.state_dict()
            if (place := owner_of(module, name)) in self._shared
        }


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """The values as a parameter, if the tensor is one."""
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


def _adapter_changes_layers(source: ModelSource) -> bool:
    """Whether the source's adapter reads or writes the layers' own weights, which must then be the real ones."""
    from transformers.utils import cached_file

    if not source.adapter_path:
        return False
    settings = json.loads(Path(cached_file(source.adapter_path, "adapter_config.json")).read_bytes())
    changes = (
        settings.get("init_lora_weights", True) not in _PLAIN_STARTS
        or bool(settings.get("layer_replication"))
        or any(layer_of(name) and "lora_" not in name for name in source.adapter_weights())
    )
    if changes:
        logger.info("%s changes the layers of its base model, so that is loaded whole.", source.path)
    return changes
