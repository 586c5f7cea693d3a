"""The files of a policy's state: the codec's tree as JSON, and its tensors in safetensors files.

torch's distributed checkpoint would store its metadata as a pickle, which can run code when it is opened.
"""

import json
import os
from collections.abc import Collection, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ding_llm.errors import InputError, first_line

from .codec import Array, Encoder, ShardedTensor, ShardOwner, Unsavable, decode
from .publish import publishing
from .stored_tensor import StoredTensor, stored_in

FILES = {"state.json", "tensors.safetensors"}
# State without shards is still written as version 1, which every release reads.
_WHOLE_VERSION = 1
_SHARDED_VERSION = 2


class _TensorEncoder(Encoder):
    """Gives each tensor a name, under which it is to be saved."""

    keeps_types = False

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.sharded: dict[ShardOwner, dict[Hashable, str]] = {}
        self._names_by_view: dict[Any, str] = {}
        self._storages: set[int] = set()
        self._copies: list[torch.Tensor] = []  # Kept alive, so that no two of them get the same address.

    def encode_array(self, array: Array) -> Any:
        if isinstance(array, torch.Tensor):
            return {"tensor": self._name_of(array)}
        if isinstance(array, ShardedTensor):
            next_name = f"s{sum(map(len, self.sharded.values()))}"
            name = self.sharded.setdefault(array.owner, {}).setdefault(array.key, next_name)
            return {"sharded": [name, list(array.shape)]}
        if isinstance(array, np.generic):
            return array.item()
        self._copies.append(torch.from_numpy(array.copy()))
        return {"array": self._name_of(self._copies[-1])}

    def _name_of(self, tensor: torch.Tensor) -> str:
        view = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if view not in self._names_by_view:  # Tied weights are stored once.
            name = self._names_by_view[view] = str(len(self._names_by_view))
            storage = tensor.untyped_storage().data_ptr()
            if storage in self._storages:  # safetensors refuses tensors that share memory.
                tensor = tensor.clone()
            self.tensors[name] = tensor.detach().contiguous()
            self._storages.add(storage)
        return self._names_by_view[view]


def save_state(state: Any, folder: str | os.PathLike[str]) -> None:
    """Write dicts, lists, tuples, scalars, arrays and tensors as `state.json` and `tensors.safetensors`.

    Each process that holds rows of a `ShardedTensor` writes them itself, into `shards/`.
    """
    encoder = _TensorEncoder()
    try:
        tree = encoder.encode(state)
    except Unsavable as error:
        raise TypeError(f"Cannot save {error}. State holds dicts, lists, scalars and tensors only.") from None
    saved = {"version": _SHARDED_VERSION if encoder.sharded else _WHOLE_VERSION, "state": tree}
    with publishing(Path(folder), [FILES, FILES | {"shards"}]) as partial:
        save_file(encoder.tensors, partial / "tensors.safetensors")
        for number, (owner, names) in enumerate(encoder.sharded.items()):
            (partial / "shards").mkdir(exist_ok=True)
            files = owner.write(partial / "shards" / str(number), {name: key for key, name in names.items()})
            saved.setdefault("shards", []).extend(file.name for file in files)
        (partial / "state.json").write_text(json.dumps(saved))


def load_state(folder: str | os.PathLike[str], only: Collection[str] | None = None, lazy: bool = False) -> Any:
    """Read what `save_state` wrote, or `only` some keys of that dict. Tensors come back whole, on the CPU.

    If `lazy`, all but scalars stay in their files, as `StoredTensor`s, of which each rank of a policy reads its rows.
    """
    folder = Path(folder).expanduser().absolute()
    main = folder / "tensors.safetensors"
    try:
        saved = json.loads((folder / "state.json").read_text())
        is_known_version = saved["version"] in (_WHOLE_VERSION, _SHARDED_VERSION)
        if is_known_version:
            shards = [stored_in(folder / "shards" / Path(name).name) for name in saved.get("shards", ())]
            unread = stored_in(main) if lazy else {}
            mapped = safe_open(main, "pt")
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"{folder} is not a whole checkpoint: {first_line(error)}") from None
    if not is_known_version:
        raise InputError(f"{folder} has format version {saved['version']}. Upgrade ding_llm to read it.")

    @cache  # Tied weights come back as one tensor.
    def read_tensor(name: str) -> torch.Tensor | StoredTensor:
        if name in unread and unread[name].shape.numel():
            return unread[name]
        tensor: torch.Tensor = mapped.get_tensor(name)
        return tensor

    @cache
    def join_shards(name: str, *shape: int) -> torch.Tensor | StoredTensor:
        parts = [shard[name] for shard in shards if name in shard]
        rows = sum(part.shape[0] for part in parts)
        if rows != shape[0] or any(part.shape[1:] != shape[1:] for part in parts):
            raise InputError(f"{folder} is not a whole checkpoint: its shards do not fit together.")
        tensor = StoredTensor(torch.Size(shape), parts[0].dtype, tuple(part.pieces[0] for part in parts))
        return tensor if lazy else tensor.whole()

    readers: dict[str, Any] = {
        "tensor": read_tensor,
        "array": lambda name: mapped.get_tensor(name).numpy(),
        "sharded": lambda content: join_shards(content[0], *content[1]),
    }
    tree = saved["state"]
    if only is not None:
        tree = {"dict": [pair for pair in tree.get("dict", ()) if pair[0] in only]}
    return decode(tree, readers)
