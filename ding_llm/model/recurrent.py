"""Lets each call of a hybrid model say which tokens follow which in its linear-attention and convolution layers.

Such a layer's mixer carries a state from token to token. Its own forward runs as it is, on batches of stretches of
tokens, each from the state at which it begins. A model hands every type of layer its own mask, and for these layers the
mask is a `Recur`, which makes those calls.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from .layers import text_model

State: TypeAlias = dict[str, Tensor]
"""A mixer's tensors by name: the last inputs of its convolution, and any recurrent state. Empty before any token."""

Snapshot: TypeAlias = dict[int, State]
"""The state of every recurrent layer after one token, by layer."""

Recur: TypeAlias = Callable[["Mixer", Tensor], Tensor]
"""(mixer, its input for the packed tokens [N, D]) -> its output [N, D]"""

_LAYER_TYPES = ("linear_attention", "conv")


@dataclass(eq=False)
class Mixer:
    """Stands in for a mixer's `forward`. Without a `Recur` for its mask, the mixer behaves as before."""

    module: Any
    cache_argument: str

    @classmethod
    def of(cls, module: nn.Module) -> "Mixer":
        parameters = inspect.signature(type(module).forward).parameters
        return cls(module, "cache_params" if "cache_params" in parameters else "past_key_values")

    @property
    def layer(self) -> int:
        return int(self.module.layer_idx)

    def __call__(self, hidden_states: Tensor, *args: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        if attention_mask is None or isinstance(attention_mask, Tensor):
            forward = type(self.module).forward
            return forward(self.module, hidden_states, *args, attention_mask=attention_mask, **kwargs)
        return attention_mask(self, hidden_states[0])[None]

    def run(self, hidden: Tensor, state: State) -> tuple[Tensor, State]:
        """The output for inputs [B, T, D], and the state after them. Each of a state's tensors has B rows."""
        cache = _Cache(self.layer, state)
        output = type(self.module).forward(self.module, hidden, **{self.cache_argument: cache})
        return output, cache.state


def mixers(body: nn.Module) -> list[Any]:
    """The modules that carry a state. Each of them has a convolution over the tokens."""
    return [
        module
        for module in body.modules()
        if hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())
    ]


def install(body: nn.Module) -> bool:
    """Lets a text model take `masks`. Returns whether it has any layer that needs them."""
    found = mixers(body)
    for module in found:
        module.forward = Mixer.of(module)
    return bool(found)


def masks(recur: Recur, attention_mask: Tensor) -> dict[str, Any]:
    """A hybrid model's `attention_mask`, by type of layer."""
    return {"full_attention": attention_mask} | dict.fromkeys(_LAYER_TYPES, recur)


@torch.no_grad()
def blank_snapshot(module: Any) -> Snapshot:
    """The zeros that stand for the start of a sequence. Their shapes come from a run of each mixer."""
    body = text_model(module)
    hidden = torch.zeros(1, 2, body.config.hidden_size, device=module.device)
    snapshot = {}
    for mixer in mixers(body):
        _, state = Mixer.of(mixer).run(hidden, {})
        snapshot[mixer.layer_idx] = {name: torch.zeros_like(tensor[0]) for name, tensor in state.items()}
    return snapshot


def stack(states: Sequence[State]) -> State:
    """The states of single sequences as that of a batch."""
    return {name: torch.stack([state[name] for state in states]) for name in states[0]}


def unbind(state: Mapping[str, Tensor]) -> list[State]:
    """The state of a batch as those of its sequences."""
    rows = zip(*(tensor.unbind() for tensor in state.values()), strict=True)
    return [dict(zip(state, row, strict=True)) for row in rows]


class _Cache:
    """What a mixer asks of transformers' `Cache`. That one writes in place, which would cut the gradient off."""

    record_past = True  # Else a single token would change the convolution's state in place.

    def __init__(self, layer: int, state: State) -> None:
        self.state = dict(state)
        self._layer = layer
        self.conv_states = [state.get("conv")]
        self.recurrent_states = [state.get("recurrent")]
        self._continues = bool(state)

    @property
    def layers(self) -> dict[int, "_Cache"]:
        """Not an attribute: that cycle would keep a checkpointed layer's activations until gc runs."""
        return {self._layer: self}

    def has_previous_state(self, *args: Any, **kwargs: Any) -> bool:
        return self._continues

    def update_conv_state(self, inputs: Tensor, layer_idx: int, conv_kernel_size: int) -> Tensor:
        """Returns the convolution's inputs [B, channels, T], after the earlier ones that it still sees."""
        past = self.state.get("conv")
        if past is None:
            past = inputs.new_zeros((*inputs.shape[:2], conv_kernel_size - 1))
        inputs = torch.cat([past.to(inputs.dtype), inputs], -1)
        self.state["conv"] = inputs[..., inputs.shape[-1] - past.shape[-1] :].clone()  # A view would keep them all.
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> Tensor:
        self.state["recurrent"] = state
        return state
