"""Tiny random multimodal checkpoints, images for them, and their own inputs for references."""

from io import BytesIO

import numpy as np
import PIL.Image
import tiny
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from ding_llm.data.images import Image, ImageSpan

QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
ARCHITECTURES = ["idefics3", "smolvlm", *QWEN, "gemma3", "gemma4"]
TEXT_ONLY = ["mistral3", "llama4"]
"""Wrappers whose towers get no images."""

IMAGE = len(tiny.VOCAB)
"""The id of the placeholder, in every family. The family's other tokens follow it."""
_TILES = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILES += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# Each family's tokens, and what its template writes for an image.
_TOKENS = {
    **dict.fromkeys(["idefics3", "smolvlm"], (["<image>", *_TILES], "<image>")),
    **dict.fromkeys(
        QWEN,
        (
            ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
            "<|vision_start|><|image_pad|><|vision_end|>",
        ),
    ),
    "gemma3": (["<image_soft_token>", "<start_of_image>", "<end_of_image>"], "<start_of_image>"),
    "gemma4": (["<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>"], "<|image|>"),
    "mistral3": (["[IMG]"], "[IMG]"),
    "llama4": (["<|patch|>", "<|image_start|>", "<|image_end|>"], "<|patch|>"),
}
_TEMPLATE = tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}",
)

_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "patch_size": 4}
_QWEN_TOWER |= {"out_hidden_size": 32}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
_PARTIAL_MROPE = {
    "head_dim": 16,
    "rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5},
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN_IDS = {"vision_start_token_id": IMAGE + 1, "vision_end_token_id": IMAGE + 2, "video_token_id": IMAGE + 3}
_IDEFICS = ({"model_type": "llama"}, _TOWER | {"image_size": 16}, {"pad_token_id": tiny.PAD})
_MARKS = {"boi_token_index": IMAGE + 1, "eoi_token_index": IMAGE + 2}
# What the text model has on top of tiny.SIZES, the tower, and the wrapper's own settings. None leaves a size out.
_CONFIGS = {
    "idefics3": _IDEFICS,
    "smolvlm": _IDEFICS,
    "qwen2_vl": (_MROPE, {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}, _QWEN_IDS),
    "qwen2_5_vl": (_MROPE, _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}, _QWEN_IDS),
    "qwen3_vl": (_MROPE | {"num_hidden_layers": 3}, _DEEPSTACK, _QWEN_IDS),
    "qwen3_vl_moe": (_MROPE | _MOE | {"num_hidden_layers": 3}, _DEEPSTACK, _QWEN_IDS),
    "qwen3_5": (_PARTIAL_MROPE, _QWEN3_TOWER, _QWEN_IDS),
    "qwen3_5_moe": (
        _PARTIAL_MROPE | _MOE | {"shared_expert_intermediate_size": 16, "intermediate_size": None},
        _QWEN3_TOWER,
        _QWEN_IDS,
    ),
    "gemma3": (
        _WINDOWS | {"query_pre_attn_scalar": 4},
        _TOWER | {"image_size": 24, "vision_use_head": False},
        _MARKS | {"mm_tokens_per_image": 9},
    ),
    "gemma4": (
        _WINDOWS
        | {"global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": IMAGE + 5}
        | {"use_bidirectional_attention": "vision", "final_logit_softcapping": 2.0},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 64},
        {
            "boi_token_id": IMAGE + 1,
            "eoi_token_id": IMAGE + 2,
            "video_token_id": IMAGE + 3,
            "audio_token_id": IMAGE + 4,
        },
    ),
    "mistral3": ({"model_type": "mistral", "sliding_window": 5}, _TOWER | {"image_size": 16, "head_dim": 8}, {}),
    "llama4": (
        {"intermediate_size_mlp": 48, "num_local_experts": 4, "no_rope_layers": [1, 0], "attention_chunk_size": 5},
        _TOWER
        | {"image_size": 16, "intermediate_size": 64}
        | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        _MARKS,
    ),
}
_TILING = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 4 * 64, "longest_edge": 16 * 64}}
_PROCESSORS = {
    "idefics3": ("Idefics3", _TILING),
    "smolvlm": ("SmolVLM", _TILING),
    **dict.fromkeys(QWEN, ("Qwen2VL", _QWEN_PIXELS)),
    "gemma3": ("Gemma3", {"size": {"height": 24, "width": 24}}),
    # It would scale an image to about 70 tokens or more. Unscaled, an image needs sides that are multiples of 8.
    "gemma4": ("Gemma4", {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70, "do_resize": False}),
}


def make_tokenizer(architecture):
    tokens, written = _TOKENS[architecture]
    vocab = {token: index for index, token in enumerate([*tiny.VOCAB, *tokens])}
    if architecture.startswith("qwen3_5"):  # transformers loads these as byte-level tokenizers, whatever was saved.
        vocab = {{" ": "Ġ", "\n": "Ċ"}.get(token, token): index for token, index in vocab.items()}
    backend = Tokenizer(models.BPE(vocab, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", tiny.BOS)])
    backend.add_special_tokens([*tiny.SPECIAL, *tokens])
    names = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], tiny.SPECIAL, strict=False))
    if architecture.startswith("gemma"):
        names |= dict(zip(["image_token", "boi_token", "eoi_token"], tokens, strict=False))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_TEMPLATE.replace("IMAGE", written),
        extra_special_tokens=[*tiny.SPECIAL[4:], *tokens],
        **names,
    )


def save_model(folder, architecture="idefics3", seed=0, **text_config):
    """Save a checkpoint in the class in which the architecture is published. Returns its path."""
    torch.manual_seed(seed)
    tokenizer = make_tokenizer(architecture)
    text, tower, wrapper = _CONFIGS[architecture]
    text = tiny.SIZES | {"vocab_size": len(tokenizer)} | text | text_config
    image_key = "image_token_index" if architecture in ("gemma3", *TEXT_ONLY) else "image_token_id"
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config={key: value for key, value in text.items() if value is not None},
        vision_config=tower | {"initializer_range": 0.1},
        **wrapper | {image_key: IMAGE},
    )
    module = transformers.AutoModelForImageTextToText.from_config(config)
    for weight in module.parameters():
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if architecture in _PROCESSORS:
        name, settings = _PROCESSORS[architecture]
        getattr(transformers, f"{name}ImageProcessorPil")(**settings).save_pretrained(folder)
    return str(folder)


def load_model(path, **options):
    return transformers.AutoModelForImageTextToText.from_pretrained(path, **options).eval()


def pil_image(seed=0, size=(24, 16)):
    """Noise. With sides of 16 to 32 that are multiples of 8, it takes 4 to 20 tokens in every family."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def png(seed=0, size=(24, 16)):
    file = BytesIO()
    pil_image(seed, size).save(file, "PNG")
    return file.getvalue()


def image(seed=0, size=(24, 16)):
    return Image.of(png(seed, size))


def tokens_and_spans(tokenizer, processor, *pieces):
    """The ids and spans of pieces end to end, each a list of ids, a text or an `Image`."""
    tokens, spans = [], []
    for piece in pieces:
        text = processor.expansion(piece) if isinstance(piece, Image) else piece
        ids = tokenizer.encode(text, add_special_tokens=False) if isinstance(text, str) else list(text)
        if isinstance(piece, Image):
            places = len(tokens) + np.flatnonzero(np.equal(ids, processor.token_id))
            spans.append(ImageSpan(piece, int(places[0]), int(places[-1]) + 1))
        tokens += ids
    return tokens, spans


def own_inputs(path, tokens, images, **settings):
    """The arguments of the published class's forward for one sequence, by nothing but transformers' image processor.

    `images` are in their order in the sequence, as `Image`s or spans.
    """
    config = transformers.AutoConfig.from_pretrained(path)
    ids = torch.tensor(np.asarray(tokens), dtype=torch.int64)[None]
    inputs = {"input_ids": ids}
    if not images:
        return inputs
    pixels = [getattr(entry, "image", entry).open() for entry in images]
    processor = transformers.AutoImageProcessor.from_pretrained(path, **settings)
    inputs |= processor(pixels, return_tensors="pt")
    for name in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(name, None)
    if config.model_type not in ("idefics3", "smolvlm"):
        name = "token_type_ids" if config.model_type == "gemma3" else "mm_token_type_ids"
        inputs[name] = (ids == config.image_token_id).long()
    return inputs


def own_logprobs(model, experience, temperature=1.0):
    """The action tokens' log-probs by nothing but the forward of a `load_model`."""
    inputs = own_inputs(model.name_or_path, experience.tokens, experience.images)
    logprobs = (model(**inputs).logits[0, :-1] / temperature).log_softmax(-1)
    return logprobs.gather(-1, inputs["input_ids"][0, 1:, None])[:, 0][torch.tensor(experience.action_mask[1:])]
