"""vLLM samples from the weights that the learner holds, or is refused."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import tiny
import tiny_vision
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.data import collate
from ding_llm.model.source import model_source
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.engines import engine_name
from ding_llm.rollout.vllm.adapter import AdapterSender
from ding_llm.rollout.vllm.weights import ModelSender

CPU = torch.device("cpu")


def sent(policy, weights, dtype=torch.float32, with_towers=False):
    """What reaches vLLM's workers in an update."""
    received = {}

    def call(*args):
        if "receive_layer" in args:
            file, size, layout = args[2:]
            packed = torch.from_file(file, size=size, dtype=torch.uint8).clone()
            assert received.keys().isdisjoint(name for name, *_ in layout)
            received.update({name: packed[place].view(kind).view(shape) for name, kind, shape, place in layout})
        return dtype

    sender = ModelSender(policy.models.source, SimpleNamespace(folder=Path(), call=call), CPU, with_towers)
    sender._is_checked = True  # That takes a real vLLM.
    sender.send(weights)
    return received


@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "qwen3_5_moe", "gemma3", "llama4"])
def test_a_wrapper_is_sent_as_its_checkpoint_holds_it_with_or_without_its_towers(architecture):
    policy = LLMPolicy(tiny.config(tiny_vision.save_model("model", architecture)))
    doubled = {name: 2 * weight for name, weight in policy.sampler_weights().items()}
    stored = load_file("model/model.safetensors")
    text = {name: 2 * weight for name, weight in stored.items() if not re.search("vision|visual|multi_modal", name)}
    torch.testing.assert_close(sent(policy, doubled), text, rtol=0, atol=0)
    torch.testing.assert_close(sent(policy, doubled, with_towers=True), stored | text, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["glm4_moe", "qwen3_next", "mamba"])
def test_buffers_are_sent_too_and_only_large_matrices_are_rounded(architecture, model_dir):
    policy = LLMPolicy(tiny.config(model_dir(architecture)))
    received = sent(policy, policy.sampler_weights(), torch.bfloat16)
    stored = load_file(Path(model_dir(architecture), "model.safetensors"))
    wide = [name for name in stored if re.search(r"bias$|A_log|\.D$|\.gate\.|norm", name)]
    expected = {name: weight if name in wide else weight.bfloat16() for name, weight in stored.items()}
    torch.testing.assert_close(received, expected, rtol=0, atol=0)


def test_weights_of_another_model_are_refused_before_any_is_sent(make_cfg):
    policy = LLMPolicy(make_cfg())
    weights = dict(policy.sampler_weights())
    for name in ("model.extra.weight", "lm_head.weight"):
        with pytest.raises(InputError, match=f"no weight {name} of the shape"):
            sent(policy, weights | {name: torch.ones(2, 2)})
    del weights["model.embed_tokens.weight"]
    with pytest.raises(InputError, match=r"missing, such as model\.embed_tokens"):
        sent(policy, weights)


def test_an_adapter_of_which_a_part_is_frozen_is_refused(make_cfg):
    policy = LLMPolicy(make_cfg("lora.rank=2"))
    sender = AdapterSender(policy.cfg, policy.models.source, None)
    with pytest.raises(InputError, match=r"differs in .*lora_A"):
        sender._gather({name: weight for name, weight in policy.sampler_weights().items() if "lora_A" not in name})


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.mlp.gate.e_score_correction_bias[1:2].add_(1e-6),
        lambda layer: layer.self_attn.q_proj.base_layer.weight.data.neg_(),
        lambda layer: layer.mlp.experts.down_proj.data.copy_(layer.mlp.experts.down_proj.flip(0)),
    ],
)
def test_an_edit_of_what_collectors_read_from_the_checkpoint_is_refused(edit, model_dir):
    policy = LLMPolicy(tiny.config(model_dir("glm4_moe"), "lora.rank=2", "distributed.collectors=1"))
    layer = policy.model.model.layers[1]
    policy.forward(collate(tiny.experiences()))
    assert policy.sampler_weights()
    edit(layer)
    with pytest.raises(InputError, match=r"layers\.1\..* does not train, and has been changed"):
        policy.sampler_weights()


def test_what_vllm_would_hold_differently_is_refused(model_dir):
    def assert_refused(words, *settings):
        cfg = tiny.config(*settings, "rollout.engine=vllm")
        with pytest.raises(InputError, match=words):
            engine_name(cfg, model_source(cfg), torch.device("cpu"))

    config = Path(tiny.save_model("packed"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "fp8"}}))
    assert_refused("quantized with fp8", "packed")
    assert_refused("experts transposed", tiny_vision.save_model("mixture", "qwen3_vl_moe"))
    assert_refused("vision tower", tiny_vision.save_model("wrapper"), "lora.rank=2", "model.train_vision=true")
    assert_refused("experts of a mixture", model_dir("qwen3_moe"), "lora.rank=2", "lora.target_modules=all-linear")
    assert_refused("kv_b_proj", model_dir("deepseek_v3"), "lora.rank=2")
    base = AutoModelForCausalLM.from_pretrained(model_dir())
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    assert_refused(r"also has .*(embed_tokens|lm_head)\.weight", "adapter")
