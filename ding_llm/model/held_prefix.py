"""A prefix that several passes share, and that goes through the model only once, forward and backward."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .attention import Attend
from .recurrent import Snapshot


@dataclass
class HeldPrefix:
    """The keys and values of the tokens up to `length`, of which those of `parent` are held already.

    Later passes read detached copies, in which their gradients gather until `backward` sends them on.
    """

    length: int
    parent: "HeldPrefix | None"
    snapshot: Snapshot = field(default_factory=dict)
    """The state of a hybrid model's recurrent layers after the prefix."""
    expert_usage: Tensor | float = 0.0
    """`Routers.usage`, summed over the tokens that `parent` does not hold."""
    _keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    _computed_and_copies: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def recording(self, attend: Attend) -> Attend:
        """`attend`, keeping the keys and values of the pass that computes the prefix."""

        def record(layer: int, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            if layer not in self._keys_and_values:  # Activation checkpointing calls again.
                self._keys_and_values[layer] = self._copy(key), self._copy(value)
            return attend(layer, query, key, value, *settings)

        return record

    def record_snapshot(self, snapshot: Snapshot) -> None:
        for layer, state in snapshot.items():
            self.snapshot[layer] = {name: self._copy(tensor) for name, tensor in state.items()}

    def record_expert_usage(self, usage: Tensor) -> None:
        self.expert_usage = self._copy(usage)

    def prepending(self, attend: Attend) -> Attend:
        """`attend`, with the held keys and values put before those of a pass that follows the prefix."""
        if self.parent is not None:
            attend = self.parent.prepending(attend)

        def prepend(layer: int, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
            held_key, held_value = self._keys_and_values[layer]
            return attend(layer, query, torch.cat([held_key, key]), torch.cat([held_value, value]), *settings)

        return prepend

    def backward(self) -> None:
        """Sends the gradients that have gathered in the copies back through the prefix."""
        pairs = [(computed, copy.grad) for computed, copy in self._computed_and_copies if copy.grad is not None]
        if pairs:
            outputs, grads = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, grads)

    def release(self) -> None:
        """Drops the tensors. With activation checkpointing, their graph refers back here in a cycle that gc misses."""
        self.snapshot.clear()
        self._keys_and_values.clear()
        self._computed_and_copies.clear()

    def _copy(self, computed: Tensor) -> Tensor:
        copy = computed.detach().requires_grad_(computed.requires_grad)
        self._computed_and_copies.append((computed, copy))
        return copy
