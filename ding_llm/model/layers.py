"""How a model's decoder layers run: compiled or not, and with or without activation checkpointing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


@dataclass
class LayerMode:
    """The layers read it in every pass, once `run_in_mode` has been called on them."""

    compiled: bool = False
    checkpointed: bool = False

    def outside_compiled_code(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """The function, for a layer to call. It is not compiled along with the layer."""
        if not self.compiled:
            return function
        from .gpu.compiled import Uncompiled

        return Uncompiled(function)


def text_model(module: Any) -> Any:
    """The stack of decoder layers with its embedding: without the head, and without a multimodal wrapper."""
    body = module.base_model
    if body.config.get_text_config() is not body.config:
        body = body.get_decoder()
    return getattr(body, "model", body)  # Llama 4's causal LM calls itself its own base model.


def decoder_layers(module: nn.Module) -> list[Any]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [layer for layer in text_model(module).modules() if isinstance(layer, GradientCheckpointingLayer)]


def expert_weights(module: nn.Module) -> list[Tensor]:
    """The stacked matrices of a mixture of experts."""
    experts = [layer for layer in module.modules() if type(layer).__name__.endswith("Experts")]
    return [weight for layer in experts for weight in layer.parameters(recurse=False) if weight.ndim == 3]


def layer_matrices(module: nn.Module) -> list[Tensor]:
    """The matrices within the layers, with those of adapters and experts. Embeddings and the head lie outside."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    matrices: list[Tensor] = [
        weight
        for layer in layers
        for name, weight in layer.named_parameters()
        if weight.ndim == 2 and min(weight.shape) > 1 and not name.endswith("bias")  # Experts stack their biases.
    ]
    return matrices + expert_weights(module)


def run_in_mode(layer: Any, mode: LayerMode) -> None:
    """Makes a layer run in `mode`. transformers' own checkpointing needs train mode, which also starts dropout."""
    custom_forward = vars(layer).get("forward")  # Set on this layer, not on its class.
    if isinstance(custom_forward, _LayerForward):
        custom_forward = custom_forward.custom_forward
    layer.forward = _LayerForward(mode, layer, custom_forward)


@dataclass
class _LayerForward:
    mode: LayerMode
    layer: nn.Module
    custom_forward: Callable[..., Any] | None
    """A forward that the user has set on the layer. It is not compiled."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.custom_forward or partial(type(self.layer).forward, self.layer)
        # Only packed tokens are compiled for, and torch would compile again for a single one.
        if self.mode.compiled and not self.custom_forward and "ding_attend" in kwargs and args[0].shape[1] > 1:
            from .gpu.compiled import call_compiled_layer

            forward = partial(call_compiled_layer, self.layer)
        if self.mode.checkpointed and torch.is_grad_enabled():
            return checkpoint(_repeatable(forward, kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)


def _repeatable(forward: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """A layer's forward with its keywords, for a checkpoint to call twice.

    Gemma 4's layers add their keys and values to one dict. A checkpoint that kept it would form a cycle with their
    graph, which gc misses, so the second call gets a copy of what the first one found.
    """
    if "shared_kv_states" not in kwargs:
        return partial(forward, **kwargs)
    unused = [kwargs.pop("shared_kv_states")]
    found = dict(unused[0])
    return lambda *args: forward(*args, **kwargs, shared_kv_states=unused.pop() if unused else dict(found))
