"""Tensors that stay in a checkpoint's files, so that each process can read only its own rows."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from ding_llm.errors import InputError

_CHUNK_BYTES = 4 << 20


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

    def read_into(self, target: torch.Tensor, first_row: int) -> None:
        """Fill `target` with the rows from `first_row` on, a few at a time, so that no copy of them all is made."""
        for part in target.split(max(_CHUNK_BYTES // max(self._row_bytes, 1), 1)):
            part.copy_(self.read(slice(first_row, first_row + len(part))))
            first_row += len(part)

    def read(self, rows: slice) -> torch.Tensor:
        """Some of its rows, on the CPU. No file is mapped, as those pages would count as this process's memory."""
        start, stop, _ = rows.indices(self.shape[0])
        row_bytes = self._row_bytes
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

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def stored_in(file: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, but for scalars. The file is no longer mapped when this returns."""
    tensors = load_file(file)
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        offsets = {name: stream.tell() + header[name]["data_offsets"][0] for name in tensors}
    return {
        name: StoredTensor(tensor.shape, tensor.dtype, (Piece(file, offsets[name], len(tensor)),))
        for name, tensor in tensors.items()
        if tensor.ndim
    }
