"""Writes a trained model's folder without loading the model."""

import gc
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ding_llm.config import Config

from .architecture import saved_tensors
from .lora import Adapter
from .merging import merge_into_checkpoint
from .source import ModelSource
from .stand_in import StandIn
from .stored import StoredModel


def save_trained(source: ModelSource, cfg: Config, weights: Mapping[str, Tensor], folder: Path, merged: bool) -> None:
    """Write the source's model, or the config's adapter on it, with these weights in place of its first ones."""
    if not (cfg.lora.rank or source.adapter_path):
        save_changed(source, weights, folder)
    elif not merged:
        _save_adapter(source, cfg, weights, folder)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            _save_adapter(source, cfg, weights, Path(scratch))
            gc.collect()  # peft's layers refer to themselves, and so to the embeddings.
            merge_into_checkpoint(source, Path(scratch), folder)


def save_changed(source: ModelSource, changed: Mapping[str, Tensor], folder: Path) -> None:
    """Write the source's model in float32, a layer at a time, with the `changed` weights in place of its own."""
    stored = StoredModel(source)
    module = source.finish_loading(stored.module, "float32")
    source.save(module, folder, stored.weights(saved_tensors(module), changed))


def _save_adapter(source: ModelSource, cfg: Config, weights: Mapping[str, Tensor], folder: Path) -> None:
    stand_in = StandIn(source, torch.device("cpu"), "float32")
    adapter = Adapter(stand_in.module, source, cfg, stand_in=stand_in)
    if weights:
        adapter.load_state_dict(weights)
    adapter.save(folder)
