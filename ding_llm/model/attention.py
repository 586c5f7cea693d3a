"""Lets each call of a transformers model bring its own attention, through transformers' attention interface.

The model's layers do everything else: projections, norms and rotary embeddings. Training brings attention over a prefix
tree, and an engine brings one that reads its cache. All of them have the signature `Attend`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

# (layer index, query [N, heads, D], key [N, kv heads, D], value, scale, sliding window) -> output [N, heads, D]
Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]

_NAME = "ding_llm"


def install(module: Any) -> None:
    """Lets a call of the model pass `ding_attend=by_layer(attend)`. Without it, the model behaves as before."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.masking_utils import sdpa_mask

    def forward(layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
        attend = kwargs.pop("ding_attend", None)
        if attend is None:
            return sdpa_attention_forward(layer, query, key, value, mask, **kwargs)
        # Under autocast, rotary embeddings leave query and key in fp32.
        query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
        output = attend(layer, query, key, value, kwargs.get("scaling"), kwargs.get("sliding_window"))
        return output[None], None

    AttentionInterface.register(_NAME, forward)
    AttentionMaskInterface.register(_NAME, sdpa_mask)
    module.set_attn_implementation(_NAME)


def by_layer(attend: Attend) -> Callable[..., Tensor]:
    """`attend`, taking the attention module in place of its index. Compiled code that read it would serve one layer."""
    return lambda layer, *args: attend(layer.layer_idx, *args)
