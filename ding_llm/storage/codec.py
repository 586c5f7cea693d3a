"""Turns nested state into a JSON tree and back, without pickles.

Each container is a node with one key that names its type. Where the bytes of arrays and tensors go is up to the file
format: `state.py` for a policy, and `loop_format.py` for the loop.
"""

import copy
import datetime
import random
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, Protocol, SupportsIndex

import numpy as np
import torch
import treetensor.torch as ttorch
from easydict import EasyDict

from ding_llm.data import Experience, Problem
from ding_llm.data.experience import stored_fields
from ding_llm.data.image_values import to_image
from ding_llm.data.images import Image, ImageSpan, is_image
from ding_llm.errors import one_of

from .stored_tensor import StoredTensor

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {
    "dict": dict,
    "counter": Counter,
    "ordered": OrderedDict,
    "easydict": EasyDict,
    "tree": ttorch.Tensor,
}
_DEFAULT_FACTORIES: dict[str, Any] = {factory.__name__: factory for factory in (int, float, list, dict, set)}
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_RECORDS: dict[str, Any] = {"problem": Problem, "experience": Experience}
# What the rows of a dataset may hold, and how each is parsed. A datetime is a date too, so it comes first.
_TEXTS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.fromisoformat),
    "decimal": (Decimal, Decimal),
    "path": (PurePath, Path),
}


class Unsavable(TypeError):
    """A state holds a value that the codec has no node for."""

    def __init__(self, value: Any, why: str = "") -> None:
        super().__init__(f"a {type(value).__name__}{why}")
        self.keys: list[Any] = []
        """The way to the value from the top of the state."""


class Deferred(ABC):
    """Stands in a `state_dict` for a value that is costly to make, and is only made if the state is saved or copied.

    That lets a large object give its state before every step, so that a step which fails can be undone.
    """

    @abstractmethod
    def resolve(self) -> Any:
        """The value, as of the time when the state was taken."""

    def __reduce__(self) -> Any:
        """Has `deepcopy` and `torch.save` see the plain value."""
        return copy.copy, (self.resolve(),)


@dataclass(frozen=True)
class DeferredList(Deferred):
    """Stands for `[convert(item) for item in items]`. Two compare equal if their items do."""

    items: tuple[Any, ...]
    convert: Callable[[Any], Any]

    def resolve(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Iterator[Any]:
        return map(self.convert, self.items)

    def __len__(self) -> int:
        return len(self.items)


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
        """Has `torch.save` see a plain tensor."""
        return self.whole().__reduce_ex__(protocol)


def gathered(state: Any) -> Any:
    """The state with plain values in it: whole tensors, and each `Deferred` resolved."""
    if isinstance(state, ShardedTensor | StoredTensor):
        return state.whole()
    if isinstance(state, Deferred):
        return state.resolve()
    if isinstance(state, dict):
        return {key: gathered(item) for key, item in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(gathered, state))
    return state


Array = np.ndarray | np.generic | torch.Tensor | ShardedTensor


class Encoder(ABC):
    """Makes the JSON tree of a state. A file format defines `encode_array`."""

    keeps_types = True
    """If false, only dicts, lists and tuples are containers, and their subclasses come back as those."""

    @abstractmethod
    def encode_array(self, array: Array) -> Any:
        """Keep the array's bytes for writing, and return the node that points to them."""

    def encode_bytes(self, value: bytes) -> Any:
        raise Unsavable(value)

    def encode_image(self, image: Image) -> Any:
        raise Unsavable(image)

    def encode(self, value: Any) -> Any:
        if isinstance(value, Array):  # First, as a numpy float is a float too.
            return self.encode_array(value)
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, bytes):
            return self.encode_bytes(value)
        if is_image(value):
            return self.encode_image(to_image(value, "An image that is to be saved"))
        if isinstance(value, Deferred | StoredTensor):
            return self.encode(gathered(value))
        return self._typed_node(value) if self.keeps_types else self._plain_node(value)

    def encode_entry(self, key: Any, value: Any) -> Any:
        """Encode the value of a key, and note the key in any `Unsavable`."""
        try:
            return self.encode(value)
        except Unsavable as error:
            error.keys.insert(0, key)
            raise

    def _plain_node(self, value: Any) -> dict[str, Any]:
        if isinstance(value, dict):
            return {"dict": self._pairs(value)}
        if isinstance(value, list):
            return {"list": self._items(value)}
        if isinstance(value, tuple):
            return {"tuple": self._items(value)}
        raise Unsavable(value)

    def _typed_node(self, value: Any) -> dict[str, Any]:
        # Containers are matched by their exact type, as a subclass would not come back as itself.
        for name, kind in _MAPPINGS.items():
            if type(value) is kind:
                return {name: self._pairs(value)}
        for name, kind in _SEQUENCES.items():
            if type(value) is kind:
                return {name: self._items(value)}
        if isinstance(value, torch.Size | ImageSpan):
            return {"tuple": self._items(value)}
        if type(value) is defaultdict and value.default_factory in _DEFAULT_FACTORIES.values():
            factory: Any = value.default_factory
            return {"defaultdict": [factory.__name__, self.encode(dict(value))]}
        if isinstance(value, deque):
            return {"deque": [value.maxlen, self._items(value)]}
        if isinstance(value, np.random.Generator):
            return {"numpy_rng": self.encode(value.bit_generator.state)}
        if type(value) is random.Random:
            return {"python_rng": self.encode(value.getstate())}
        for name, kind in _RECORDS.items():
            if isinstance(value, kind):
                return {name: {key: self.encode_entry(key, item) for key, item in stored_fields(value).items()}}
        for name, (kind, _) in _TEXTS.items():
            if isinstance(value, kind):
                return {name: str(value)}
        raise Unsavable(value)

    def _pairs(self, mapping: Any) -> list[list[Any]]:
        return [[self.encode(key), self.encode_entry(key, item)] for key, item in mapping.items()]

    def _items(self, items: Any) -> list[Any]:
        return [self.encode(item) for item in items]


def decode(tree: Any, array_readers: Mapping[str, Callable[[Any], Any]]) -> Any:
    """The state of an `Encoder`'s tree. Only the types that this module names are ever made.

    `array_readers` has a function for each kind of node that the file format adds, which gets the node's content.
    """

    def value_of(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in array_readers:
            return array_readers[kind](content)
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(value_of, content))
        if kind in _RECORDS:
            return _RECORDS[kind](**{name: value_of(item) for name, item in content.items()})
        if kind in _TEXTS:
            _, parse = _TEXTS[kind]
            return parse(content)
        if kind == "defaultdict":
            factory, items = content
            return defaultdict(_DEFAULT_FACTORIES[factory], value_of(items))
        if kind == "deque":
            maxlen, items = content
            return deque(map(value_of, items), maxlen)
        if kind == "numpy_rng":
            return _numpy_rng(value_of(content))
        if kind == "python_rng":
            rng = random.Random()
            rng.setstate(value_of(content))
            return rng
        return _MAPPINGS[kind]({value_of(key): value_of(item) for key, item in content})

    return value_of(tree)


def _numpy_rng(state: dict[str, Any]) -> np.random.Generator:
    bit_generator = getattr(np.random, one_of("generator", state["bit_generator"], _BIT_GENERATORS))()
    bit_generator.state = state
    return np.random.Generator(bit_generator)
