"""Tensors that stay in a checkpoint's files, so that each process can read only its own rows."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ding_llm.errors import InputError


class Piece(NamedTuple):
    """Some rows of a tensor, and where their bytes begin."""

    file: Path
    offset: int
    rows: int


@dataclass(frozen=True)
class StoredTensor:
    """Stands in a state for a tensor that has not been read. It can be sent to other processes."""

    shape: torch.Size
    dtype: torch.dtype
    pieces: tuple[Piece, ...]

    def whole(self) -> torch.Tensor:
        return self.read(slice(None))

    def read(self, rows: slice) -> torch.Tensor:
        """Some of its rows, on the CPU. No file is mapped, as those pages would count as this process's memory."""
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        values = torch.empty(stop - start, row_bytes, dtype=torch.uint8)
        first = 0
        for file, offset, count in self.pieces:
            low, high = max(start, first), min(stop, first + count)
            if low < high:
                with file.open("rb") as stream:
                    stream.seek(offset + (low - first) * row_bytes)
                    if stream.readinto(values[low - start : high - start].numpy().data) < (high - low) * row_bytes:
                        raise InputError(f"{file} has changed since its checkpoint was opened. Load it again.")
            first += count
        return values.view(self.dtype).view(stop - start, *self.shape[1:])


def offsets_in(file: Path) -> dict[str, int]:
    """Where each tensor of a safetensors file begins."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: stream.tell() + entry["data_offsets"][0] for name, entry in header.items()}
