"""Writes a model with its LoRA adapter merged in."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import layer_of, owner_of, saved_tensors
from .source import ModelSource
from .stand_in import StandIn
from .weight_stream import LazyWeights, shapes_of


def merge_into_checkpoint(source: ModelSource, adapter: Path, folder: Path) -> None:
    """Merge a saved adapter into the source's own unrounded weights, on the CPU and a layer at a time."""
    import peft
    from peft.tuners.tuners_utils import BaseTunerLayer

    stand_in = StandIn(source, torch.device("cpu"), "float32")
    module = stand_in.module
    with torch.random.fork_rng([]):
        adapted = stand_in.load_adapter(str(adapter), peft.LoraConfig.from_pretrained(str(adapter)), torch_device="cpu")
    waiting = {owner_of(module, name)[0] for name in stand_in.stored_names(module)}

    # The adapters of layers are taken out, to be merged once their layer has been read. Those of experts are nested.
    adapters: dict[nn.Module, list[Any]] = defaultdict(list)
    for name, part in list(module.named_modules()):
        if isinstance(part, BaseTunerLayer) and (base := part.get_base_layer()) in waiting:
            if not adapters[base]:
                module.set_submodule(name, base)
            adapters[base].append(part)
    merge_and_unload(adapted)
    tensors = saved_tensors(module)
    stored_names = stand_in.stored_names(module)

    def fetch(names: Sequence[str], dtype: torch.dtype | None) -> list[Tensor]:
        unread = [name for name in names if name in stored_names]
        for name, values in zip(unread, stand_in.read([stored_names[name] for name in unread]), strict=True):
            tensors[name].data = values.to(tensors[name].dtype)
        for name in unread:
            for part in adapters.pop(owner_of(module, name)[0], ()):
                part.merge()
        merged = [tensors[name].detach().to(dtype) for name in names]
        for name in unread:  # Freed, but with its shape, by which transformers decides whether to transpose it.
            tensors[name].data = tensors[name].new_zeros(()).expand(tensors[name].shape)
        return merged

    source.save(module, folder, LazyWeights(shapes_of(tensors), fetch, once=True))


def merge_and_unload(adapted: Any) -> Any:
    """peft's own, after which the head is tied to the embedding only if the adapter has left them equal."""
    _untie_replicas(adapted)
    was_tied = _untie_head(adapted.get_base_model())
    merged = adapted.merge_and_unload()
    if was_tied:
        _tie_if_equal(merged)
    return merged


def _untie_replicas(adapted: Any) -> None:
    """Replicated layers share their weights, and each has its own adapter."""
    if not adapted.active_peft_config.layer_replication:
        return
    module = adapted.get_base_model()
    firsts = dict(module.named_parameters())
    for name, weight in list(module.named_parameters(remove_duplicate=False)):
        if layer_of(name) and name not in firsts:
            setattr(*owner_of(module, name), nn.Parameter(weight.detach().clone()))


def _untie_head(module: Any) -> bool:
    """If either has an adapter, give the head its own copy of each weight that it shares with the embedding."""
    embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
    if not [*embedding.children(), *head.children()]:
        return False
    shared = set(embedding.parameters())
    tied = [layer for layer in head.modules() if isinstance(layer, nn.Linear) and layer.weight in shared]
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    return bool(tied)


def _tie_if_equal(module: Any) -> None:
    head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    is_tied = torch.equal(head.weight, embedding.weight)
    if is_tied:
        head.weight = embedding.weight
    module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = is_tied
