"""The message that carries a version of an adapter, or of the weights that an exchanger sends."""

import itertools
import time
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from ding_llm.model.weight_stream import by_layer

_serials = itertools.count()


class Weights(NamedTuple):
    """A reference to weights in Ray's object store, which holds one copy for all the processes of a machine."""

    version: int
    serial: int
    """Counts up, which versions do not when a checkpoint is loaded."""
    published_at: float
    reference: Any

    @classmethod
    def of(cls, model: Any) -> "Weights":
        """Copy the weights of an `LLMPolicy`, or of any module, into the object store."""
        import ray

        layers = by_layer(model.sampler_weights()) if hasattr(model, "sampler_weights") else [model.state_dict()]
        reference = ray.put({name: _as_array(value) for layer in layers for name, value in layer.items()})
        return cls(getattr(model, "version", 0), next(_serials), time.time(), reference)

    def load_into(self, model: Any, timeout: float) -> None:
        """Give them to an `LLMPolicy` or a module. It gets views of the store's memory, and must not write to them."""
        import ray

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            state = {name: _as_tensor(value) for name, value in ray.get(self.reference, timeout=timeout).items()}
        if hasattr(model, "load_sampler_weights"):
            model.load_sampler_weights(self.version, state)
        else:
            model.load_state_dict(state)


def _as_array(value: Any) -> Any:
    """A tensor as an array, which Ray writes and reads without pickling. numpy has no bf16, so those stay tensors."""
    if torch.is_tensor(value) and value.dtype != torch.bfloat16:
        return value.detach().cpu().numpy()
    return value


def _as_tensor(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
