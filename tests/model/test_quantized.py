"""FP8 and MXFP4 checkpoints train and save as plain ones. Others are refused."""

import json
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_close
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from ding_llm import InputError
from ding_llm.data import collate
from ding_llm.model.source import ModelSource
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.model import RewardModel

TOKENS = torch.tensor([tiny.ids("1+2=abc")])
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_fp8(name, weight, scale_name="_scale_inv"):
    """The tensors that a checkpoint stores for a weight, and the values that they stand for."""
    if not name.endswith("_proj.weight"):
        return {name: weight}, weight
    scale = weight.abs().max() / 448
    stored = (weight / scale).to(torch.float8_e4m3fn)
    return {name: stored, name + scale_name: scale.reshape(1, 1)}, stored.float() * scale


def as_mxfp4(name, weight):
    if not name.endswith("_proj") or weight.ndim != 3:
        return {name: weight}, weight
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
    stored = {f"{name}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{name}_scales": scales}
    return stored, (FP4_VALUES[codes.long()] / 2**4).flatten(2).transpose(1, 2).contiguous()


def declare(folder, settings):
    config = Path(folder, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))


def quantize(save, pack, settings):
    """Saves one model twice: packed in `packed`, and with the same values in `plain`."""
    packed, plain = {}, {}
    for folder in ("packed", "plain"):
        save(folder)
    for name, weight in load_file("plain/model.safetensors").items():
        stored, plain[name] = pack(name, weight.clone())
        packed |= stored
    save_file(packed, "packed/model.safetensors", {"format": "pt"})
    save_file(plain, "plain/model.safetensors", {"format": "pt"})
    declare("packed", settings)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
@pytest.mark.parametrize(
    ("architecture", "pack", "settings"), [("qwen3_moe", as_fp8, FP8), ("gpt_oss", as_mxfp4, {"quant_method": "mxfp4"})]
)
def test_it_trains_and_saves_as_the_plain_model_does(architecture, pack, settings, lora):
    quantize(lambda folder: tiny.save_model(folder, architecture, intermediate_size=32), pack, settings)
    policies = {folder: LLMPolicy(tiny.config(folder, "train.lr=1e-2", *lora)) for folder in ("packed", "plain")}
    for folder, policy in policies.items():
        policy.forward(collate(tiny.experiences()))
        policy.save_model(f"saved-{folder}", merged=True)
    assert {weight.dtype for weight in policies["packed"].model.parameters()} == {torch.float32}
    torch.testing.assert_close(*(load_file(f"saved-{folder}/model.safetensors") for folder in policies))
    assert "quantization_config" not in Path("saved-packed/config.json").read_text()
    saved = AutoModelForCausalLM.from_pretrained("saved-packed")
    assert_close(saved(TOKENS).logits, policies["packed"].model(TOKENS).logits)


def test_a_frozen_base_is_unpacked_to_bf16_but_not_to_nf4():
    quantize(tiny.save_model, as_fp8, FP8)
    model = LLMPolicy(tiny.config("packed", "lora.rank=2", "model.frozen_dtype=bfloat16")).model
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert_close(model(TOKENS).logits, AutoModelForCausalLM.from_pretrained("plain")(TOKENS).logits, 0.02)
    with pytest.raises(InputError, match=r"fp8.*frozen_dtype=bfloat16"):
        LLMPolicy(tiny.config("packed", "lora.rank=2", "model.frozen_dtype=nf4")).state_dict()


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "compressed-tensors", "modelopt"])
def test_other_methods_are_refused_before_any_weight_is_read(method):
    declare(tiny.save_model("model"), {"quant_method": method})
    Path("model/model.safetensors").unlink()
    with pytest.raises(InputError, match=f"quantized with {method}.*Name the model that it was made from"):
        ModelSource("model")


@pytest.mark.parametrize("settings", [FP8, None])
def test_scales_that_loading_would_leave_out_are_refused(settings):
    quantize(tiny.save_model, lambda name, weight: as_fp8(name, weight, "_scale"), settings)
    with pytest.raises(InputError, match="weight_scale is not used"):
        ModelSource("packed").load_weights(torch.device("cpu"))


def in_blocks(side):
    """An `as_fp8` with a scale for each block, of which those at the edges may be smaller."""

    def pack(name, weight):
        if not name.endswith("_proj.weight"):
            return {name: weight}, weight
        rows, columns = weight.shape
        scales = (1 + torch.rand(-(-rows // side), -(-columns // side))) / 256
        spread = scales.repeat_interleave(side, 0).repeat_interleave(side, 1)[:rows, :columns]
        stored = (weight / spread).to(torch.float8_e4m3fn)
        return {name: stored, f"{name}_scale_inv": scales}, stored.float() * spread

    return pack


@pytest.mark.parametrize("side", [16, 64])
def test_whole_blocks_and_a_single_one_are_unpacked_exactly(side):
    quantize(tiny.save_model, in_blocks(side), FP8 | {"weight_block_size": [side, side]})
    packed, plain = (ModelSource(folder).load_weights(torch.device("cpu")) for folder in ("packed", "plain"))
    torch.testing.assert_close(packed.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("width", [48, 80], ids=["spread evenly", "no even spread"])
def test_a_matrix_that_ends_in_a_part_of_a_block_is_refused(width):
    save = partial(tiny.save_model, intermediate_size=width)
    quantize(save, in_blocks(32), FP8 | {"weight_block_size": [32, 32]})
    Path("packed/model.safetensors").rename("packed/shard.safetensors")
    index = {"weight_map": dict.fromkeys(load_file("packed/shard.safetensors"), "shard.safetensors"), "metadata": {}}
    Path("packed/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match=rf"blocks of 32, which do not divide the side {width} of .*mlp"):
        ModelSource("packed").load_weights(torch.device("cpu"))


def test_a_reward_model_is_unpacked_too(model_dir):
    classifier = AutoModelForSequenceClassification.from_pretrained(model_dir(), num_labels=1)

    def save(folder):
        classifier.save_pretrained(folder)
        tiny.make_tokenizer().save_pretrained(folder)

    quantize(save, as_fp8, FP8)
    assert RewardModel("packed")(["1+2"], ["3"]) == pytest.approx(RewardModel("plain")(["1+2"], ["3"]))
    declare("packed", {"quant_method": "unheard_of"})
    with pytest.raises(InputError, match="is not used"):
        RewardModel("packed")(["1+2"], ["3"])
