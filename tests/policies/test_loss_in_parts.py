"""What the loss costs grows no faster than the batch, and the gradient stays that of the whole batch."""

import numpy as np
import pytest
import tiny
import torch
from tiny import assert_close, gradient_of

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.data import Experience, collate
from ding_llm.policies import LLMPolicy
from ding_llm.policies.kl import KL_FN, K2Fn
from ding_llm.policies.learner import critic, objective
from ding_llm.policies.learner.joined_rows import JoinedRows
from ding_llm.policies.learner.loss_in_parts import LossInParts
from ding_llm.policies.learner.microbatch import Microbatch
from ding_llm.policies.losses import POLICY_LOSS_FN, PPOPolicyLossFn, masked_mean
from ding_llm.policies.masked import AGG_MODES

ROWS, WIDTH = 12, 6


def random_batch(split):
    """Stale rows, one of them empty and four from an expert. If `split`, every third row is continued."""
    torch.manual_seed(0)
    rows = torch.arange(ROWS)
    mask = (torch.rand(ROWS, WIDTH) < 0.7) & (rows != 5)[:, None]
    logprob = -0.5 - torch.rand(ROWS, WIDTH)
    names = ("old_logprob", "sampler_logprob", "ref_logprob")
    return {name: (logprob + 0.2 * torch.randn(ROWS, WIDTH)) * mask for name in names} | {
        "logprob": logprob * mask,
        "entropy": torch.rand(ROWS, WIDTH) * mask,
        "advantages": torch.randn(ROWS, WIDTH) * mask,
        "action_mask": mask.float(),
        "tokens": torch.zeros(ROWS, WIDTH + 1, dtype=torch.int64),
        "start": torch.ones_like(rows),
        "step": torch.ones_like(rows),
        "expert_mask": rows >= 8,
        "continued": (rows % 3 == 0) & split,
    }


@pytest.mark.parametrize("name", list(POLICY_LOSS_FN))
def test_parts_have_the_whole_batchs_gradient_in_every_mode(name):
    cfg = load_config({"algorithm": {"kl_coef": 0.2, "entropy_coef": 0.1, "kl_estimator": "corrected_k3"}})
    has_modes = "loss_agg_mode" in POLICY_LOSS_FN.get(name).default_args()
    variants = [{"loss_agg_mode": mode} for mode in AGG_MODES] if has_modes else [{}]
    if "mix" in name:
        variants.append({"grpo_loss_agg_mode": "seq-mean-token-mean", "sft_loss_agg_mode": "token-mean"})
    for args in variants:
        whole = objective.Objective(cfg, POLICY_LOSS_FN.build(name, args))
        for split in (False, True):
            batch = random_batch(split)
            leaves = logprob, entropy = batch.pop("logprob").requires_grad_(), batch.pop("entropy").requires_grad_()
            episodes = JoinedRows(batch)
            joined = episodes.join_batch(batch)
            loss, _ = whole(joined, episodes.join(logprob), episodes.join(entropy), joined["action_mask"])
            expected = torch.stack(torch.autograd.grad(loss, leaves))

            in_parts = LossInParts(whole, joined, episodes, logprob.detach())
            for rows in ([9, 0, 4], [1, 2], [11, 10], [3, 8, 6, 7]):
                cells = np.array(
                    [(row, column) for row in rows for column in np.flatnonzero(batch["action_mask"][row])]
                )
                index = tuple(torch.from_numpy(cells.T))
                in_parts(Microbatch([], index, cells.T), logprob[index], entropy[index]).backward()
            torch.testing.assert_close(torch.stack([logprob.grad, entropy.grad]), expected, rtol=1e-5, atol=1e-8)


def make_rows(count, split=False):
    rows = tiny.experiences((20,) * count, group_size=4)
    for index, row in enumerate(rows):
        row.episode, row.continued = index // 2, split and index % 2 == 0
        row.reward, row.extras = float(index), {"expert_mask": row.group == 1, "ref_logprob": row.action_mask * -3.0}
    return rows


@pytest.fixture
def elements(monkeypatch):
    """The size of the tensor that each call of the policy's or the critic's loss is given."""
    sizes, call_loss, value_loss = [], objective.call_loss, critic.value_loss

    def policy_spy(loss, inputs, batch):
        sizes.append(batch["logprob"].numel())
        return call_loss(loss, inputs, batch)

    def critic_spy(values, *args):
        sizes.append(values.numel())
        return value_loss(values, *args)

    monkeypatch.setattr(objective, "call_loss", policy_spy)
    monkeypatch.setattr(critic, "value_loss", critic_spy)
    return sizes


def passes_of(policy):
    """A list that notes, for each later pass through the model, whether it has a gradient."""
    with_grad = []
    policy.models.learner  # noqa: B018  The check at start-up makes passes too.
    policy.model.get_input_embeddings().register_forward_hook(lambda *args: with_grad.append(torch.is_grad_enabled()))
    return with_grad


# Each element is seen once by its micro-batch and once with the whole batch, for the policy and for a critic.
# Rows without advantage add one call. Split episodes add three, and each is seen by two micro-batches.
@pytest.mark.parametrize(
    ("name", "split", "times"),
    [("grpo", False, 2), ("dpo", False, 2), ("mix", False, 3), ("ppo", False, 4), ("grpo", True, 6.2)],
)
def test_a_built_in_loss_sees_each_element_a_few_times_and_takes_no_extra_pass(name, split, times, make_cfg, elements):
    settings = "algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.1", "train.tokens_per_microbatch=1"
    policy, rows = LLMPolicy(make_cfg(f"algorithm.name={name}", *settings)), make_rows(16, split)
    for row in rows:
        row.advantages = None if name == "ppo" else row.advantages
        row.extras["expert_mask"] &= name == "mix"
    with_grad = passes_of(policy)
    assert policy.forward(collate(rows))["microbatches"] >= 8
    assert 16 * 20 < sum(elements) <= times * 16 * 20 and all(with_grad)


def own_mean(logprob, advantages, action_mask):
    return -masked_mean(logprob * advantages, action_mask)


def test_an_own_loss_gets_an_extra_pass_only_when_placeholders_would_cost_more(make_cfg, elements):
    cfg = make_cfg("train.tokens_per_microbatch=1", "model.fast_path=false")
    policy, rows = LLMPolicy(cfg, own_mean), make_rows(4)
    with_grad = passes_of(policy)
    gradient_of(policy, rows)
    assert elements == [4 * 20] * 5 and all(with_grad)

    elements.clear()
    long_mask = np.arange(100) > 0
    rows = [*make_rows(4), Experience([5] * 100, long_mask, advantages=0.0 * long_mask, group=9)]
    rows += [Experience([5, 6], [0, 0], advantages=[0, 0], group=9)] * 80  # They cost the loss time, but not the model.
    for row in rows:
        row.extras = {}
    gradient = gradient_of(policy, rows)[0]
    assert elements == [85 * 99] and not policy.state_dict()["coupled_loss"]
    assert_close(gradient, gradient_of(LLMPolicy(make_cfg()), rows)[0])


def own_denominator(self, values, mask):
    return (values * mask).sum() / mask.sum().sqrt()


def test_changed_built_in_losses_get_the_whole_batchs_gradient(make_cfg, monkeypatch, elements, caplog):
    class Subclass(PPOPolicyLossFn):
        aggregate = own_denominator

    rows = make_rows(4)
    expected = gradient_of(LLMPolicy(make_cfg(), Subclass()), rows)[0]
    policy = LLMPolicy(make_cfg("train.tokens_per_microbatch=1"), Subclass())
    assert_close(gradient_of(policy, rows)[0], expected)
    assert set(elements) == {4 * 20} and "redone" not in caplog.text

    monkeypatch.setattr(PPOPolicyLossFn, "aggregate", own_denominator)
    policy.loss = PPOPolicyLossFn()
    assert_close(gradient_of(policy, rows)[0], expected)
    assert "redone" in caplog.text and not policy.state_dict()["coupled_loss"]

    # One micro-batch is not the whole batch either, if a row is skipped.
    policy.cfg.train.tokens_per_microbatch = 10_000
    rows[0].advantages *= 0
    assert_close(gradient_of(policy, rows)[0], gradient_of(LLMPolicy(make_cfg(), Subclass()), rows)[0])


def test_an_own_kl_estimator_sees_the_whole_batch(make_cfg, monkeypatch):
    class Own(K2Fn):
        def calculate_kl_loss(self, logprob, ref_logprob, response_mask, loss_agg_mode, old_logprob, normalizer):
            seen.append(len(logprob))
            return masked_mean(logprob - ref_logprob, response_mask), {"kl_loss": 0.0}

    seen = []
    monkeypatch.setitem(KL_FN._entries, "k2", Own)
    LLMPolicy(make_cfg("algorithm.kl_coef=0.1", "train.tokens_per_microbatch=1")).forward(collate(make_rows(4)))
    assert set(seen) == {4}


def test_a_loss_with_state_is_called_once_for_each_update(make_cfg):
    class Baseline:
        calls = 0

        def __call__(self, logprob, reward, action_mask):
            self.calls += 1
            return -masked_mean(logprob * reward[:, None], action_mask)

        def state_dict(self):
            return {"calls": self.calls}

    policy = LLMPolicy(make_cfg("train.tokens_per_microbatch=1"), Baseline())
    policy.forward(collate(make_rows(4)))
    assert policy.loss.calls == 1


def test_dpo_counts_a_pair_with_an_empty_row_and_refuses_half_a_pair(make_cfg):
    policy, rows = LLMPolicy(make_cfg("algorithm.name=dpo")), make_rows(6)
    rows[2].action_mask = np.zeros_like(rows[2].action_mask)
    expected = gradient_of(policy, rows)[0]
    policy.cfg.train.tokens_per_microbatch = 1
    with_grad = passes_of(policy)
    assert_close(gradient_of(policy, rows)[0], expected)
    assert all(with_grad)
    with pytest.raises(InputError, match="the batch has 5 rows"):
        policy.forward(collate(rows[:5]))
