"""A transformer's sizes, read from its config."""

from typing import Any, NamedTuple


class Shapes(NamedTuple):
    layers: int
    hidden: int
    mlp: int
    """The width that one token passes through: with experts, all that it is sent to."""
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int

    @classmethod
    def of(cls, config: Any) -> "Shapes":
        """Reads the sizes. They are exact for the types on the fast path; for others, a missing one is guessed."""
        config = config.get_text_config()

        def size(name: str, default: int) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) and value > 0 else default

        hidden, heads = size("hidden_size", 1024), size("num_attention_heads", 1)
        dense = size("intermediate_size", 4 * hidden)
        experts = size("num_experts_per_tok", 1) * size("moe_intermediate_size", dense)
        return cls(
            layers=size("num_hidden_layers", 1),
            hidden=hidden,
            mlp=experts + size("shared_expert_intermediate_size", 0),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_size=size("head_dim", hidden // heads),
            vocabulary=size("vocab_size", 1),
            context=size("max_position_embeddings", 1 << 20),
        )
