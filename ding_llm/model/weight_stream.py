"""Weights that pass through a process a layer at a time, so that it never holds them all."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from .architecture import layer_of

Fetch = Callable[[Sequence[str], torch.dtype | None], Sequence[Tensor]]
"""Gives the named tensors, in the dtype if there is one."""

# Engines keep these matrices in fp32: routers, and the decay of a state-space model.
_STAYS_WIDE = re.compile(r"\.(router|gate)\.|A_log$")


class LazyWeights(Mapping[str, Tensor]):
    """Weights that are fetched each time they are read, from the learner's ranks or from another process.

    If `once` is set, they can be read only once, with `by_layer`, and only during the call that they are passed to.
    """

    def __init__(self, shapes: Mapping[str, torch.Size], fetch: Fetch, once: bool = False) -> None:
        self.shapes = shapes
        self.fetch = fetch
        self.once = once

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        return self.fetch([name], None)[0]

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def shapes_of(weights: Mapping[str, Tensor]) -> Mapping[str, torch.Size]:
    """The shape of each weight. This fetches none."""
    if isinstance(weights, LazyWeights):
        return weights.shapes
    return {name: weight.shape for name, weight in weights.items()}


def layer_names(names: Iterable[str]) -> list[list[str]]:
    """The names in their order, with those of one numbered layer together. Any other weight is a group of its own."""
    return [list(layer) for _, layer in itertools.groupby(names, lambda name: layer_of(name) or name)]


def by_layer(weights: Mapping[str, Tensor], dtype: torch.dtype | None = None) -> Iterator[dict[str, Tensor]]:
    """The weights of one layer after another, in `dtype` if it is given. They are not always copies."""
    for names in layer_names(weights):
        yield _read(weights, names, dtype)


def stays_wide(name: str, shape: torch.Size) -> bool:
    """Whether an engine may keep this weight in fp32, whatever it computes in. Such weights are few and small."""
    return len(shape) < 2 or bool(_STAYS_WIDE.search(name))


def by_layer_for_engine(weights: Mapping[str, Tensor], dtype: torch.dtype | None) -> Iterator[dict[str, Tensor]]:
    """Like `by_layer`, but only the large matrices are rounded."""
    shapes = shapes_of(weights)
    for names in layer_names(weights):
        wide = [name for name in names if stays_wide(name, shapes[name])]
        yield _read(weights, [name for name in names if name not in wide], dtype) | _read(weights, wide, None)


def _read(weights: Mapping[str, Tensor], names: Sequence[str], dtype: torch.dtype | None) -> dict[str, Tensor]:
    if names and isinstance(weights, LazyWeights):
        return dict(zip(names, weights.fetch(names, dtype), strict=True))
    return {name: weights[name].detach().to(dtype) for name in names}
