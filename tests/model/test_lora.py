import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import assert_close, gradient_of, run_loop
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.cli import main
from ding_llm.data import Problem, collate
from ding_llm.model.source import ModelSource
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.vllm.weights import why_not_vllm

TOKENS = torch.tensor([tiny.ids("1+2=abc")])


def trained(cfg):
    policy = LLMPolicy(cfg)
    for _ in range(3):
        policy.forward(collate(tiny.experiences()))
    return policy


def test_reward_rises_with_one_copy_of_the_base_model_which_never_changes(make_cfg, monkeypatch):
    loads, load = [], ModelSource.load_weights
    monkeypatch.setattr(ModelSource, "load_weights", lambda *args: loads.append(1) or load(*args))
    cfg = make_cfg("lora.rank=8", "train.lr=1e-2", "rollout.samples_per_prompt=8", "algorithm.kl_coef=1e-4")
    policy = LLMPolicy(cfg)
    history = run_loop(cfg, policy, steps=25)
    assert (
        history[0]["reward"] < 0.1 < 0.4 < history[-1]["reward"] and max(step["logprob_gap"] for step in history) < 1e-4
    )
    assert history[0]["kl"] < 1e-10 < 0.1 < history[-1]["kl"] and loads == [1] and policy.models.policy.shares_prefixes
    row = tiny.experiences()[0]
    expected = tiny.own_logprobs(AutoModelForCausalLM.from_pretrained(cfg.model.path), row)
    assert_close(torch.tensor(policy.reference_logprobs([row])[0][row.action_mask]), expected)
    assert all("lora_" in name for name in policy.state_dict()["model"])


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe", "gpt2", "gpt_neox"])
def test_adapter_and_merged_model_load_in_transformers_and_gradients_agree(architecture, model_dir):
    cfg = tiny.config(model_dir(architecture), "lora.rank=4", "train.lr=1e-2", "train.activation_checkpointing=true")
    policy = trained(cfg)
    expected = policy.model(TOKENS).logits
    assert (expected - AutoModelForCausalLM.from_pretrained(cfg.model.path)(TOKENS).logits).abs().max() > 0.05
    for merged, file in ((False, "adapter_model.safetensors"), (True, "model.safetensors")):
        policy.save_model(str(merged), merged)
        assert [name for name in os.listdir(str(merged)) if name.endswith(".safetensors")] == [file]
        assert_close(AutoModelForCausalLM.from_pretrained(str(merged))(TOKENS).logits, expected)
    assert torch.equal(policy.model(TOKENS).logits, expected)
    plain = LLMPolicy(tiny.config("./False", "model.fast_path=false"))
    assert_close(gradient_of(policy, tiny.experiences())[0], gradient_of(plain, tiny.experiences())[0])


def test_reference_includes_the_adapter_that_rl_starts_from(model_dir):
    tiny.write_jsonl("data.jsonl", [{"prompt": row["prompt"], "response": "abab"} for row in tiny.rows()])
    settings = [
        "algorithm.name=sft",
        "lora.rank=4",
        "train.lr=1e-2",
        "train.steps=5",
        "data.path=data.jsonl",
        "out=sft",
    ]
    assert main(["train", f"model.path={model_dir()}", "model.device=cpu", *settings]) == 0
    config = open("sft/model/adapter_config.json").read()  # noqa: SIM115
    with open("sft/model/adapter_config.json", "w") as file:  # An adapter's dropout stays off.
        file.write(config.replace('"lora_dropout": 0.0', '"lora_dropout": 0.5'))
    cfg = tiny.config("sft/model", "algorithm.kl_coef=0.1", "train.lr=1e-2")
    policy, row = LLMPolicy(cfg), tiny.experiences()[0]
    first, second = run_loop(cfg, policy, steps=2)
    assert first["kl"] < 1e-10 and first["logprob_gap"] < 1e-5 and second["kl"] > 1e-4
    tuned, base = (
        tiny.own_logprobs(AutoModelForCausalLM.from_pretrained(folder), row) for folder in ("sft/model", model_dir())
    )
    assert_close(torch.tensor(policy.reference_logprobs([row])[0][row.action_mask]), tuned)
    assert (tuned - base).abs().max() > 0.05


def test_adapter_can_be_the_teacher(make_cfg):
    teacher = trained(make_cfg("lora.rank=4", "train.lr=1e-2"))
    teacher.save_model("teacher")
    student = LLMPolicy(make_cfg("algorithm.name=jsd", "algorithm.teacher_path=teacher"))
    assert_close(student.models.teacher.module(TOKENS).logits, teacher.model(TOKENS).logits)


def test_seed_decides_a_new_adapter(make_cfg):
    states = [
        LLMPolicy(make_cfg("lora.rank=2", "lora.target_modules=q_proj,v_proj", f"seed={seed}")).state_dict()["model"]
        for seed in (0, 0, 1)
    ]
    first, same, other = (torch.cat([tensor.flatten() for tensor in state.values()]) for state in states)
    assert len(states[0]) == 8 and torch.equal(first, same) and not torch.equal(first, other)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["lora.rank=4", "lora.target_modules=[nothing]"], "Check lora.target_modules"),
        (["model.path=adapter", "lora.rank=8"], "adapter of rank 4"),
        (["model.path=holed"], "missing adapter keys"),
    ],
)
def test_bad_adapter_is_refused(settings, words, make_cfg):
    LLMPolicy(make_cfg("lora.rank=4")).save_model("adapter")
    shutil.copytree("adapter", "holed")
    save_file(dict(list(load_file("adapter/adapter_model.safetensors").items())[1:]), "holed/adapter_model.safetensors")
    with pytest.raises(InputError, match=words):
        LLMPolicy(make_cfg(*settings)).rollout([Problem("a")])


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_adapter_on_a_tied_output_layer_merges_into_that_layer_alone(model_dir):
    policy = trained(
        tiny.config(
            model_dir(tie_word_embeddings=True), "lora.rank=4", "lora.target_modules=q_proj,lm_head", "train.lr=3e-2"
        )
    )
    policy.save_model("merged", merged=True)
    assert_close(AutoModelForCausalLM.from_pretrained("merged")(TOKENS).logits, policy.model(TOKENS).logits)


@pytest.mark.parametrize("init", ["pissa_niter_4", "lora_ga", "corda"])
def test_an_adapter_whose_base_cannot_be_rebuilt_is_refused(init, model_dir):
    tiny.save_adapter("adapter", model_dir())
    file = Path("adapter/adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"init_lora_weights": init}))
    with pytest.raises(InputError, match=f"init_lora_weights={init}.*path_initial_model_for_weight_conversion"):
        ModelSource("adapter")


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"layer_replication": [(0, 2), (1, 2)]}])
def test_vllm_is_ruled_out_for_an_adapter_that_changes_its_layers(settings, model_dir):
    tiny.save_adapter("plain", model_dir())
    tiny.save_adapter("adapter", model_dir(), **settings)
    assert why_not_vllm(tiny.config("plain"), ModelSource("plain")) is None
    assert "changes the layers" in why_not_vllm(tiny.config("adapter"), ModelSource("adapter"))


def test_an_adapter_that_changes_its_base_takes_no_nf4_base(model_dir):
    tiny.save_adapter("adapter", model_dir(), init_lora_weights="olora")
    with pytest.raises(InputError, match="cannot be held in nf4"):
        LLMPolicy(tiny.config("adapter", "model.frozen_dtype=nf4")).models.check()
