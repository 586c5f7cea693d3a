"""Reads and writes a model's safetensors files one tensor at a time."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ding_llm.errors import InputError, first_line

MODEL_FILE = "model.safetensors"
ADAPTER_FILE = "adapter_model.safetensors"
SHARD_BYTES = 4 * 10**9
_INDEX = f"{MODEL_FILE}.index.json"
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


class TensorFiles:
    """The tensors of a folder or Hub id, by name. It has none if the weights are in another format."""

    def __init__(self, path: str | Path) -> None:
        try:
            files = [safe_open(file, "pt") for file in _files_of(os.path.expanduser(path))]
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"Cannot read the weights of {path}: {first_line(error)}. Restore them.") from None
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        self.shapes = {name: file.get_slice(name).get_shape() for name, file in self._files.items()}
        self.dtypes = {name: _DTYPES.get(file.get_slice(name).get_dtype()) for name, file in self._files.items()}
        """None for integers and packed formats."""

    def read(self, name: str) -> Tensor:
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor

    def main_dtype(self) -> torch.dtype | None:
        """That of most of the values."""
        counts: Counter[torch.dtype | None] = Counter()
        for name, dtype in self.dtypes.items():
            counts[dtype] += math.prod(self.shapes[name])
        return max(counts, key=lambda dtype: counts[dtype], default=None)


def write_model(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write them as transformers does, in shards if they are large. Only one shard is in memory at a time."""
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    waiting_bytes = total_bytes = 0

    def write_shard() -> None:
        save_file(waiting, folder / f"{len(shards)}.shard", {"format": "pt"})
        shards.append(list(waiting))
        waiting.clear()

    for name, tensor in tensors:
        if waiting and waiting_bytes + tensor.nbytes > SHARD_BYTES:
            write_shard()
            waiting_bytes = 0
        waiting[name] = tensor
        waiting_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    write_shard()

    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else MODEL_FILE
        (folder / f"{number}.shard").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def write_adapter(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    save_file(dict(tensors), folder / ADAPTER_FILE, {"format": "pt"})


def _files_of(path: str) -> list[str]:
    from transformers.utils import cached_file

    for name in (MODEL_FILE, _INDEX, ADAPTER_FILE):
        file = None
        with suppress(OSError):
            file = cached_file(path, name)
        if file and name == _INDEX:
            shards = set(json.loads(Path(file).read_bytes())["weight_map"].values())
            return [cached_file(path, shard) for shard in sorted(shards)]
        if file:
            return [file]
    return []
