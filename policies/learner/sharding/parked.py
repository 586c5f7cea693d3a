"""Trained weights that wait on disk while neither the ranks nor a whole copy hold them."""

import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ding_llm.model.weight_stream import by_layer


class ParkedWeights:
    """Weights in a file without a name, which goes with this object or its process."""

    def __init__(self, out: str) -> None:
        # The run's disk has room for checkpoints. The temporary folder may lie in memory.
        folder = Path(out).expanduser()
        self._file = tempfile.TemporaryFile(dir=folder if folder.is_dir() else None)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.shapes: dict[str, torch.Size] = {}
        self._offsets: dict[str, int] = {}

    def update(self, weights: Mapping[str, Tensor]) -> None:
        for layer in by_layer(weights, torch.float32):
            for name in layer:
                if self.shapes.get(name) == layer[name].shape:
                    self._file.seek(self._offsets[name])
                else:
                    self._offsets[name] = self._file.seek(0, os.SEEK_END)
                    self.shapes[name] = layer[name].shape
                self._file.write(layer[name].cpu().contiguous().numpy().data)
            del layer
        self._file.flush()  # A full disk must show while the weights are still elsewhere.

    def read(self, names: Sequence[str], dtype: torch.dtype | None = None) -> list[Tensor]:
        weights = []
        for name in names:
            weight = torch.empty(self.shapes[name], dtype=torch.float32)
            self._file.seek(self._offsets[name])
            self._file.readinto(weight.numpy().data)
            weights.append(weight.to(dtype))
        return weights
