"""The correction for data from older weights."""

import numpy as np
import pytest
import tiny
import torch

from ding_llm.data import collate
from ding_llm.policies import LLMPolicy


def stale_rows(model):
    rows, rng = tiny.experiences(), np.random.default_rng(0)
    for row in rows:
        own = tiny.own_logprobs(model, row).detach().numpy()
        row.logprobs, row.versions = np.zeros(len(row.tokens), np.float32), np.where(row.action_mask, 0, -1)
        row.logprobs[row.action_mask] = own + rng.normal(0, 0.6, len(own))
    return rows


@pytest.mark.parametrize("budget", [10_000, 1])
def test_stale_tokens_weigh_learner_over_sampler_up_to_the_cap(make_cfg, budget):
    policy = LLMPolicy(make_cfg("distributed.max_staleness=2", f"train.tokens_per_microbatch={budget}"))
    policy.version, rows = 2, stale_rows(policy.model)
    logprob = torch.cat([tiny.own_logprobs(policy.model, row) for row in rows])
    sampler, advantages = (
        torch.tensor(np.concatenate([getattr(row, name)[row.action_mask] for row in rows]))
        for name in ("logprobs", "advantages")
    )
    ratio = (logprob.detach() - sampler).exp()
    loss = -(ratio.clamp(max=2) * advantages * logprob).mean()
    expected = torch.cat([parameter.flatten() for parameter in torch.autograd.grad(loss, policy.model.parameters())])
    gradient, metrics = tiny.gradient_of(policy, rows)
    tiny.assert_close(gradient, expected)
    assert metrics["importance/capped"] == pytest.approx((ratio > 2).float().mean().item()) != 0
    assert metrics["pg_clipfrac"] == 0


def test_later_updates_are_clipped_against_the_learner_before_the_batch(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.importance_correction=true", "train.epochs_per_batch=2", "train.lr=1e-1"))
    policy.version = 2
    first, second = policy.forward(collate(stale_rows(policy.model)))
    assert first["pg_clipfrac"] == 0 < second["pg_clipfrac"]
    assert first["importance/mean"] == second["importance/mean"]


def test_it_can_be_turned_off(make_cfg):
    policy = LLMPolicy(make_cfg("distributed.max_staleness=2", "algorithm.importance_correction=false"))
    policy.version = 2
    metrics = policy.forward(collate(stale_rows(policy.model)))
    assert "importance/mean" not in metrics and metrics["pg_clipfrac"] > 0


def test_an_advantage_function_gets_the_learners_log_probs_too(make_cfg, model_dir):
    """The teacher is the student, so there is nothing to learn, however stale the rows are."""
    distills = "algorithm.name=on_policy_distill", f"algorithm.teacher_path={model_dir()}"
    policy = LLMPolicy(make_cfg("distributed.max_staleness=2", *distills))
    policy.version, rows = 2, stale_rows(policy.model)
    for row in rows:
        row.advantages = None
    assert policy.forward(collate(rows))["grad_norm"] < 1e-4


def test_skipped_rows_do_not_dilute_the_metrics(make_cfg):
    policy = LLMPolicy(make_cfg("distributed.max_staleness=2"))
    policy.version, rows = 2, stale_rows(policy.model)
    for row in rows[3:]:
        row.advantages *= 0
    whole, part = (tiny.gradient_of(policy, batch)[1] for batch in (rows, rows[:3]))
    assert whole["skipped_rows"] == 3 and whole["importance/mean"] == pytest.approx(part["importance/mean"])
