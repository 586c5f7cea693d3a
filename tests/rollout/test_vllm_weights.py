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
from ding_llm.model.source import model_source
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.engines import engine_name
from ding_llm.rollout.vllm.weights import ModelSender


@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "qwen3_5_moe", "gemma3", "llama4"])
def test_a_wrappers_text_model_is_sent_as_its_checkpoint_holds_it(architecture):
    policy, sent = LLMPolicy(tiny.config(tiny_vision.save_model("model", architecture))), {}

    def call(method, files):
        for file in files:
            sent.update({name: weight.clone() for name, weight in load_file(file).items()})

    sender = ModelSender(policy.models.source, [torch.device("cpu")])
    sender.send(SimpleNamespace(folder=".", call=call), policy.sampler_weights())
    stored = load_file("model/model.safetensors")
    expected = {name: weight for name, weight in stored.items() if not re.search("vision|visual|multi_modal", name)}
    torch.testing.assert_close(sent, expected, rtol=0, atol=0)
    assert not sender.sends_everything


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
    base = AutoModelForCausalLM.from_pretrained(model_dir())
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    adapted.save_pretrained("adapter", save_embedding_layers=True)
    assert_refused(r"also has .*(embed_tokens|lm_head)\.weight", "adapter")
