"""On a real vLLM, models whose weights are stored, named or held in ways of their own follow training."""

# ruff: noqa: F811

import os
from functools import partial
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
import transformers
from forked_vllm import forked_vllm  # noqa: F401
from safetensors.torch import load_file, save_file
from test_vllm import LORA_TOLERANCE, assert_follows_training, make_policy  # noqa: F401
from test_vllm_images import FIRST, ROPE, SECOND, gap, needs_torchvision, problem, train

from ding_llm.model.weight_stream import LazyWeights, shapes_of

pytestmark = pytest.mark.vllm
IN_BF16 = "vllm.args={enable_prefix_caching: false, dtype: bfloat16}"  # A CPU runs a hybrid in no other way.
whole_and_lora = pytest.mark.parametrize("lora", [[], ["lora.rank=4"]], ids=["whole", "lora"])


def rewrite_checkpoint(path, change):
    file = Path(path, "model.safetensors")
    save_file(dict(change(name, weight.clone()) for name, weight in load_file(file).items()), file, {"format": "pt"})


def save_gemma3(tokens_per_image=1):
    """With the names of the published checkpoints, which transformers gives no model that it makes anew."""
    tokenizer = tiny_vision.make_tokenizer("gemma3")
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])  # vLLM looks these up.
    path = tiny_vision.save_model("model", "gemma3", head_dim=32, sliding_window=16, vocab_size=len(tokenizer))
    rewrite_checkpoint(path, lambda name, weight: (name.replace("vision_tower.", "vision_tower.vision_model."), weight))
    config = transformers.AutoConfig.from_pretrained(path, mm_tokens_per_image=tokens_per_image)
    config.save_pretrained(path)
    images = transformers.Gemma3ImageProcessorPil.from_pretrained(path)
    transformers.Gemma3Processor(images, tokenizer, tokenizer.chat_template, tokens_per_image).save_pretrained(path)
    return path


def save_qwen3_5(architecture="qwen3_5", **sizes):
    rope = ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
    sizes |= {"head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    return tiny_vision.save_model("model", architecture, rope_parameters=rope, **sizes)


def save_with_stored_head(scale):
    """The config ties the head. If the checkpoint has other values for it, neither side does."""
    path = tiny.save_model("model", head_dim=32, tie_word_embeddings=True)
    weights = {name: weight.clone() for name, weight in load_file(f"{path}/model.safetensors").items()}
    weights["lm_head.weight"] = scale * weights["model.embed_tokens.weight"]
    save_file(weights, f"{path}/model.safetensors", {"format": "pt"})
    return path


def text_model(architecture, **sizes):
    return partial(tiny.save_model, "model", architecture, **{"head_dim": 32} | sizes)


def wrapper(architecture, **sizes):
    return partial(tiny_vision.save_model, "model", architecture, head_dim=32, **sizes)


WIDE = {"moe_intermediate_size": 32}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
YARN = tiny.EXTRAS["gpt_oss"]["rope_parameters"] | {"beta_fast": 32.0, "beta_slow": 1.0}
TOWER = "data.image_key=image"
# How each checkpoint is made, and further settings.
CHECKPOINTS = {
    "stored_head": [partial(save_with_stored_head, 1)],
    "untied_head": [partial(save_with_stored_head, 2)],
    "glm4_moe": [text_model("glm4_moe", **WIDE)],
    "deepseek_v3": [text_model("deepseek_v3", topk_method="noaux_tc", **LATENT, **WIDE), IN_BF16],
    "mixtral": [text_model("mixtral", intermediate_size=32)],
    "ernie4_5_moe": [text_model("ernie4_5_moe", **WIDE)],
    "lfm2_moe": [text_model("lfm2_moe", num_attention_heads=1, num_key_value_heads=1, **WIDE), IN_BF16],
    "gpt_oss": [text_model("gpt_oss", intermediate_size=32, rope_parameters=YARN), IN_BF16],
    "qwen3_5_tower": [save_qwen3_5, IN_BF16, TOWER],
    "qwen3_5_moe": [partial(save_qwen3_5, "qwen3_5_moe", shared_expert_intermediate_size=32, **WIDE), IN_BF16],
    "gemma3": [save_gemma3],
    "gemma3_tower": [save_gemma3, TOWER],
    "gemma4": [wrapper("gemma4", global_head_dim=32)],
    "llama4": [wrapper("llama4", intermediate_size=32)],
    "mistral3": [wrapper("mistral3")],
}


@pytest.mark.extended
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@needs_torchvision
@pytest.mark.parametrize(
    ("checkpoint", "lora"),
    [pytest.param(name, [], id=f"{name}-whole") for name in CHECKPOINTS if name != "gpt_oss"]  # That is refused.
    + [pytest.param(name, ["lora.rank=4"], id=f"{name}-lora") for name in CHECKPOINTS],
)
def test_vllms_loader_takes_an_update_as_it_takes_the_checkpoint(checkpoint, lora, make_policy, monkeypatch):
    """This samples nothing, so it also serves for models and releases whose kernels are missing."""
    monkeypatch.setenv("TEST_UNADAPTED_EXPERTS", "1")
    monkeypatch.setenv("TEST_KEPT_PARAMETERS", "1")
    # The mode that a GPU gets by default.
    monkeypatch.setenv("VLLM_RELOAD_MODE", "layerwise" if os.environ.get("RELEASE", "").startswith("0.34") else "auto")
    save, *settings = CHECKPOINTS[checkpoint]
    if lora and checkpoint == "deepseek_v3":
        settings.append("lora.target_modules=q_a_proj,q_b_proj,kv_a_proj_with_mqa,o_proj")
    if lora and checkpoint == "untied_head":
        settings.append("lora.target_modules=embed_tokens,lm_head,k_proj")
    policy = make_policy(save(), *settings, *lora)
    checksums = partial(policy.engine._process.call, "on_workers", "compute_weight_checksums")
    loaded, weights = checksums(), policy.sampler_weights()

    def send(scale):
        def fetch(names, dtype):
            return [(scale * weights[name]).to(dtype) for name in names]

        policy.engine.update_weights(1, LazyWeights(shapes_of(weights), fetch, once=True))  # It checks the first.

    send(2)
    assert (checksums() == loaded) == bool(lora)
    send(1)
    assert checksums() == loaded


@needs_torchvision
@whole_and_lora
def test_qwen3_5_follows_training_in_bf16(lora, make_policy):
    policy = make_policy(save_qwen3_5(), IN_BF16, *lora, *["lora.alpha=24"] * len(lora))
    assert_follows_training(policy, tolerance=0.05, least_change=0.1)


@needs_torchvision
@pytest.mark.parametrize("trains", ["model.train_vision=false", "model.train_vision=true", "lora.rank=4"])
def test_gemma3_follows_training_with_its_tower(trains, make_policy):
    # Only on a GPU does vLLM let the tokens of an image see each other.
    policy = make_policy(save_gemma3(9 if torch.cuda.is_available() else 1), "data.image_key=image", trains)
    rows = policy.rollout([problem(FIRST), problem(SECOND, FIRST)])
    for _ in range(3):
        train(policy, rows)
        assert gap(rows, policy) > 0.01
        rows = policy.rollout([problem(FIRST), problem(SECOND, FIRST)])
        assert gap(rows, policy) < (LORA_TOLERANCE if "lora" in trains else 1e-4)


@whole_and_lora
def test_a_mixture_follows_training_with_the_bias_of_its_routers(lora, make_policy, monkeypatch):
    monkeypatch.setenv("TEST_UNADAPTED_EXPERTS", "1")
    path = tiny.save_model("model", "glm4_moe", head_dim=32, moe_intermediate_size=32)
    rewrite_checkpoint(path, lambda name, weight: (name, weight.normal_() if "correction_bias" in name else weight))
    assert_follows_training(make_policy(path, *lora), tolerance=LORA_TOLERANCE if lora else 1e-3)
