"""The model families that run on a prefix tree, and how their layers differ."""

from typing import Any

# A short trial cannot see what sets in only on long inputs, such as a window that a model applies through its mask
# alone. So prefixes are shared only for these types, each of which the tests compare with the plain path.
SHARING_TYPES = frozenset(
    {
        *("llama", "llama4_text", "smollm3", "granite", "granitemoe", "olmo2", "olmo3", "phi3"),
        *("mistral", "mixtral", "ministral", "ministral3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        *("gemma", "gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"),
        *("gpt2", "gpt_oss"),
        *("glm", "glm4", "glm4_moe", "glm4_moe_lite"),
        *("cohere2", "deepseek_v3", "ernie4_5", "ernie4_5_moe", "exaone4", "minimax_m2", "seed_oss"),
        *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid", "lfm2", "lfm2_moe"),
    }
)
# These have no causal LM of their own, so the tests compare them inside their multimodal wrappers.
WRAPPED_SHARING_TYPES = frozenset({"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"})


def why_not_sharing(config: Any) -> str | None:
    """What in a text model's config keeps it from running on a prefix tree, if anything."""
    if config.model_type not in SHARING_TYPES | WRAPPED_SHARING_TYPES:
        return f"sharing is not verified for the type {config.model_type}"
    if config._attn_implementation not in ("sdpa", "eager"):  # noqa: SLF001
        return "its attention implementation is neither sdpa nor eager"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *rope.values()]:  # Some models have settings for each type of layer.
        if isinstance(settings, dict) and settings.get("rope_type") in ("dynamic", "longrope"):
            return "its position encoding changes with the length of the input"
    if config.model_type == "qwen2_moe" and "sliding_attention" in config.layer_types:
        return "its layers do not pass on their sliding window"
    return None


def layer_type(config: Any, layer: int) -> str:
    """transformers' name for what mixes the tokens in a layer of a text model."""
    types = getattr(config, "layer_types", None)
    return str(types[layer]) if types else "full_attention"


def owner_of_keys(config: Any, layer: int) -> int:
    """The layer whose keys and values this one attends to. Gemma 4's last layers reuse the latest of their type."""
    sharing = getattr(config, "num_kv_shared_layers", None)
    if not sharing or layer < config.num_hidden_layers - sharing:
        return layer
    owners = range(config.num_hidden_layers - sharing)
    return max((index for index in owners if layer_type(config, index) == layer_type(config, layer)), default=layer)


def sees_whole_images(config: Any, layer: int) -> bool:
    """Whether the model's multimodal wrapper lets the tokens of an image see each other in this layer."""
    if getattr(config, "use_bidirectional_attention", None) == "vision":
        return layer_type(config, layer) == "sliding_attention"
    return bool(config.model_type == "gemma3_text")
