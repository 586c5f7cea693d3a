"""The message that carries a version of an adapter, or of the weights that an exchanger sends."""

import itertools
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.weight_stream import LazyWeights, by_layer_for_engine, layer_names, shapes_of

_serials = itertools.count()


class Weights(NamedTuple):
    """Weights that wait in Ray's object store, with an object for each layer. What does not fit there goes to disk."""

    version: int
    serial: int
    """Counts up, which versions do not when a checkpoint is loaded."""
    published_at: float
    rounded_to: torch.dtype | None
    """The dtype of the large matrices, unless they are exact."""
    shapes: Mapping[str, torch.Size]
    references: dict[str, Any]
    """For each weight, the object of its layer."""

    @classmethod
    def of(cls, model: Any, rounded_to: torch.dtype | None = None) -> "Weights":
        """Copy the weights of an `LLMPolicy`, or of any module, into the object store. A module's stay exact."""
        import ray

        layers: Iterable[Mapping[str, Any]]
        if hasattr(model, "sampler_weights"):
            weights = model.sampler_weights()
            shapes = shapes_of(weights)
            layers = by_layer_for_engine(weights, rounded_to)
        else:
            state = model.state_dict()
            shapes, rounded_to = {}, None
            layers = ({name: state[name] for name in names} for names in layer_names(state))
        references: dict[str, Any] = {}
        for layer in layers:
            references |= dict.fromkeys(layer, ray.put({name: _as_array(value) for name, value in layer.items()}))
            del layer
        return cls(getattr(model, "version", 0), next(_serials), time.time(), rounded_to, dict(shapes), references)

    def load_into(self, model: Any, timeout: float) -> None:
        """Give them to an `LLMPolicy` or a module. It gets views of the store's memory, and must not write to them."""

        def fetch(names: Sequence[str], dtype: torch.dtype | None) -> list[Tensor]:
            return [weight.to(dtype) for weight in self._read(names, timeout).values()]

        if hasattr(model, "load_sampler_weights"):
            model.load_sampler_weights(self.version, LazyWeights(self.shapes, fetch))
        else:
            model.load_state_dict(self._read(list(self.references), timeout))

    def _read(self, names: Sequence[str], timeout: float) -> dict[str, Any]:
        import ray

        layers = ray.get(list({self.references[name] for name in names}), timeout=timeout)
        arrays = {name: value for layer in layers for name, value in layer.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return {name: _as_tensor(arrays[name]) for name in names}


class _Bfloat16(NamedTuple):
    """numpy has no such dtype."""

    bits: np.ndarray


def _as_array(value: Any) -> Any:
    """A tensor as an array, which Ray writes and reads without pickling."""
    if not torch.is_tensor(value):
        return value
    value = value.detach().cpu()
    return _Bfloat16(value.view(torch.int16).numpy()) if value.dtype == torch.bfloat16 else value.numpy()


def _as_tensor(value: Any) -> Any:
    if isinstance(value, _Bfloat16):
        return torch.from_numpy(value.bits).view(torch.bfloat16)
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
