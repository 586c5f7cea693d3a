import psutil
import pytest
import tiny
import torch
from tiny import assert_close, gradient_of

from ding_llm.data import collate
from ding_llm.policies import LLMPolicy
from ding_llm.recipes import train
from ding_llm.storage import gathered, load_state, save_state

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe", "gemma2", "gemma4_text", "gpt_oss", "cohere"])
@pytest.mark.parametrize(("autocast", "tolerance"), [(False, 1e-4), (True, 0.05)])
@pytest.mark.parametrize("fast", [True, False])
def test_gradient_and_samples_match_the_cpu(architecture, autocast, tolerance, fast, model_dir):
    path, batch = model_dir(architecture), tiny.experiences()
    policy = LLMPolicy(tiny.config(path, "model.device=auto", f"model.autocast={autocast}", f"model.fast_path={fast}"))
    assert_close(gradient_of(policy, batch)[0], gradient_of(LLMPolicy(tiny.config(path)), batch)[0], tolerance)
    assert {(weight.device.type, weight.dtype) for weight in policy.model.parameters()} == {("cuda", torch.float32)}
    assert tiny.run_loop(policy.cfg, policy)[0]["logprob_gap"] < tolerance


def test_activation_checkpointing_changes_nothing(make_cfg):
    policies = [LLMPolicy(make_cfg("model.device=cuda", f"train.activation_checkpointing={on}")) for on in (0, 1)]
    assert_close(*(gradient_of(side, tiny.experiences())[0] for side in policies), 0.01)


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
        step["logprob_gap"] < 0.05 and not step["nonfinite_steps"] for step in tiny.read_jsonl("run/metrics.jsonl")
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


@pytest.fixture(params=["gloo", "nccl"])
def two_ranks(request):
    """Settings for two ranks that share a GPU, or that have one each."""
    if request.param == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    share = 1 if request.param == "nccl" else 0.25
    return request.param, ["model.device=cuda", "distributed.learners=2", f"distributed.gpus_per_learner={share}"]


def first_moments(policy):
    return torch.cat(
        [moment["exp_avg"].flatten().cpu() for moment in gathered(policy.state_dict())["optimizer"]["moments"].values()]
    )


def test_sharded_gradient_samples_and_state_match_the_cpu(two_ranks, model_dir):
    (backend, settings), batch, policies = two_ranks, collate(tiny.experiences()), []
    common = model_dir("qwen3"), "train.tokens_per_microbatch=24", "algorithm.kl_coef=0.01"
    try:
        for autocast, tolerance, extra in ((False, 1e-4, []), (True, 0.05, []), (True, 0.05, ["lora.rank=4"])):
            on_cpu = LLMPolicy(tiny.config(*common, *extra))
            policies.append(policy := LLMPolicy(tiny.config(*common, *extra, *settings, f"model.autocast={autocast}")))
            on_cpu.forward(batch)
            policy.forward(batch)
            assert torch.distributed.get_backend() == backend
            assert policy.gpu_parts["tree attention"] == policy.gpu_parts["compilation"] == "on"
            assert_close(first_moments(policy), first_moments(on_cpu), tolerance)
            assert tiny.run_loop(policy.cfg, policy)[0]["logprob_gap"] < tolerance
            save_state(policy.state_dict(), "state")
            on_cpu.load_state_dict(load_state("state"))
            policy.load_state_dict(on_cpu.state_dict())
            assert torch.equal(first_moments(policy), first_moments(on_cpu))
            assert torch.equal(policy.model.lm_head.weight.cpu(), on_cpu.model.lm_head.weight)
    finally:
        for policy in policies:
            policy.close()


def test_dead_rank_on_a_gpu_is_named(two_ranks, make_cfg):
    def fatal(logprob):
        for child in psutil.Process().children(recursive=True):
            if child.name().startswith("ray::Rank"):
                child.kill()
        return logprob.sum()

    with pytest.raises(RuntimeError, match="Rank 1 of the learner died"):
        LLMPolicy(make_cfg(*two_ranks[1]), fatal).forward(collate(tiny.experiences()))
    assert not torch.distributed.is_initialized()
