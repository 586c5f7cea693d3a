"""Saves nested state without pickles, and publishes a folder only once it is whole."""

import json
import os
import shutil
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, SupportsIndex

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ding_llm._core.log_files import sync
from ding_llm.errors import InputError, first_line

# State without shards is still written as version 1, which every release reads.
_WHOLE, _SHARDED = 1, 2
_FILES = {"state.json", "tensors.safetensors"}
# What file browsers leave in any folder that they show.
_LITTER = {".DS_Store", "Thumbs.db"}


class OccupiedError(InputError):
    """A folder holds something else than an earlier save."""


class ShardOwner(Protocol):
    def gather(self, keys: Sequence[Any]) -> list[torch.Tensor]:
        """Whole copies, on the CPU."""

    def write(self, prefix: Path, keys: Mapping[str, Any]) -> list[Path]:
        """Have each process write its rows under the given names. Returns their files, in the order of the rows."""


@dataclass(frozen=True)
class ShardedTensor:
    """Stands in a `state_dict` for a tensor whose rows lie in several processes. Like a tensor there, it is no copy."""

    owner: ShardOwner
    key: Hashable
    shape: torch.Size

    def whole(self) -> torch.Tensor:
        """A copy of its present values, on the CPU."""
        return self.owner.gather([self.key])[0]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.whole()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """So `torch.save` sees a plain tensor."""
        return self.whole().__reduce_ex__(protocol)


def gathered(state: Any) -> Any:
    """The state, with a whole tensor for each `ShardedTensor`."""
    if isinstance(state, ShardedTensor):
        return state.whole()
    if isinstance(state, dict):
        return {key: gathered(item) for key, item in state.items()}
    return type(state)(map(gathered, state)) if type(state) in (list, tuple) else state


@contextmanager
def publishing(folder: Path, kinds: Collection[set[str]] = ()) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if the block ends well.

    Only an earlier save of the same kind is replaced: one with exactly the same file names, or those of one of `kinds`.
    """
    folder = folder.expanduser().resolve()
    partial, old = folder.with_name(f".{folder.name}.partial"), folder.with_name(f".{folder.name}.old")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for each in [*partial.rglob("*"), partial]:
            sync(each)
        if folder.exists():
            replaceable = set(), set(os.listdir(partial)), *kinds
            if not folder.is_dir() or set(os.listdir(folder)) - _LITTER not in replaceable:
                raise OccupiedError(f"{folder} holds other files than this save would write. Name a new folder.")
            shutil.rmtree(old, ignore_errors=True)
            folder.rename(old)
        partial.rename(folder)
        sync(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def recover(parent: Path) -> None:
    """Clear up in a folder after a process that was killed while `publishing` there."""
    for old in parent.glob(".*.old"):
        if not (folder := old.with_name(old.name[1:].removesuffix(".old"))).exists():
            old.rename(folder)
    for each in [*parent.glob(".*.old"), *parent.glob(".*.partial")]:
        shutil.rmtree(each, ignore_errors=True)


def save_state(state: Any, folder: str | os.PathLike[str]) -> None:
    """Write dicts, lists, tuples, scalars, arrays and tensors as `state.json` and `tensors.safetensors`.

    Each process that holds rows of a `ShardedTensor` writes them itself, into `shards/`.
    """
    sharded: dict[ShardOwner, dict[Hashable, str]] = {}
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
        if isinstance(value, ShardedTensor):
            name = f"s{sum(map(len, sharded.values()))}"
            return {"sharded": [sharded.setdefault(value.owner, {}).setdefault(value.key, name), list(value.shape)]}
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

    saved = {"state": encode(state)}
    with publishing(Path(folder), [_FILES, _FILES | {"shards"}]) as partial:
        save_file(tensors, partial / "tensors.safetensors")
        for number, (owner, keys) in enumerate(sharded.items()):
            (partial / "shards").mkdir(exist_ok=True)
            files = owner.write(partial / "shards" / str(number), {name: key for key, name in keys.items()})
            saved.setdefault("shards", []).extend(each.name for each in files)
        (partial / "state.json").write_text(json.dumps({"version": _SHARDED if sharded else _WHOLE, **saved}))


def load_state(folder: str | os.PathLike[str]) -> Any:
    """Read what `save_state` wrote. Tensors come back whole, on the CPU."""
    folder = Path(folder).expanduser()
    try:
        saved = json.loads((folder / "state.json").read_text())
        if known := (version := saved["version"]) in (_WHOLE, _SHARDED):
            tensors = load_file(folder / "tensors.safetensors")
            shards = [load_file(folder / "shards" / Path(name).name) for name in saved.get("shards", ())]
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole checkpoint: {first_line(error)}") from None
    if not known:
        raise InputError(f"{folder} has format version {version}. Upgrade ding_llm to read it.")

    def decode(node: Any) -> Any:
        match node:
            case {"tensor": name}:
                return tensors[name]
            case {"sharded": [name, shape]}:
                if name not in tensors:
                    pieces = [each.pop(name) for each in shards if name in each]
                    if sum(map(len, pieces)) != shape[0] or any(list(each.shape[1:]) != shape[1:] for each in pieces):
                        raise InputError(f"{folder} is not a whole checkpoint: its shards do not fit together.")
                    tensors[name] = torch.cat(pieces)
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
