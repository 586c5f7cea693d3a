"""What is saved loads in the class that the checkpoint was published in, and gives the trained model's logits."""

import dataclasses
import json
from pathlib import Path

import peft
import pytest
import tiny
import tiny_vision
import torch
import transformers
from safetensors.torch import load_file
from tiny import assert_close

from ding_llm import InputError
from ding_llm.data import collate
from ding_llm.model.families import SHARING_TYPES
from ding_llm.policies import LLMPolicy

TOKENS = torch.tensor([tiny.ids("1+2=abc")])
MULTIMODAL = [*tiny_vision.ARCHITECTURES, *tiny_vision.TEXT_ONLY]
QUICK = {"qwen3_5", "qwen3_vl_moe", "gemma3", "llama4", "lfm2", "qwen2_moe", "gpt_oss"}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@torch.no_grad()
@pytest.mark.parametrize("architecture", tiny.extended_but([*MULTIMODAL, *sorted(SHARING_TYPES)], QUICK))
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
            # transformers' default attention leaves out Gemma 2's cap.
            loaded, report = published.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
            assert not report["missing_keys"] and not report["unexpected_keys"]
            assert_close(loaded(input_ids=TOKENS).logits, expected)
            assert folder == "adapter" or config_of(folder)["architectures"] == [class_name]
            for file in Path(path).glob("*processor_config.json"):
                assert Path(folder, file.name).read_bytes() == file.read_bytes()
    assert not [name for name in policy.sampler_weights() if any(word in name for word in ("vis", "expert", "router"))]


def save_adapter(base, tokens=None, **settings):
    """An adapter as peft makes it, with embeddings that were trained too. Returns the model with it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    config = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM", "init_lora_weights": False} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    saves_base = "modules_to_save" not in settings
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if ("embed_tokens" in name or "lm_head" in name) and (weight.requires_grad or saves_base):
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained("start", save_embedding_layers=saves_base)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("tied", "tokens", "settings"),
    [
        (False, None, {}),
        (False, len(tiny.VOCAB) + 3, {}),
        (True, len(tiny.VOCAB) + 3, {"trainable_token_indices": [7, len(tiny.VOCAB)]}),
        (True, None, {"target_modules": ["q_proj", "embed_tokens"]}),
        (True, None, {"modules_to_save": ["lm_head"]}),
        (True, None, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_an_adapter_keeps_the_embeddings_that_it_carries(tied, tokens, settings, model_dir):
    base = model_dir(tie_word_embeddings=tied)
    start = save_adapter(base, tokens, **settings)
    policy = LLMPolicy(tiny.config("start", "train.lr=3e-2"))
    assert_close(policy.model(TOKENS).logits, start(TOKENS).logits)
    assert tiny.run_loop(policy.cfg, policy, lambda completions: list(range(len(completions))))[0]["logprob_gap"] < 1e-4
    expected = policy.model(TOKENS).logits
    assert not torch.allclose(expected, start(TOKENS).logits, atol=1e-3)

    policy.save_model("merged", merged=True)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("merged")(TOKENS).logits, expected)
    policy.save_model("adapter", merged=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(tokens, mean_resizing=False)
    assert_close(peft.PeftModel.from_pretrained(model, "adapter")(TOKENS).logits, expected)


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}])
def test_a_narrow_base_does_not_round_what_an_adapter_carries(settings, model_dir):
    save_adapter(model_dir(), **settings)
    LLMPolicy(tiny.config("start", "model.frozen_dtype=bfloat16")).save_model("saved")
    weights = [load_file(f"{folder}/adapter_model.safetensors") for folder in ("saved", "start")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_tokenizer_may_be_larger_than_the_model_until_such_a_token_is_met():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<cue>"])
    tokenizer.save_pretrained(tiny.save_model("model"))
    policy, rows = LLMPolicy(tiny.config("model")), tiny.experiences()
    assert policy.forward(collate(rows))["grad_norm"] > 0
    rows[0] = dataclasses.replace(rows[0], tokens=[*rows[0].tokens[:-1], len(tiny.VOCAB)])
    with pytest.raises(InputError, match=r"'<cue>'.*resize_token_embeddings"):
        policy.forward(collate(rows))


def test_a_saved_model_stops_on_the_token_that_its_template_ends_a_turn_with():
    template = tiny.TEMPLATE.replace("{{ eos_token }}", "<unk>")
    tiny.make_tokenizer(template).save_pretrained(tiny.save_model("model"))
    LLMPolicy(tiny.config("model")).save_model("saved")
    assert transformers.GenerationConfig.from_pretrained("saved").eos_token_id == [tiny.EOS, tiny.VOCAB.index("<unk>")]
