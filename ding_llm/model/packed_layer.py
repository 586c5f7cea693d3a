"""The weights of one layer as one buffer of bytes."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .weight_stream import layer_names, shapes_of, stays_wide

_ALIGNMENT = 16


class PackedLayer(NamedTuple):
    shapes: dict[str, torch.Size]
    dtypes: dict[str, torch.dtype]

    @classmethod
    def of(cls, layer: Mapping[str, Tensor]) -> "PackedLayer":
        return cls(dict(shapes_of(layer)), {name: weight.dtype for name, weight in layer.items()})

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(max(place.stop for *_, place in self.layout()), dtype=torch.uint8, device=device)

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[place].view(dtype).view(shape) for name, dtype, shape, place in self.layout()}

    def pack(self, layer: Mapping[str, Tensor], device: torch.device) -> Tensor:
        buffer = self.empty(device)
        for name, view in self.views(buffer).items():
            view.copy_(layer[name])
        return buffer

    def layout(self) -> Iterator[tuple[str, torch.dtype, torch.Size, slice]]:
        """Each weight's name, dtype, shape and place in the buffer."""
        start = 0
        for name, shape in self.shapes.items():
            size = shape.numel() * self.dtypes[name].itemsize
            yield name, self.dtypes[name], shape, slice(start, start + size)
            start += size + -size % _ALIGNMENT


def packed_layers(weights: Mapping[str, Tensor], dtype: torch.dtype) -> list[PackedLayer]:
    """How each layer is packed for an engine that computes in `dtype`. Only its large matrices are rounded."""
    shapes = shapes_of(weights)

    def dtype_of(name: str) -> torch.dtype:
        return torch.float32 if stays_wide(name, shapes[name]) else dtype

    return [
        PackedLayer({name: shapes[name] for name in names}, {name: dtype_of(name) for name in names})
        for names in layer_names(shapes)
    ]
