"""Lets each call of a transformers model bring its own attention, through transformers' attention interface.

The model's layers do everything else: projections, norms and rotary embeddings. Training brings attention over a prefix
tree, and an engine brings one that reads its cache. All of them have the signature `Attend`.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .families import layer_type, owner_of_keys, sees_whole_images

UNLIMITED = 1 << 30
"""A window or chunk that is longer than any sequence."""


class Mask(NamedTuple):
    """Which tokens of its sequence a token sees. By default, itself and all before it."""

    window: int | None = None
    """Only so many of the latest."""
    chunk: int | None = None
    """Only those of its own chunk, where the sequence is cut into chunks of this size."""
    whole_images: bool = False
    """A token of an image also sees the rest of that image."""

    def oldest(self, positions: np.ndarray) -> np.ndarray:
        """The first position that a token at each of these sees."""
        behind = np.minimum(positions % (self.chunk or UNLIMITED), (self.window or UNLIMITED) - 1)
        return np.asarray(positions - behind)


class Settings(NamedTuple):
    """How a layer attends."""

    scale: float | None = None
    """Of the scores. None: one over the root of the head size."""
    mask: Mask = Mask()
    cap: float | None = None
    """Scores become `cap * tanh(score / cap)`."""
    sinks: Tensor | None = None
    """[heads]: one more score in each softmax, whose value is zero. It takes a gradient."""

    @property
    def has_plain_softmax(self) -> bool:
        return self.cap is None and self.sinks is None


Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor, Settings], Tensor]
"""(layer, query [N, heads, D], key [N, kv heads, D], value, settings) -> output [N, heads, D]

`layer` is the index of the layer that has computed the key and value. Layers that reuse them bring the same again.
"""


def install(module: Any) -> None:
    """Lets a call of a text model pass `ding_attend=by_layer(...)`. Without it, the model behaves as before."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import eager_mask, sdpa_mask

    if module.config._attn_implementation.endswith("eager"):  # noqa: SLF001
        name, own_forward, own_mask = "ding_llm_eager", _eager_forward, eager_mask
    else:
        name, own_forward, own_mask = "ding_llm", sdpa_attention_forward, sdpa_mask

    def forward(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
        attend = kwargs.pop("ding_attend", None)
        if attend is None:
            return own_forward(layer, query, key, value, attention_mask, **kwargs)
        # Under autocast, rotary embeddings leave query and key in fp32.
        query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        options = [kwargs.get(option) for option in ("scaling", "sliding_window", "softcap", "s_aux")]
        return attend(layer, query, key, value, *options)[None], None

    AttentionInterface.register(name, forward)
    AttentionMaskInterface.register(name, own_mask)
    module.set_attn_implementation(name)


def by_layer(attend: Attend, positions: Tensor) -> Callable[..., Tensor]:
    """`attend`, taking the attention module. Compiled code that read the module's index would serve one layer."""
    return partial(_attend_as_layer, attend, positions)


def _attend_as_layer(
    attend: Attend,
    positions: Tensor,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Adds to what the layer has passed on what it leaves to its mask, and to the order of the tokens."""
    config, index = layer.config, layer.layer_idx
    chunk = config.attention_chunk_size if layer_type(config, index) == "chunked_attention" else None
    settings = Settings(scale, Mask(window, chunk, sees_whole_images(config, index)), cap, sinks)
    if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope:
        query = _tuned_by_position(layer, query, positions)
    width = value.shape[-1]
    if width == key.shape[-1]:
        return attend(owner_of_keys(config, index), query, key, value, settings)
    # Latent attention may have narrower values, while the kernels and caches have one width for both.
    padded = torch.nn.functional.pad(value, (0, key.shape[-1] - width))
    return attend(owner_of_keys(config, index), query, key, padded, settings)[..., :width]


def _tuned_by_position(layer: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 has scaled each query by its index among the packed tokens. This scales it by its position instead."""

    def factor(places: Tensor) -> Tensor:
        return torch.log1p(((places + 1) // layer.floor_scale).float()).mul(layer.attn_scale).add(1)

    correction = factor(positions) / factor(torch.arange(len(query), device=query.device))
    return (query * correction[:, None, None]).to(query.dtype)


def _eager_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Each family has its own eager attention, beside its layers."""
    return import_module(type(layer).__module__).eager_attention_forward(layer, *args, **kwargs)
