"""Rounds trained weights to a narrower dtype, and measures how much of the training survives that.

A published bf16 weight is a value of bf16, and a short run moves it by far less than the distance to the next one.
Rounding to the nearest then takes it back to where it began. Stochastic rounding goes to either neighbour, with the
probabilities that make its mean the trained value.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from ding_llm.errors import InputError
from ding_llm.model.tensor_files import TensorFiles

PIECE_VALUES = 2**20
"""A tensor is rounded in pieces, as that takes several copies, and an embedding may have gigabytes."""


@dataclass
class Survival:
    """Compares the update, which is the trained weights minus the start's, with the rounded weights minus those."""

    _update_squared: float = 0.0
    _product: float = 0.0
    _error_squared: float = 0.0
    is_measured: bool = False

    def add(self, start: Tensor, trained: Tensor, rounded: Tensor) -> None:
        update, error = trained - start, rounded.float() - trained
        self._update_squared += update.square().sum().item()
        self._product += (error * update).sum().item()
        self._error_squared += error.square().sum().item()
        self.is_measured = True

    @property
    def kept(self) -> float:
        """The length of the rounded update along the true one, as a share of that."""
        return min(max(1 + self._product / self._update_squared, 0), 1) if self._update_squared else 1.0

    @property
    def noise(self) -> float:
        """The length of the rounding error, in lengths of the update."""
        return sqrt(self._error_squared / self._update_squared) if self._update_squared else 0.0


def round_stochastically(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance_of_other = error / (other.float() - nearest)
    return torch.where(torch.rand(values.shape, generator=generator) < chance_of_other, other, nearest)


def rounded_tensors(
    trained: TensorFiles,
    start: TensorFiles | None,
    dtypes: Mapping[str, torch.dtype],
    stochastic: bool,
    survival: Survival,
) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in its dtype, the same on every call. `survival` is told of those that the `start` has too."""
    generator = torch.Generator().manual_seed(0)
    for name, shape in trained.shapes.items():
        values, dtype = trained.read(name), dtypes[name]
        if trained.dtypes[name] is None:
            yield name, values
            continue
        before = None
        if start and start.shapes.get(name) == shape:
            before = start.read(name).flatten()
        elif ".lora_" in name:  # All of a new adapter is update.
            before = torch.zeros(values.numel())
        rounded = torch.empty(values.numel(), dtype=dtype)
        for first in range(0, values.numel(), PIECE_VALUES):
            span = slice(first, first + PIECE_VALUES)
            piece = values.flatten()[span].float()
            rounded[span] = piece
            if stochastic and dtype != torch.float32:
                drawn = round_stochastically(piece, dtype, generator)
                # A weight that has not moved has no update to keep, and would only get noise.
                rounded[span] = drawn if before is None else drawn.where(piece != before[span], rounded[span])
            if (rounded[span].isinf() & piece.isfinite()).any():
                raise InputError(f"{name} has values beyond the range of {dtype}. Choose --dtype bfloat16 or float32.")
            if before is not None:
                survival.add(before[span].float(), piece, rounded[span])
        yield name, rounded.view(shape)
