"""The files of a loop's state: the codec's tree as JSON, and one file with the bytes of all its arrays and images.

A replay buffer has some hundred thousand small arrays, which a safetensors header could not list.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ding_llm.data.images import Image
from ding_llm.errors import InputError, first_line

from .codec import Array, Encoder, ShardedTensor, Unsavable, decode

TREE = "loop.json"
BYTES = "loop.bin"
# State without images is still written as version 1, which every release reads.
_TEXT_VERSION = 1
_IMAGE_VERSION = 2


class Encoded(Encoder):
    """A state that is ready to be written. Making it raises `Unsavable`, so before any file is touched."""

    def __init__(self, state: Any) -> None:
        self._arrays: list[np.ndarray] = []
        self._size = 0
        self._images: dict[Image, list[int]] = {}
        self._tree = self.encode(state)

    def write(self, folder: Path) -> None:
        version = _IMAGE_VERSION if self._images else _TEXT_VERSION
        (folder / TREE).write_text(json.dumps({"version": version, "state": self._tree}))
        with (folder / BYTES).open("wb") as file:
            file.writelines(array.data for array in self._arrays)

    def encode_bytes(self, value: bytes) -> Any:
        return {"bytes": self._append(np.frombuffer(value, np.uint8))}

    def encode_image(self, image: Image) -> Any:
        if image not in self._images:
            self._images[image] = self._append(np.frombuffer(image.data, np.uint8))
        return {"image": self._images[image]}

    def encode_entry(self, key: Any, value: Any) -> Any:
        try:
            return super().encode_entry(key, value)
        except RuntimeError as cause:  # Such as a sparse tensor, or a list that holds itself.
            error = Unsavable(value, f" that cannot be stored ({first_line(cause)})")
            error.keys.append(key)
            raise error from None

    def encode_array(self, array: Array) -> Any:
        if isinstance(array, np.ndarray | np.generic):
            if array.dtype.kind not in "biufcSU":
                raise Unsavable(array)
            kind = "array" if isinstance(array, np.ndarray) else "scalar"
            return {kind: [array.dtype.str, array.shape, self._append(np.ascontiguousarray(array))]}
        tensor = array.whole() if isinstance(array, ShardedTensor) else array.detach().cpu()
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        span = self._append(flat.view(torch.uint8).numpy())
        return {"tensor": [str(tensor.dtype).removeprefix("torch."), tensor.shape, span]}

    def _append(self, array: np.ndarray) -> list[int]:
        """Add an array's bytes to the file. Returns their start and end."""
        start = self._size
        self._arrays.append(array.reshape(-1).view(np.uint8))
        self._size += array.nbytes
        return [start, self._size]


def read(folder: Path) -> Any:
    """The state that `Encoded.write` put in a folder."""
    saved = json.loads((folder / TREE).read_text())
    blob = np.fromfile(folder / BYTES, np.uint8)
    if saved["version"] not in (_TEXT_VERSION, _IMAGE_VERSION):
        raise InputError(f"{folder} has loop format version {saved['version']}. Upgrade ding_llm to read it.")

    def read_array(content: list[Any]) -> np.ndarray:
        dtype, shape, (start, end) = content
        return blob[start:end].copy().view(dtype).reshape(shape)

    def read_tensor(content: list[Any]) -> torch.Tensor:
        dtype, shape, (start, end) = content
        empty = torch.empty(shape, dtype=getattr(torch, dtype))
        if start == end:
            return empty
        return torch.from_numpy(blob[start:end].copy()).view(empty.dtype).view(shape)

    @cache
    def read_image(start: int, end: int) -> Image:
        return Image.of(blob[start:end].tobytes(), f"An image in {folder}")

    readers: dict[str, Any] = {
        "array": read_array,
        "scalar": lambda content: read_array(content)[()],
        "tensor": read_tensor,
        "bytes": lambda span: blob[slice(*span)].tobytes(),
        "image": lambda span: read_image(*span),
    }
    return decode(saved["state"], readers)
