"""The weights of one layer as one buffer of bytes."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ding_llm.model.weight_stream import LazyWeights, by_layer, layer_names, shapes_of

_ALIGNMENT = 16
# Engines keep these matrices in fp32: routers, and the decay of a state-space model.
_STAYS_WIDE = re.compile(r"\.(router|gate)\.|A_log$")


class PackedLayer(NamedTuple):
    shapes: dict[str, torch.Size]
    dtypes: dict[str, torch.dtype]

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(max(place.stop for _, place in self._places()), dtype=torch.uint8, device=device)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[place].view(self.dtypes[name]).view(self.shapes[name]) for name, place in self._places()}

    def pack(self, weights: Mapping[str, Tensor], device: torch.device) -> Tensor:
        """A new buffer with this layer's part of the weights."""
        buffer = self.empty(device)
        views = self.views(buffer)
        for dtype in dict.fromkeys(self.dtypes.values()):
            names = [name for name in self.shapes if self.dtypes[name] == dtype]
            if isinstance(weights, LazyWeights):
                part = next(by_layer(LazyWeights({name: self.shapes[name] for name in names}, weights.fetch), dtype))
            else:
                part = {name: weights[name].detach() for name in names}  # The copy casts them.
            for name, weight in part.items():
                views[name].copy_(weight)
        return buffer

    def _places(self) -> Iterator[tuple[str, slice]]:
        start = 0
        for name, shape in self.shapes.items():
            size = shape.numel() * self.dtypes[name].itemsize
            yield name, slice(start, start + size)
            start += size + -size % _ALIGNMENT


def packed_layers(weights: Mapping[str, Tensor], dtype: torch.dtype) -> list[PackedLayer]:
    """How each layer is packed for an engine that computes in `dtype`. Only its large matrices are rounded."""
    shapes = shapes_of(weights)

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if len(shapes[name]) < 2 or _STAYS_WIDE.search(name) else dtype

    return [
        PackedLayer({name: shapes[name] for name in names}, {name: dtype_of(name) for name in names})
        for names in layer_names(shapes)
    ]
