"""Reads and writes safetensors files one tensor at a time."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ding_llm.errors import InputError, first_line

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
_INDEX = ".index.json"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_OTHERS = {"F64": torch.float64, "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPE_NAMES = {dtype: name for name, dtype in (_FLOATS | _OTHERS | {"U8": torch.uint8, "BOOL": torch.bool}).items()}


class TensorFiles:
    """The tensors of a folder or Hub id, by name. It has none if the weights are in another format."""

    def __init__(self, path: str | Path) -> None:
        self._files: dict[str, str] = {}
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}
        """None for integers and packed formats."""
        try:
            for file in weight_files(os.path.expanduser(path), [MODEL_FILE, ADAPTER_FILE]):
                with safe_open(file, "pt") as tensors:
                    for name in tensors.keys():  # noqa: SIM118
                        self._files[name] = file
                        self.shapes[name] = tensors.get_slice(name).get_shape()
                        self.dtypes[name] = _FLOATS.get(tensors.get_slice(name).get_dtype())
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"Cannot read the weights of {path}: {first_line(error)}. Restore them.") from None

    def read(self, name: str) -> Tensor:
        """The file is mapped anew for each tensor. The pages of an open one would add up in this process's memory."""
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        return tensor

    def main_dtype(self) -> torch.dtype | None:
        """That of most of the values."""
        counts: Counter[torch.dtype | None] = Counter()
        for name, dtype in self.dtypes.items():
            counts[dtype] += math.prod(self.shapes[name])
        return max(counts, key=lambda dtype: counts[dtype], default=None)


def weight_files(path: str, names: Iterable[str]) -> list[str]:
    """The file, or the shards, of the first of these names that a folder or Hub id has."""
    from transformers.utils import cached_file

    for name in names:
        with suppress(OSError):
            return [cached_file(path, name)]
        try:
            index = cached_file(path, name + _INDEX)
        except OSError:
            continue
        shards = set(json.loads(Path(index).read_bytes())["weight_map"].values())
        return [cached_file(path, shard) for shard in sorted(shards)]
    return []


def write_tensors(layout: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], file: Path) -> None:
    """Write tensors as they come. safetensors' own writer needs them all in the host's memory at once.

    `layout` has a tensor of each one's shape and dtype, which may be on the meta device.
    """
    entries = {}
    size = 0
    for name in sorted(layout, key=lambda name: -layout[name].itemsize):  # That keeps each one aligned.
        like = layout[name]
        entries[name] = {
            "dtype": _DTYPE_NAMES[like.dtype],
            "shape": list(like.shape),
            "data_offsets": [size, size + like.nbytes],
        }
        size += like.nbytes
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for name, tensor in tensors:
            assert (tensor.shape, tensor.dtype) == (layout[name].shape, layout[name].dtype), name
            start, stop = entries.pop(name)["data_offsets"]
            if start != stop:
                stream.seek(8 + len(header) + start)  # type: ignore[operator]
                # After `numpy()`, torch could no longer free a shard's storage.
                stream.write(np.from_dlpack(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)).data)
            del tensor
    assert not entries, f"{file} lacks {list(entries)}"


def write_model(
    layout: Mapping[str, Tensor], tensors: Iterator[tuple[str, Tensor]], folder: Path, shard_bytes: int
) -> None:
    """Write them as transformers does, in shards if they are large. They come in the order of `layout`."""
    shards: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, like in layout.items():
        if filled and filled + like.nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = like
        filled += like.nbytes

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else MODEL_FILE
        write_tensors(shard, islice(tensors, len(shard)), folder / file)
        weight_map |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(like.nbytes for like in layout.values())}, "weight_map": weight_map}
        (folder / (MODEL_FILE + _INDEX)).write_text(json.dumps(index, indent=2), encoding="utf-8")
