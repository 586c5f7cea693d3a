"""Gradients that are not finite, and memory that runs out."""

import pytest
import tiny
import torch

from ding_llm.data import collate
from ding_llm.policies import LLMPolicy


def weights(policy):
    return torch.cat([parameter.flatten() for parameter in policy.sampler_weights().values()])


def with_advantage(value):
    rows = tiny.experiences()
    rows[0].advantages[-1] = value
    return collate(rows)


def test_only_steps_in_a_row_stop_the_run(make_cfg):
    policy, bad = LLMPolicy(make_cfg("train.max_nonfinite_steps=3", "train.lr=1e-2")), with_advantage(float("inf"))
    counts = [policy.forward(batch)["nonfinite_steps"] for batch in (bad, bad, with_advantage(1), bad, bad)]
    before = weights(policy)
    with pytest.raises(FloatingPointError, match=r"3 updates in a row.*`advantages` is not finite"):
        policy.forward(bad)
    assert counts == [1, 2, 2, 3, 4] and weights(policy).equal(before)


@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda logprob: (logprob.sum() / 0, {}), "The loss is -inf"),
        (lambda logprob: ((logprob - logprob.detach()).sum().sqrt(), {}), "its gradient is not"),
        (lambda logprob: (logprob.sum() * 1e30, {}), "the backward pass overflows"),
    ],
)
def test_the_cause_is_named(make_cfg, loss, cause):
    with pytest.raises(FloatingPointError, match=cause):
        LLMPolicy(make_cfg("train.max_nonfinite_steps=1"), loss).forward(with_advantage(1))


def limit_memory(model, tokens, after=0):
    """From its `after`-th pass on, one with more tokens asks the real allocator for more than there is."""

    def hook(module, inputs):
        passes.append(inputs[0].numel())
        if len(passes) > after and passes[-1] > tokens:
            torch.empty(2**60, dtype=torch.uint8)

    passes = []
    model.get_input_embeddings().register_forward_pre_hook(hook)


@pytest.mark.parametrize("after", [0, 1])
def test_running_out_of_memory_costs_only_a_smaller_budget(make_cfg, after, caplog):
    rows = tiny.experiences((9, 12, 11, 14, 10, 13))
    expected, _ = tiny.gradient_of(LLMPolicy(make_cfg()), rows)
    policy = LLMPolicy(make_cfg("train.tokens_per_microbatch=50"))
    limit_memory(policy.model, 30, after)  # With `after`, part of the gradient is already there.
    gradient, metrics = tiny.gradient_of(policy, rows)
    tiny.assert_close(gradient, expected)
    assert metrics["memory_retries"] == 1 and "train.tokens_per_microbatch=25" in caplog.text
    assert policy.forward(collate(rows))["memory_retries"] == 1
    assert (policy.cfg.train.tokens_per_microbatch, policy.models.sizes.tokens_per_microbatch) == (50, 25)


def test_a_halved_budget_is_resumed_and_yields_to_one_that_the_user_sets(make_cfg):
    batch = collate(tiny.experiences((9, 12, 11, 14, 10, 13)))
    policy, resumed = LLMPolicy(make_cfg()), LLMPolicy(make_cfg())
    limit_memory(policy.model, 30)
    microbatches = policy.forward(batch)["microbatches"]
    assert microbatches > 1 and policy.cfg == resumed.cfg
    resumed.load_state_dict(policy.state_dict())
    assert resumed.forward(batch)["microbatches"] == microbatches
    resumed.cfg.train.tokens_per_microbatch = 1000
    assert resumed.forward(batch)["microbatches"] == 1


def test_the_reference_and_the_critic_are_retried_too(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.name=ppo", "algorithm.kl_coef=0.1"))
    limit_memory(policy.models._reference.module, 40)
    limit_memory(policy.models.critic._model.module, 25, after=4)
    (metrics,) = tiny.run_loop(policy.cfg, policy)
    assert metrics["memory_retries"] >= 2 and metrics["critic/grad_norm"] > 0


def test_a_row_that_never_fits_raises(make_cfg):
    policy = LLMPolicy(make_cfg())
    limit_memory(policy.model, 5)
    with pytest.raises(RuntimeError, match="allocate"):
        policy.forward(with_advantage(1))
    assert policy.cfg.train.tokens_per_microbatch is None and policy.version == 0
    assert policy.models.sizes.tokens_per_microbatch == LLMPolicy(make_cfg()).models.sizes.tokens_per_microbatch


@pytest.mark.parametrize("setting", ["null", "false"])
def test_checkpointing_is_the_last_resort_unless_it_is_ruled_out(setting, make_cfg, caplog):
    def hook(module, inputs):
        if not policy.models.policy.mode.checkpointed:
            torch.empty(2**60, dtype=torch.uint8)

    expected, _ = tiny.gradient_of(LLMPolicy(make_cfg()), tiny.experiences())
    policy = LLMPolicy(make_cfg(f"train.activation_checkpointing={setting}"))
    policy.model.get_input_embeddings().register_forward_pre_hook(hook)
    if setting == "false":
        with pytest.raises(RuntimeError, match="allocate"):
            policy.forward(collate(tiny.experiences()))
    else:
        tiny.assert_close(tiny.gradient_of(policy, tiny.experiences())[0], expected)
        assert "with activation checkpointing" in caplog.text
        assert policy.state_dict()["sizes"]["activation_checkpointing"]
