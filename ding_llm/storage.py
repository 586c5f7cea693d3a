"""Saves nested state without pickles, and publishes a folder only once it is whole."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from .errors import InputError, first_line

__all__ = ["load_state", "save_state"]

_VERSION = 1
# What file browsers leave in any folder that they show.
_LITTER = {".DS_Store", "Thumbs.db"}


@contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block ends well.

    Only an earlier save of the same kind is replaced: one with exactly the same file names.
    """
    folder = folder.expanduser().resolve()
    partial, old = folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.old")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if folder.exists():
            if not folder.is_dir() or set(os.listdir(folder)) - _LITTER not in (set(), set(os.listdir(partial))):
                raise InputError(f"{folder} holds other files than this save would write. Name a new folder.")
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def save_state(state: Any, folder: str | os.PathLike[str]) -> None:
    """Write dicts, lists, tuples, scalars, arrays and tensors as `state.json` and `tensors.safetensors`."""
    tensors: dict[str, torch.Tensor] = {}
    names: dict[Any, str] = {}
    storages: set[int] = set()

    def store(tensor: torch.Tensor) -> str:
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if view not in names:  # Tied weights are stored once.
            names[view] = str(len(names))
            storage = tensor.untyped_storage().data_ptr()
            tensors[names[view]] = (tensor.clone() if storage in storages else tensor).detach().contiguous()
            storages.add(storage)
        return names[view]

    arrays: list[torch.Tensor] = []  # Kept alive, so that no two of them get the same address.

    def encode(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": store(value)}
        if isinstance(value, np.ndarray):
            arrays.append(torch.from_numpy(value.copy()))
            return {"array": store(arrays[-1])}
        if isinstance(value, dict):
            return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [encode(item) for item in value]}
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(f"Cannot save a {type(value).__name__}. State holds dicts, lists, scalars and tensors only.")

    tree = encode(state)
    with publishing(Path(folder)) as partial:
        save_file(tensors, partial / "tensors.safetensors")
        (partial / "state.json").write_text(json.dumps({"version": _VERSION, "state": tree}))


def load_state(folder: str | os.PathLike[str]) -> Any:
    """Read what `save_state` wrote. Tensors come back on the CPU."""
    folder = Path(folder).expanduser()
    try:
        saved = json.loads((folder / "state.json").read_text())
        version, tensors = saved["version"], load_file(folder / "tensors.safetensors")
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole checkpoint: {first_line(error)}") from None
    if version != _VERSION:
        raise InputError(f"{folder} has format version {version}. Upgrade ding_llm to read it.")

    def decode(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"array": name}:
                return tensors[name].numpy()
            case {"dict": pairs}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"list": items}:
                return [decode(item) for item in items]
            case {"tuple": items}:
                return tuple(decode(item) for item in items)
        return node

    return decode(saved["state"])
