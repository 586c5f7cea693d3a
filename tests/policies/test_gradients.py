"""However a batch is cut and whatever is skipped, each loss gives the model the gradient of its formula."""

import numpy as np
import pytest
import tiny
import torch
from tiny import assert_close, gradient_of
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.data import collate
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.gradient import GradientPass
from ding_llm.policies.losses import POLICY_LOSS_FN, check_loss, log_ratio, masked_mean

VARIANTS = [
    *((name, {}) for name in POLICY_LOSS_FN),
    ("ppo", {"enable_sequence_masking": True, "loss_agg_mode": "seq-mean-token-sum-norm"}),
    ("gspo", {"clip_range_low": 0.1, "clip_range_high": 0.1}),
    ("sapo", {"paper_gradient": True, "loss_agg_mode": "seq-mean-token-sum"}),
    ("rec", {"clip_mode": "gspo-one-side", "weight": "advantage", "regularizer": "k2", "regularizer_coef": 0.5}),
    ("mix", {"loss_agg_mode": "seq-mean-token-mean"}),
]
NEVER_SKIP = ("sft", "sft_is", "sft_phi", "dpo")
every_loss = pytest.mark.parametrize(("name", "args"), VARIANTS, ids=[f"{n}{'+' * bool(a)}" for n, a in VARIANTS])


def spread(batch, rows):
    """[B, T] from one tensor per row."""
    return torch.zeros_like(batch["action_mask"]).masked_scatter(batch["action_mask"].bool(), torch.cat(rows))


def make_batch(model, stale):
    """Eight rows: two without advantage, and two from an expert, which no sampler scored."""
    rows, rng = tiny.experiences((3, 9, 1, 14, 6, 6, 4, 8), group_size=2), np.random.default_rng(1)
    for index, row in enumerate(rows):
        mask, own = row.action_mask, tiny.own_logprobs(model, row).detach().numpy()
        row.extras = {"ref_logprob": np.zeros(len(mask)), "expert_mask": index >= 6}
        row.extras["ref_logprob"][mask] = own + rng.normal(0, 0.3, len(own))
        row.advantages = row.advantages * (index not in (2, 3, 6, 7))
        if index < 6:
            row.logprobs, row.versions = np.zeros(len(mask)), np.where(mask, int(stale), -1)
            row.logprobs[mask] = own + stale * rng.normal(0, 0.3, len(own))
    return rows, collate(rows, step=3)


def expected_gradient(model, rows, batch, loss_of):
    """By transformers' forward on each row, and one call of the loss."""
    batch = dict(batch.items())
    logprob = spread(batch, [tiny.own_logprobs(model, row) for row in rows])
    logits = [model(torch.tensor(row.tokens[None, :-1]).long()).logits[0][row.action_mask[1:]] for row in rows]
    entropy = spread(batch, [torch.distributions.Categorical(logits=row_logits).entropy() for row_logits in logits])
    old = torch.where(batch["sampler_logprob"].isnan(), logprob.detach(), batch["sampler_logprob"])
    loss = loss_of(logprob=logprob, old_logprob=old, entropy=entropy, **batch)
    return torch.cat([parameter.flatten() for parameter in torch.autograd.grad(loss, model.parameters())]), loss.item()


@every_loss
@pytest.mark.parametrize("stale", [False, True])
def test_gradient_is_the_same_on_every_path(name, args, stale, make_cfg, monkeypatch, caplog):
    loss, model = POLICY_LOSS_FN.build(name, args), AutoModelForCausalLM.from_pretrained(make_cfg().model.path)
    rows, batch = make_batch(model, stale)
    policies = [LLMPolicy(make_cfg(f"model.fast_path={fast}"), loss) for fast in (True, False)]
    expected, value = expected_gradient(model, rows, batch, lambda **inputs: loss(**inputs)[0])
    # The expert's rows have no advantage either, and being on-policy no k2 term; MIX trains on them.
    skipped = 0 if name in NEVER_SKIP else 2 if "mix" in name or "regularizer" in args else 4
    for policy, skipping in ((policies[0], True), (policies[0], False), (policies[1], False)):
        if policy is policies[0] and not skipping:
            monkeypatch.setattr(GradientPass, "_idle_rows", lambda self: set())
        for budget in (10_000, 1):
            policy.cfg.train.tokens_per_microbatch = budget
            gradient, metrics = gradient_of(policy, batch)
            assert_close(gradient, expected)
            assert metrics["total_loss"] == pytest.approx(value, rel=1e-4, abs=1e-6)
            assert (metrics["microbatches"] == 1) == (budget > 1)
            if stale or "regularizer" not in args:
                assert metrics["skipped_rows"] == skipped * skipping
    assert "is wrong" not in caplog.text and "redone" not in caplog.text


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("budget", [10_000, 1])
def test_entropy_bonus_and_kl_reach_rows_without_advantage(fast, budget, make_cfg):
    settings = ["algorithm.name=mix", "algorithm.entropy_coef=0.3", "algorithm.kl_coef=0.2"]
    policy = LLMPolicy(make_cfg(*settings, f"model.fast_path={fast}", f"train.tokens_per_microbatch={budget}"))
    model = AutoModelForCausalLM.from_pretrained(policy.cfg.model.path)
    rows, batch = make_batch(model, stale=True)

    def total(**inputs):
        mask = inputs["action_mask"]
        bonus, kl = masked_mean(inputs["entropy"][:6], mask[:6]), (inputs["logprob"] - inputs["ref_logprob"]) ** 2 / 2
        return policy.loss(**inputs)[0] - 0.3 * bonus + 0.2 * masked_mean(kl, mask)

    assert_close(gradient_of(policy, batch)[0], expected_gradient(model, rows, batch, total)[0])


def test_loss_that_reads_the_entropy_is_not_skipped_on_a_stand_in(make_cfg):
    def loss(logprob, entropy, action_mask, **kwargs):
        return masked_mean(-logprob * entropy.detach(), action_mask)

    policy = LLMPolicy(make_cfg("train.tokens_per_microbatch=1"), loss)
    rows, batch = make_batch(policy.model, stale=False)
    assert_close(gradient_of(policy, batch)[0], expected_gradient(policy.model, rows, batch, loss)[0])


def test_mix_in_a_policy_weighs_its_parts_by_mu_alone(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.name=mix", "algorithm.loss_args.mu=0.25"))
    rows, batch = make_batch(policy.model, stale=False)
    expert = -torch.cat([tiny.own_logprobs(policy.model, row) for row in rows[6:]]).mean().item()
    usual = -masked_mean(batch.advantages[:6], batch.action_mask[:6]).item()
    assert policy.forward(batch)["total_loss"] == pytest.approx(0.75 * usual + 0.25 * expert, rel=1e-4)


def softmax_over_rows(logprob, action_mask):
    return -masked_mean(logprob, action_mask, axis=1).log_softmax(0)[0]


def faint_coupling(logprob, action_mask):
    return -masked_mean(logprob, action_mask) + 0.01 * softmax_over_rows(logprob, action_mask)


def coupled_entropies(logprob, entropy, action_mask):
    return masked_mean(entropy, action_mask).square()


@pytest.mark.parametrize("loss", [softmax_over_rows, faint_coupling, coupled_entropies])
def test_undeclared_coupling_gets_the_true_gradient(loss, make_cfg, caplog):
    batch, policy = collate(tiny.experiences()), LLMPolicy(make_cfg("train.tokens_per_microbatch=1"), loss)
    expected = gradient_of(LLMPolicy(make_cfg(), loss), batch)[0]
    for _ in range(2):
        assert_close(gradient_of(policy, batch)[0], expected, 1e-5)
    resumed = LLMPolicy(policy.cfg, loss)
    resumed.load_state_dict(policy.state_dict())
    resumed.forward(batch)
    assert caplog.text.count("couples rows") == 1


def test_a_random_loss_is_drawn_once_for_the_whole_batch(make_cfg):
    def one_row(logprob, action_mask):
        drawn.append(int(torch.randint(len(logprob), ())))
        return -masked_mean(logprob[drawn[-1]], action_mask[drawn[-1]])

    torch.manual_seed(0)
    drawn, rows, policy = [], tiny.experiences(), LLMPolicy(make_cfg("train.tokens_per_microbatch=1"), one_row)
    gradient = gradient_of(policy, rows)[0]
    loss = -tiny.own_logprobs(policy.model, rows[drawn[-1]]).mean()
    assert_close(gradient, torch.cat([part.flatten() for part in torch.autograd.grad(loss, policy.model.parameters())]))


@every_loss
def test_check_loss_passes_the_built_in_losses(name, args):
    assert check_loss(POLICY_LOSS_FN.build(name, args)) == []


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda logprob, advantages: -(logprob * advantages).mean(), "Masked positions of logprob, advantages"),
        (
            lambda logprob, advantages, action_mask: masked_mean(
                logprob * (advantages - advantages.mean()), action_mask
            ),
            "Masked positions of advantages change",
        ),
        (
            lambda logprob, old_logprob, action_mask: masked_mean((logprob - old_logprob).exp(), action_mask),
            "100 above",
        ),
        (lambda logprob, action_mask: ((logprob * action_mask).sum(1) / action_mask.sum(1)).mean(), "an empty mask"),
        (
            lambda logprob, old_logprob, action_mask: masked_mean(
                log_ratio(logprob, old_logprob, action_mask).abs().sqrt(), action_mask
            ),
            "on-policy",
        ),
        (lambda logprob, action_mask: (logprob * action_mask).mean(), "More padding"),
        (softmax_over_rows, "couples_rows"),
        (
            lambda logprob, entropy, action_mask: (
                masked_mean(logprob, action_mask) * masked_mean(entropy.detach(), action_mask)
            ),
            "couples_rows",
        ),
    ],
    ids=range(8),
)
def test_check_loss_names_the_fault(loss, words, caplog):
    (fault,) = check_loss(loss)
    assert words in fault and fault in caplog.text


def test_check_loss_honours_declarations_and_takes_extra_inputs():
    def weighted(logprob, action_mask, weight):
        return softmax_over_rows(logprob * weight[:, None], action_mask)

    with pytest.raises(InputError, match="needs 'weight'"):
        check_loss(weighted)
    weighted.rows_per_unit = 2
    assert len(check_loss(weighted, weight=torch.ones(12))) == 1
    weighted.couples_rows = True
    assert check_loss(weighted, weight=torch.ones(12)) == []
