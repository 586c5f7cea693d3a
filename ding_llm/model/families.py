"""The model families that run on a prefix tree."""

from typing import Any

# A short trial cannot see what sets in only on long inputs, such as a window that a model applies through its mask
# alone. So prefixes are shared only for these types, each of which the tests compare with the plain path.
SHARING_TYPES = frozenset(
    {
        *("llama", "mistral", "mixtral", "smollm3", "granite", "olmo2", "phi3"),
        *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        *("gemma", "gemma3_text", "gpt2"),
        *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "olmo_hybrid", "lfm2", "lfm2_moe"),
    }
)
# These have no causal LM of their own, so the tests compare them inside their multimodal wrappers.
WRAPPED_SHARING_TYPES = frozenset({"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"})


def why_not_sharing(config: Any) -> str | None:
    """What in a text model's config keeps it from running on a prefix tree, if anything."""
    if config.model_type not in SHARING_TYPES | WRAPPED_SHARING_TYPES:
        return f"sharing is not verified for the type {config.model_type}"
    if config._attn_implementation != "sdpa":  # noqa: SLF001
        return "its attention is not plain scaled dot-product attention"
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *rope.values()]:  # Some models have settings for each type of layer.
        if isinstance(settings, dict) and settings.get("rope_type") in ("dynamic", "longrope"):
            return "its position encoding changes with the length of the input"
    if config.model_type == "qwen2_moe" and "sliding_attention" in config.layer_types:
        return "its layers do not pass on their sliding window"
    return None
