"""A transformer's sizes, read from its config."""

from typing import Any, NamedTuple

from .families import layer_type, owner_of_keys


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any) -> "AttentionShape":
        heads = _size(config, "num_attention_heads", 1)
        head_size = _size(config, "head_dim", _hidden(config) // heads)
        # Latent attention is cached as its layers have expanded it.
        return cls(heads, _size(config, "num_key_value_heads", heads), _size(config, "qk_head_dim", head_size))


class RecurrentShape(NamedTuple):
    """A convolution over the tokens, and in linear attention a matrix [key_size, value_size] for each head."""

    channels: int
    kernel: int
    heads: int = 0
    key_size: int = 0
    value_size: int = 0

    @classmethod
    def of_convolution(cls, config: Any) -> "RecurrentShape":
        return cls(_hidden(config), _size(config, "conv_L_cache", 3))

    @classmethod
    def of_linear_attention(cls, config: Any) -> "RecurrentShape":
        heads = _size(config, "linear_num_value_heads", _size(config, "num_attention_heads", 1))
        key_size, value_size = (_size(config, f"linear_{part}_head_dim", 128) for part in ("key", "value"))
        channels = 2 * _size(config, "linear_num_key_heads", heads) * key_size + heads * value_size
        return cls(channels, _size(config, "linear_conv_kernel_dim", 4), heads, key_size, value_size)


class Shapes(NamedTuple):
    mixers: tuple[AttentionShape | RecurrentShape, ...]
    """What mixes the tokens in each layer."""
    cached: dict[int, AttentionShape]
    """The layers that have keys and values of their own, by index."""
    hidden: int
    mlp: int
    """The width that one token passes through: with experts, all that it is sent to."""
    routes: int
    """The experts that one token is sent to."""
    layer_inputs: int
    """The width of the embedding from which each layer takes an input of its own, if there is one."""
    vocabulary: int
    context: int
    activation: str
    """That of the MLP, by transformers' name, or `clamped` for the gate of gpt-oss."""

    @property
    def layers(self) -> int:
        return len(self.mixers)

    @classmethod
    def of(cls, config: Any) -> "Shapes":
        """Reads the sizes. They are exact for the types on the fast path; for others, a missing one is guessed."""
        config = config.get_text_config()
        layers = _size(config, "num_hidden_layers", 1)
        by_layer = list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config] * layers
        readers = {"conv": RecurrentShape.of_convolution, "linear_attention": RecurrentShape.of_linear_attention}
        mixers: tuple[Any, ...] = tuple(
            readers.get(layer_type(config, index), AttentionShape.of)(own) for index, own in enumerate(by_layer)
        )
        return cls(
            mixers=mixers,
            cached={
                index: mixer
                for index, mixer in enumerate(mixers)
                if isinstance(mixer, AttentionShape) and owner_of_keys(config, index) == index
            },
            hidden=_hidden(by_layer[0]),
            mlp=max(map(_mlp, by_layer)),
            routes=max(map(_routes, by_layer)),
            layer_inputs=layers * _size(config, "hidden_size_per_layer_input", 0),
            vocabulary=_size(config, "vocab_size", 1),
            context=_size(config, "max_position_embeddings", 1 << 20),
            activation="clamped" if config.model_type == "gpt_oss" else str(getattr(config, "hidden_act", "gelu")),
        )


def _size(config: Any, name: str, default: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else default


def _hidden(config: Any) -> int:
    return _size(config, "hidden_size", 1024)


def _routes(config: Any) -> int:
    if config.model_type == "llama4_text":  # Its layers run every expert on every token.
        return _size(config, "num_local_experts", 0)
    return _size(config, "num_experts_per_tok", _size(config, "top_k_experts", 0))


def _mlp(config: Any) -> int:
    dense = _size(config, "intermediate_size", 4 * _hidden(config))
    if getattr(config, "use_double_wide_mlp", False):
        dense *= 2
    if not _routes(config):
        return dense
    expert = _size(config, "moe_intermediate_size", dense)
    if config.model_type in ("llama4_text", "gemma4_text"):  # A dense MLP runs beside the experts.
        return _routes(config) * expert + dense
    shared = _size(config, "n_shared_experts", _size(config, "moe_num_shared_experts", 0)) * expert
    return _routes(config) * expert + _size(config, "shared_expert_intermediate_size", shared)
