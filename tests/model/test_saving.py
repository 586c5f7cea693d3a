"""What is saved loads in the class that the checkpoint was published in, and gives the trained model's logits."""

import json
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch
import transformers
from tiny import assert_close

from ding_llm.data import collate
from ding_llm.model.families import SHARING_TYPES
from ding_llm.policies import LLMPolicy

TOKENS = torch.tensor([tiny.ids("1+2=abc")])
MULTIMODAL = [*tiny_vision.ARCHITECTURES, *tiny_vision.TEXT_ONLY]
QUICK = {"qwen3_5", "gemma3", "llama4", "lfm2", "qwen2_moe"}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@torch.no_grad()
@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in [*MULTIMODAL, *sorted(SHARING_TYPES)]
    ],
)
def test_whole_model_adapter_and_merged_model_load_in_the_published_class(architecture):
    path = (tiny_vision if architecture in MULTIMODAL else tiny).save_model("model", architecture)
    (class_name,) = config_of(path)["architectures"]
    published = getattr(transformers, class_name)
    untrained = published.from_pretrained(path)
    for settings, saves in (([], {"whole": False}), (["lora.rank=2"], {"adapter": False, "merged": True})):
        policy = LLMPolicy(tiny.config(path, "train.lr=3e-2", *settings))
        with torch.enable_grad():
            policy.forward(collate(tiny.experiences((3, 5, 2))))
        expected = policy.model(input_ids=TOKENS).logits
        assert (expected - untrained(input_ids=TOKENS).logits).abs().max() > 0.01
        for folder, merged in saves.items():
            policy.save_model(folder, merged)
            loaded, report = published.from_pretrained(folder, output_loading_info=True)
            assert not report["missing_keys"] and not report["unexpected_keys"]
            assert_close(loaded(input_ids=TOKENS).logits, expected)
            assert folder == "adapter" or config_of(folder)["architectures"] == [class_name]
            for file in Path(path).glob("*processor_config.json"):
                assert Path(folder, file.name).read_bytes() == file.read_bytes()
    assert not [name for name in policy.sampler_weights() if any(word in name for word in ("vis", "expert", "router"))]
