"""A prefix that several passes share, and that goes through the model only once, forward and backward."""

from dataclasses import dataclass, field
from typing import Any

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
        """`attend`, keeping the keys and values of the pass that computes the prefix."""

        def record(layer: int, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            if layer not in self._copies:  # Activation checkpointing calls again.
                self._computed[layer] = key, value
                self._copies[layer] = [states.detach().requires_grad_(states.requires_grad) for states in (key, value)]
            return attend(layer, query, key, value, *settings)

        return record

    def prepending(self, attend: Attend) -> Attend:
        """`attend`, with the held keys and values put before those of a pass that follows the prefix."""
        if self.parent is not None:
            attend = self.parent.prepending(attend)

        def prepend(layer: int, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            held_key, held_value = self._copies[layer]
            return attend(layer, query, torch.cat([held_key, key]), torch.cat([held_value, value]), *settings)

        return prepend

    def backward(self) -> None:
        """Sends the gradients that have gathered in the copies back through the prefix."""
        pairs = [
            (computed, copy.grad)
            for layer, key_and_value in self._computed.items()
            for computed, copy in zip(key_and_value, self._copies[layer], strict=True)
            if copy.grad is not None
        ]
        if pairs:
            outputs, grads = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, grads)

    def release(self) -> None:
        """Drops the tensors. With activation checkpointing, their graph refers back here in a cycle that gc misses."""
        self._computed.clear()
        self._copies.clear()
