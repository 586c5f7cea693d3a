"""Multimodal checkpoints load whole, and their towers stay frozen unless they are asked to train."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import tiny_vision
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import assert_close

from ding_llm import InputError
from ding_llm.data import Experience, collate
from ding_llm.model.image_processor import image_processor
from ding_llm.model.source import ModelSource
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.model import RewardModel

TOKENS = torch.tensor([tiny.ids("1+2=abc")])


@pytest.fixture(scope="module")
def vision_dir(tmp_path_factory):
    return cache(lambda architecture: tiny_vision.save_model(tmp_path_factory.mktemp("model"), architecture))


def policy_of(path, *overrides):
    return LLMPolicy(tiny.config(path, "train.lr=1e-2", *overrides))


def row_with_image(policy):
    processor = image_processor(policy.models.source, policy.cfg)
    tokens, spans = tiny_vision.tokens_and_spans(policy.tokenizer, processor, "12", tiny_vision.image(), "=abc")
    mask = np.arange(len(tokens)) >= len(tokens) - 3
    return Experience(tokens, mask, reward=0.0, advantages=mask * 1.0, images=spans)


def tower_of(weights):
    return {name: weight.clone() for name, weight in weights.items() if "visual" in name}


def test_a_frozen_tower_has_no_optimizer_state_is_not_sent_and_is_saved_as_it_was(vision_dir):
    path = vision_dir("qwen2_5_vl")
    policy = policy_of(path, "train.weight_decay=0.1")
    policy.forward(collate([row_with_image(policy)]))
    sent = policy.sampler_weights()
    assert set(sent) == {name for name, _ in policy.model.named_parameters() if "visual" not in name}
    assert len(policy.state_dict()["optimizer"]["moments"]) == len(sent)
    policy.save_model("saved")
    saved, published = (load_file(Path(folder, "model.safetensors")) for folder in ("saved", path))
    assert saved.keys() == published.keys() and tower_of(saved)
    torch.testing.assert_close(tower_of(saved), tower_of(published), rtol=0, atol=0)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
def test_a_tower_that_trains_learns_from_images_alone(lora, vision_dir):
    policy = policy_of(vision_dir("qwen3_5"), "model.train_vision=true", *lora)
    row, start = row_with_image(policy), tower_of(policy.sampler_weights())
    policy.forward(collate(tiny.experiences()))
    torch.testing.assert_close(tower_of(policy.sampler_weights()), start, rtol=0, atol=0)
    policy.forward(collate([row]))
    assert any(not torch.equal(weight, start[name]) for name, weight in tower_of(policy.sampler_weights()).items())
    policy.save_model("saved", merged=True)
    assert_close(
        tiny_vision.own_logprobs(tiny_vision.load_model("saved"), row), tiny_vision.own_logprobs(policy.model, row)
    )


def test_train_vision_is_refused_where_it_would_train_nothing(vision_dir, model_dir):
    with pytest.raises(InputError, match="no vision tower"):
        policy_of(model_dir(), "model.train_vision=true").state_dict()
    with pytest.raises(InputError, match="No weight of a vision tower"):
        policy_of(
            vision_dir("qwen3_5"), "model.train_vision=true", "lora.rank=2", "lora.target_modules=q_proj"
        ).state_dict()


def test_named_targets_leave_out_layers_of_that_name_in_the_tower(vision_dir):
    policy = policy_of(vision_dir("gemma4"), "lora.rank=2", "lora.target_modules=q_proj")
    adapted = [name for name, _ in policy.model.named_parameters() if "lora_" in name]
    assert len(adapted) == 4 and all("language_model" in name for name in adapted)


@pytest.mark.parametrize(("architecture", "dtype"), [("qwen3_5", "nf4"), ("gemma4", "bfloat16")])
def test_narrow_policy_critic_and_teacher_read_images_and_resume(architecture, dtype, vision_dir):
    path = vision_dir(architecture)
    settings = "algorithm.name=ppo", "lora.rank=2", f"model.frozen_dtype={dtype}", f"algorithm.teacher_path={path}"
    policy, resumed = policy_of(path, *settings), policy_of(path, *settings)
    row = row_with_image(policy)
    row.reward, row.advantages = 1.0, None
    assert policy.forward(collate([row]))["critic/grad_norm"] > 0
    towers = [weight for name, weight in policy.model.named_parameters() if "vis" in name]
    assert {weight.dtype for weight in towers} == {torch.float32}
    assert policy.model.get_input_embeddings().weight.dtype == torch.bfloat16 and policy.models.teacher.vision
    resumed.load_state_dict(policy.state_dict())
    for learner in (policy, resumed):
        learner.forward(collate([row]))
    torch.testing.assert_close(resumed.sampler_weights(), policy.sampler_weights(), rtol=0, atol=0)


def test_llama_4s_routers_are_never_adapted(vision_dir):
    policy = policy_of(vision_dir("llama4"), "lora.rank=2", "lora.target_modules=all-linear")
    assert policy.sampler_weights() and not [name for name in policy.sampler_weights() if "router" in name]
    with pytest.raises(InputError, match="cannot adapt this model's routers"):
        policy_of(vision_dir("llama4"), "lora.rank=2", "lora.target_modules=router").state_dict()


def test_llama_4_keeps_its_experts_narrow_and_has_a_critic(vision_dir):
    policy = policy_of(vision_dir("llama4"), "algorithm.name=ppo", "lora.rank=2", "model.frozen_dtype=bfloat16")
    assert tiny.run_loop(policy.cfg, policy, lambda completions: [1.0] * len(completions))[0]["critic/grad_norm"] > 0
    assert policy.models.policy.precision == torch.bfloat16
    expected = tiny_vision.load_model(vision_dir("llama4"))(input_ids=TOKENS).logits
    assert_close(policy.model(input_ids=TOKENS).logits, expected, 0.05)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
def test_a_checkpoint_of_the_text_model_alone_resumes_in_the_wrapper(lora, vision_dir):
    path = vision_dir("qwen3_5")
    transformers.AutoModelForCausalLM.from_pretrained(path).save_pretrained("text")
    tiny_vision.make_tokenizer("qwen3_5").save_pretrained("text")
    text, wrapper = (policy_of(folder, "algorithm.name=ppo", *lora) for folder in ("text", path))
    rows = tiny.experiences((3, 5, 2))
    for row in rows:
        row.reward, row.advantages = 1.0, None
    text.forward(collate(rows))
    wrapper.load_state_dict(text.state_dict())
    assert wrapper.forward(collate(rows))["critic/grad_norm"] == pytest.approx(
        text.forward(collate(rows))["critic/grad_norm"]
    )
    assert_close(wrapper.model(input_ids=TOKENS).logits, text.model(TOKENS).logits)


@pytest.mark.parametrize("architecture", ["qwen3_5", "llama4"])
def test_an_adapter_of_the_text_model_alone_goes_on_training_in_the_wrapper(architecture, vision_dir):
    base = transformers.AutoModelForCausalLM.from_pretrained(vision_dir(architecture))
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    adapted.peft_config["default"].base_model_name_or_path = vision_dir(architecture)
    adapted.save_pretrained("adapter")
    policy = policy_of("adapter")
    assert_close(policy.model(input_ids=TOKENS).logits, adapted(input_ids=TOKENS).logits)
    policy.save_model("merged", merged=True)
    assert_close(tiny_vision.load_model("merged")(input_ids=TOKENS).logits, adapted(input_ids=TOKENS).logits)


def test_the_processors_chat_template_is_used_and_saved():
    path = tiny_vision.save_model("model", "gemma3")
    template = Path(path, "chat_template.jinja").read_text()
    Path(path, "chat_template.jinja").unlink()
    Path(path, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    policy = policy_of(path)
    assert policy.tokenizer.chat_template == template and policy.models.source.takes_images
    policy.save_model("saved")
    assert transformers.AutoProcessor.from_pretrained("saved").chat_template == template


def test_a_wrappers_config_may_name_its_text_model_alone():
    path = tiny_vision.save_model("model", "qwen3_5")
    config = json.loads(Path(path, "config.json").read_text()) | {"architectures": ["Qwen3_5ForCausalLM"]}
    Path(path, "config.json").write_text(json.dumps(config))
    weights = load_file("model/model.safetensors")
    save_file({name: weights[name].clone() for name in weights.keys() - tower_of(weights)}, "model/model.safetensors")
    policy = policy_of(path)
    assert type(policy.model).__name__ == "Qwen3_5ForCausalLM" and not policy.models.source.takes_images


def test_a_model_that_needs_an_image_in_every_sequence_is_refused():
    transformers.BlipConfig().save_pretrained("blip")
    with pytest.raises(InputError, match="must name a causal LM"):
        ModelSource("blip")


def test_a_reward_model_refuses_a_prompt_with_an_image_unless_it_reads_only_the_reply(model_dir):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model_dir(), num_labels=1)
    prompt = [{"role": "user", "content": [{"type": "image", "image": tiny_vision.image()}]}]
    with pytest.raises(InputError, match="reads only text"):
        RewardModel(classifier)([prompt], ["3"])
    of_reply = RewardModel(classifier, with_prompt=False)
    assert of_reply([prompt], ["3"]) == of_reply(["1+2"], ["3"])
