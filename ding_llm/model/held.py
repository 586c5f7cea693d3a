"""A prefix that several passes share, and that goes through the model only once, forward and backward."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .attention import Attend


@dataclass
class HeldPrefix:
    """The keys and values of the tokens up to `length`, of which those of `parent` are held already.

    Later passes read detached copies, in which their gradients gather until `backward` sends them on.
    """

    length: int
    parent: "HeldPrefix | None"
    _computed: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _copies: dict[int, list[Tensor]] = field(default_factory=dict)

    def recording(self, attend: Attend) -> Attend:
        """For the pass that computes the prefix."""

        def record(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            if layer not in self._copies:  # Activation checkpointing calls again.
                self._computed[layer] = key, value
                self._copies[layer] = [each.detach().requires_grad_(each.requires_grad) for each in (key, value)]
            return attend(layer, query, key, value, scale, window)

        return record

    def before(self, attend: Attend) -> Attend:
        """For a pass whose tokens follow the prefix."""
        if self.parent is not None:
            attend = self.parent.before(attend)

        def extend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            key, value = map(torch.cat, zip(self._copies[layer], (key, value), strict=True))
            return attend(layer, query, key, value, scale, window)

        return extend

    def backward(self) -> None:
        pairs = [
            (computed, copy.grad)
            for layer, both in self._computed.items()
            for computed, copy in zip(both, self._copies[layer], strict=True)
            if copy.grad is not None
        ]
        if pairs:
            outputs, grads = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, grads)

    def release(self) -> None:
        """Under activation checkpointing the graph refers back to this object, in a cycle that Python cannot see."""
        self._computed.clear()
        self._copies.clear()
