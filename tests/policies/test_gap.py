"""A gap between sampler and learner is corrected by importance weights, or stops the run."""

import numpy as np
import pytest
import tiny
import torch

from ding_llm.data import collate
from ding_llm.errors import RunError
from ding_llm.policies import LLMPolicy
from ding_llm.policies.masked import masked_mean


def sampled_rows(policy, shift, lag=0):
    """As from an engine whose log-probs are off by `shift`, up and down in turn."""
    rows = tiny.experiences()
    for row in rows:
        own = tiny.own_logprobs(policy.model, row).detach().numpy()
        row.logprobs = np.zeros(len(row.tokens), np.float32)
        row.logprobs[row.action_mask] = own + shift * (-1) ** np.arange(len(own))
        row.versions = np.where(row.action_mask, policy.version - lag, -1)
    return rows


@pytest.mark.parametrize(
    "settings", ["", "train.tokens_per_microbatch=1", "algorithm.name=opmd algorithm.loss_args.tau=0"]
)
def test_a_moderate_gap_is_corrected_by_default(settings, make_cfg):
    policy = LLMPolicy(make_cfg(*settings.split()))
    rows = sampled_rows(policy, 0.2)
    logprob = torch.cat([tiny.own_logprobs(policy.model, row) for row in rows])
    sampler, advantages = (
        torch.tensor(np.concatenate([getattr(row, name)[row.action_mask] for row in rows]))
        for name in ("logprobs", "advantages")
    )
    loss = -((logprob.detach() - sampler).exp() * advantages * logprob).mean()
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, policy.model.parameters())])
    for _ in range(4):
        gradient, metrics = tiny.gradient_of(policy, rows)
    tiny.assert_close(gradient, expected)
    assert metrics["logprob_gap"] == pytest.approx(0.2, rel=1e-3)


def test_a_loss_that_weighs_by_itself_is_not_weighed_twice(make_cfg):
    def own(logprob, sampler_logprob, advantages, action_mask):
        return -masked_mean((logprob.detach() - sampler_logprob).exp() * advantages * logprob, action_mask)

    builtin = LLMPolicy(make_cfg())
    rows = sampled_rows(builtin, 0.2)
    tiny.assert_close(tiny.gradient_of(LLMPolicy(make_cfg(), own), rows)[0], tiny.gradient_of(builtin, rows)[0])


def by_reward(logprob, reward, action_mask):
    return -masked_mean((reward[:, None] + 1) * logprob, action_mask)


@pytest.mark.parametrize(
    ("shift", "lag", "settings", "loss"),
    [(1.0, 0, [], None), (1.0, 2, ["distributed.max_staleness=2"], None), (0.2, 0, [], by_reward)],
    ids=["large", "stale async steps", "moderate, where weights cannot correct it"],
)
def test_a_gap_that_lasts_stops_the_run_before_the_update(shift, lag, settings, loss, make_cfg):
    policy = LLMPolicy(make_cfg(*settings), loss)
    policy.version = 2
    for step_shift in (shift, shift, 0, shift, shift):
        policy.forward(collate(sampled_rows(policy, step_shift, lag)))
    before = policy.model.lm_head.weight.clone()
    with pytest.raises(RunError, match="3 batches in a row"):
        policy.forward(collate(sampled_rows(policy, shift, lag)))
    assert policy.version == 7 and torch.equal(policy.model.lm_head.weight, before)


def test_replayed_rows_may_be_far_off(make_cfg):
    policy = LLMPolicy(make_cfg())
    policy.version = 5
    gaps = [policy.forward(collate(sampled_rows(policy, 1.0, lag=5)))["logprob_gap"] for _ in range(4)]
    assert gaps == pytest.approx([1.0] * 4, rel=1e-3)


@pytest.mark.parametrize("epochs", [1, 2])
def test_fresh_rows_among_replayed_ones_are_weighed(epochs, make_cfg):
    policy = LLMPolicy(make_cfg(f"train.epochs_per_batch={epochs}", "train.lr=0"))
    policy.version = 5
    fresh, stale = sampled_rows(policy, 0.4), sampled_rows(policy, 0, lag=1)
    expected = tiny.gradient_of(policy, fresh[:3] + sampled_rows(policy, 0)[3:])[0]
    tiny.assert_close(tiny.gradient_of(policy, fresh[:3] + stale[3:])[0], expected)


def test_an_engine_in_bf16_does_not_stop_a_loss_that_no_weight_reaches(make_cfg):
    policy = LLMPolicy(make_cfg(), by_reward)
    for _ in range(4):
        policy.forward(collate(sampled_rows(policy, 0.03)))
    assert policy.version == 4
