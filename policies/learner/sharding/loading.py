"""Builds one rank's part of a model, and reads only that rank's rows.

The model is set up and probed as a `StandIn`, by the same code as a whole one. Its parameters then go to the meta
device, are sharded there, and get their rows a layer at a time. No rank waits for another in this.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.architecture import owner_of
from ding_llm.model.cpu.heap import return_freed_memory
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.lora import Adapter
from ding_llm.model.source import ModelSource
from ding_llm.model.stand_in import StandIn
from ding_llm.model.weight_stream import layer_names
from ding_llm.policies.learner.critic import ValueModel
from ding_llm.policies.learner.models import Models, Role
from ding_llm.policies.learner.sizes import Sizes

from .group import local, own_rows


class Root(nn.Module):
    """The fast paths call a model's body and head apart. Inside this module's call, FSDP keeps both whole."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return tuple(output.clone() for output in call())  # FSDP warns of views.


class _StandInModels(Models):
    stand_in: StandIn

    def _load_weights(self, source: ModelSource, device: torch.device, dtype: str) -> Any:
        self.stand_in = StandIn(source, device, dtype)
        return self.stand_in.module

    def _add_adapter(self, module: Any, source: ModelSource) -> Adapter:
        return Adapter(module, source, self._cfg, stand_in=self.stand_in)


@torch.no_grad()
def load_sharded(
    cfg: Config, sizes: Sizes, role: Role, device: torch.device, mesh: DeviceMesh
) -> tuple[LanguageModel, Root, bool]:
    """The model, the root through which it is called, and whether it has an adapter."""
    models = _StandInModels(cfg, device)
    models.resize(sizes)
    # In a trial of the fast paths, autocast would keep a copy for each layer that shares the values: a whole model.
    with torch.autocast(device.type, enabled=False, cache_enabled=False):
        model, adapter = models.load(role)
    root = Root(model.parts if isinstance(model, ValueModel) else model.module)
    stored_names = models.stand_in.stored_names(root)

    # Embeddings, the adapter, the critic's head and the buffers outside layers have their values already.
    kept = {name: buffer for name, buffer in root.named_buffers(remove_duplicate=False) if name not in stored_names}
    kept |= _move_to_meta(root, keeps=lambda name: name not in stored_names)
    _apply_fsdp(root, model, mesh)
    return_freed_memory()
    root.to_empty(device=device)
    while kept:
        name, values = kept.popitem()
        local(getattr(*owner_of(root, name))).copy_(values)
        del values
    for names in layer_names(stored_names):
        _read_layer(root, models.stand_in, {name: stored_names[name] for name in names})
    return model, root, adapter is not None


def _move_to_meta(module: nn.Module, keeps: Callable[[str], bool]) -> dict[str, Tensor]:
    """Frees all parameters, and returns this rank's rows of those that it `keeps`. Tied ones stay tied."""
    kept = {}
    blanks: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(module.named_parameters(remove_duplicate=False)):
        if parameter not in blanks:
            if not parameter.ndim:
                raise InputError(
                    f"FSDP cannot shard the scalar parameter {name.removeprefix('module.')} of this model. "
                    "Set distributed.learners=1."
                )
            if keeps(name):
                kept[name] = parameter[own_rows(parameter.shape)].clone()
            blank = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            blanks[parameter] = nn.Parameter(blank, parameter.requires_grad)
            parameter.data = parameter.new_empty(0)
        setattr(*owner_of(module, name), blanks[parameter])
    return kept


def _read_layer(root: Root, stand_in: StandIn, stored_names: dict[str, str]) -> None:
    """Reads this rank's rows of a layer's parameters, and its buffers whole."""
    tensors = {stored_name: getattr(*owner_of(root, name)) for name, stored_name in stored_names.items()}
    rows = {name: own_rows(tensor.shape) for name, tensor in tensors.items() if isinstance(tensor, nn.Parameter)}
    for tensor, values in zip(tensors.values(), stand_in.read(list(tensors), rows), strict=True):
        local(tensor).copy_(values)


def _apply_fsdp(root: Root, model: LanguageModel, mesh: DeviceMesh) -> None:
    uses = Counter(id(parameter) for _, parameter in root.named_parameters(remove_duplicate=False))
    # A layer that shares weights with another stays with the root, as embeddings do.
    layers = [layer for layer in model.layers() if all(uses[id(weight)] == 1 for weight in layer.parameters())]
    # Gathered in bf16, or else as they are held. Autocast's own copies would stay whole until the backward pass.
    gathered_dtype = None if model.compute_dtype == torch.float32 else model.compute_dtype
    precision = MixedPrecisionPolicy(gathered_dtype, torch.float32, cast_forward_inputs=False)
    for part in [*reversed(layers), root]:
        unit: Any = fully_shard(part, mesh=mesh, mp_policy=precision)
        # The loss has its denominators already, so the ranks' gradients add up.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # Such as an expert that only some ranks' tokens chose.
            unit.set_reduce_scatter_unused_params(True, recurse=False)
