"""Versioned weights in Ray's object store, which holds one copy for all the processes of a machine."""

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

_serials = itertools.count()


class Weights(NamedTuple):
    version: int
    serial: int
    """Counts up, which versions do not when a checkpoint is loaded."""
    reference: Any

    @classmethod
    def put(cls, version: int, state: Mapping[str, Any]) -> "Weights":
        import ray

        # Arrays are written and read without pickling. numpy has no bf16.
        plain = {
            name: each.detach().cpu().numpy() if torch.is_tensor(each) and each.dtype != torch.bfloat16 else each
            for name, each in state.items()
        }
        return cls(version, next(_serials), ray.put(plain))

    def get(self, timeout: float) -> dict[str, Any]:
        """Views of the store's memory, which must not be written to."""
        import ray

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return {
                name: torch.from_numpy(each) if isinstance(each, np.ndarray) else each
                for name, each in ray.get(self.reference, timeout=timeout).items()
            }
