import pytest
import tiny
import torch
from tiny import assert_close, gradient_of

from ding_llm.policies import LLMPolicy
from ding_llm.recipes import train
from ding_llm.storage import load_state, save_state

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe", "gemma2"])
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-4), (True, 0.05)])
@pytest.mark.parametrize("fast", [True, False])
def test_gradient_and_samples_match_the_cpu(architecture, autocast, tolerance, fast, model_dir):
    path, batch = model_dir(architecture), tiny.experiences()
    policy = LLMPolicy(tiny.config(path, "model.device=auto", f"model.autocast={autocast}", f"model.fast_path={fast}"))
    assert_close(gradient_of(policy, batch)[0], gradient_of(LLMPolicy(tiny.config(path)), batch)[0], tolerance)
    assert {(each.device.type, each.dtype) for each in policy.model.parameters()} == {("cuda", torch.float32)}
    assert tiny.run_loop(policy.cfg, policy)[0]["logprob_gap"] < tolerance


def test_activation_checkpointing_changes_nothing(make_cfg):
    policies = [LLMPolicy(make_cfg("model.device=cuda", f"train.activation_checkpointing={on}")) for on in (0, 1)]
    assert_close(*(gradient_of(each, tiny.experiences())[0] for each in policies), 0.01)


@pytest.mark.parametrize("name", ["ppo", "clipv", "jsd", "mix_chord"])
def test_presets_with_helper_models_and_lora_run(name, make_cfg, model_dir):
    extra = {"jsd": [f"algorithm.teacher_path={model_dir(seed=1)}"], "mix_chord": ["data.expert_path=rows.jsonl"]}
    tiny.write_jsonl("rows.jsonl", tiny.rows())
    settings = [
        "lora.rank=4",
        "lora.save=merged",
        "algorithm.kl_coef=0.01",
        "train.minibatches=2",
        *extra.get(name, []),
    ]
    train(make_cfg("model.device=cuda", f"algorithm.name={name}", "data.path=rows.jsonl", *settings))
    assert all(
        each["logprob_gap"] < 0.05 and not each["nonfinite_steps"] for each in tiny.read_jsonl("run/metrics.jsonl")
    )


def test_reward_rises_and_the_state_loads_on_a_cpu(make_cfg):
    cfg = make_cfg("model.device=cuda", "train.lr=1e-2", "rollout.samples_per_prompt=8", "algorithm.kl_coef=0.001")
    policy = LLMPolicy(cfg)
    history = tiny.run_loop(cfg, policy, steps=25)
    assert history[-1]["reward"] > history[0]["reward"] + 0.5
    save_state(policy.state_dict(), "state")
    on_cpu = LLMPolicy(make_cfg())
    on_cpu.load_state_dict(load_state("state"))
    assert torch.equal(on_cpu.model.lm_head.weight, policy.model.lm_head.weight.cpu())
