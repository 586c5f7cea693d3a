"""The stored form of a loop's state: JSON, and one file with the bytes of all its arrays.

A replay buffer has some hundred thousand small arrays, which a safetensors header could not list.
"""

import datetime
import json
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import fields, replace
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import treetensor.torch as ttorch
from easydict import EasyDict

from ding_llm.data import Experience, Problem
from ding_llm.errors import InputError, first_line, one_of
from ding_llm.scrub import scrubbed

from .state import ShardedTensor

TREE, BYTES = "loop.json", "loop.bin"
_VERSION = 1
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "counter": Counter,
    "ordered": OrderedDict,
    "easydict": EasyDict,
    "tree": ttorch.Tensor,
}
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (int, float, list, dict, set)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_RECORDS: dict[str, Any] = {"problem": Problem, "experience": Experience}
# What the rows of a dataset may hold. A datetime is a date too, so it comes first.
_TEXTS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (Decimal, Decimal),
    "path": (PurePath, Path),
}


class Unsavable(TypeError):
    def __init__(self, value: Any, why: str = "") -> None:
        super().__init__(f"a {type(value).__name__}{why}")
        self.keys: list[Any] = []
        """The way to it from the top of the state."""


class Encoded:
    """Raises `Unsavable` before anything is written."""

    def __init__(self, state: Any) -> None:
        self._arrays: list[np.ndarray] = []
        self._size = 0
        self._tree = self._encode(state)

    def write(self, folder: Path) -> None:
        (folder / TREE).write_text(json.dumps({"version": _VERSION, "state": self._tree}))
        with (folder / BYTES).open("wb") as file:
            file.writelines(each.data for each in self._arrays)

    def _encode(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            if value.dtype.kind not in "biufcSU":
                raise Unsavable(value)
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [value.dtype.str, value.shape, self._store(np.ascontiguousarray(value))]}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, torch.Tensor | ShardedTensor):
            whole = value.whole() if isinstance(value, ShardedTensor) else value.detach().cpu()
            flat = torch.empty(whole.numel(), dtype=whole.dtype).copy_(whole.reshape(-1))
            place = self._store(flat.view(torch.uint8).numpy())
            return {"tensor": [str(whole.dtype).removeprefix("torch."), whole.shape, place]}
        if isinstance(value, bytes):
            return {"bytes": self._store(np.frombuffer(value, np.uint8))}
        if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [getattr(value.default_factory, "__name__", ""), self._encode(dict(value))]}
        for name, each in _MAPPINGS.items():
            if type(value) is each:  # A subclass would not come back as itself.
                return {name: [[self._encode(key), self._under(key, item)] for key, item in value.items()]}
        if isinstance(value, np.random.Generator):
            return {"numpy_rng": self._encode(value.bit_generator.state)}
        if type(value) is random.Random:
            return {"python_rng": self._encode(value.getstate())}
        if isinstance(value, deque):
            return {"deque": [value.maxlen, list(map(self._encode, value))]}
        for name, each in _SEQUENCES.items():
            if type(value) is each or (each is tuple and isinstance(value, torch.Size)):
                return {name: list(map(self._encode, value))}
        if isinstance(value, Problem) and value.settings:  # They may hold the keys of a reward or an environment.
            value = replace(value, settings=scrubbed(value.settings))
        for name, each in _RECORDS.items():
            if isinstance(value, each):
                return {name: {own.name: self._under(own.name, getattr(value, own.name)) for own in fields(each)}}
        for name, (each, _) in _TEXTS.items():
            if isinstance(value, each):
                return {name: str(value)}
        raise Unsavable(value)

    def _under(self, key: Any, value: Any) -> Any:
        try:
            return self._encode(value)
        except Unsavable as error:
            error.keys.insert(0, key)
            raise
        except RuntimeError as cause:  # Such as a sparse tensor, or a list that holds itself.
            refusal = Unsavable(value, f" that cannot be stored ({first_line(cause)})")
            refusal.keys.append(key)
            raise refusal from None

    def _store(self, array: np.ndarray) -> list[int]:
        self._arrays.append(array.reshape(-1).view(np.uint8))
        self._size += array.nbytes
        return [self._size - array.nbytes, self._size]


def read(folder: Path) -> Any:
    """Only the types named in this file are ever made."""
    saved, blob = json.loads((folder / TREE).read_text()), np.fromfile(folder / BYTES, np.uint8)
    if saved["version"] != _VERSION:
        raise InputError(f"{folder} has loop format version {saved['version']}. Upgrade ding_llm to read it.")

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("array", "scalar", "tensor"):
            dtype, shape, place = content
            own = blob[slice(*place)].copy()
            if kind == "tensor":
                like = torch.empty(shape, dtype=getattr(torch, dtype))
                return torch.from_numpy(own).view(like.dtype).view(shape) if len(own) else like
            return own.view(dtype).reshape(shape)[() if kind == "scalar" else ...]
        if kind == "bytes":
            return blob[slice(*content)].tobytes()
        if kind == "defaultdict":
            return defaultdict(_FACTORIES[content[0]], decode(content[1]))
        if kind == "numpy_rng":
            state = decode(content)
            bits = getattr(np.random, one_of("generator", state["bit_generator"], _BIT_GENERATORS))()
            bits.state = state
            return np.random.Generator(bits)
        if kind == "python_rng":
            (stream := random.Random()).setstate(decode(content))
            return stream
        if kind == "deque":
            return deque(map(decode, content[1]), content[0])
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(decode, content))
        if kind in _RECORDS:
            return _RECORDS[kind](**{name: decode(each) for name, each in content.items()})
        if kind in _TEXTS:
            return _TEXTS[kind][1](content)
        return _MAPPINGS[kind]({decode(key): decode(item) for key, item in content})

    return decode(saved["state"])
