"""One version of the weights on a disk, for when the learner has trained on."""

import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ding_llm.model.weight_stream import LazyWeights, by_layer, shapes_of
from ding_llm.storage.checkpoints import saving


def snapshot(weights: Mapping[str, Tensor], folder: Path | None) -> LazyWeights:
    """An exact copy, in a file without a name. That is gone with the result or the process, however it ends."""
    places: dict[str, tuple[int, torch.dtype]] = {}
    with saving(folder or Path(tempfile.gettempdir())):
        file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        for layer in by_layer(weights):
            for name in list(layer):
                places[name] = file.tell(), layer[name].dtype
                file.write(_bytes_of(layer.pop(name).cpu().contiguous()))
        file.flush()
    shapes = dict(shapes_of(weights))

    def fetch(names: Sequence[str], dtype: torch.dtype | None) -> list[Tensor]:
        return [read(name).to(dtype) for name in names]

    def read(name: str) -> Tensor:
        start, dtype = places[name]
        weight = torch.empty(shapes[name], dtype=dtype)
        file.seek(start)
        file.readinto(_bytes_of(weight))
        return weight

    weakref.finalize(fetch, file.close)
    return LazyWeights(shapes, fetch)


def _bytes_of(weight: Tensor) -> memoryview:
    return weight.view(-1).view(torch.uint8).numpy().data
