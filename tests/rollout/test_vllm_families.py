"""On a real vLLM, models whose weights are stored, named or held in ways of their own follow training."""

from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
import transformers
from forked_vllm import forked_vllm  # noqa: F401
from safetensors.torch import load_file, save_file
from test_vllm import LORA_TOLERANCE, assert_follows_training, make_policy, sample  # noqa: F401
from test_vllm_images import FIRST, ROPE, SECOND, gap, needs_torchvision, problem, train

pytestmark = pytest.mark.vllm
whole_and_lora = pytest.mark.parametrize("lora", [[], ["lora.rank=4"]], ids=["whole", "lora"])


def rewrite_checkpoint(path, change):
    file = Path(path, "model.safetensors")
    save_file(dict(change(name, weight.clone()) for name, weight in load_file(file).items()), file, {"format": "pt"})


def save_gemma3(tokens_per_image):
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


@needs_torchvision
@whole_and_lora
def test_qwen3_5_follows_training_in_bf16(lora, make_policy):
    rope = ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
    sizes = {"head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    path = tiny_vision.save_model("model", "qwen3_5", rope_parameters=rope, **sizes)
    on_any_device = "vllm.args={enable_prefix_caching: false, dtype: bfloat16}"
    policy = make_policy(path, on_any_device, *lora, *["lora.alpha=24"] * len(lora))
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
