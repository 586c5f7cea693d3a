"""Every model scores a token within the set that the sampler kept for it."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.data import Problem, collate
from ding_llm.data.batch import concatenate
from ding_llm.model import head
from ding_llm.model.kept_sets import KeptSets, logprobs_in_sets, restricted
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.microbatch import Splitter
from ding_llm.policies.learner.preparation import _vocabulary_statistics

CUTS = "rollout.top_p=0.8", "rollout.top_k=6"


def with_sets(rows):
    """Random sets for most tokens, also for some that are no actions. The first row has none."""
    rng = np.random.default_rng(0)
    for row in rows[1:]:
        row.kept_counts = rng.integers(0, 6, len(row.tokens))
        others = [rng.permutation(np.delete(range(len(tiny.VOCAB)), token)) for token in row.tokens]
        sets = [[token, *rest][:count] for token, rest, count in zip(row.tokens, others, row.kept_counts, strict=True)]
        row.kept_ids = np.concatenate([rng.permutation(ids) for ids in sets]).astype(np.int32)
    return rows


def own_scores(model, row, temperature=0.7):
    """Each action's log-prob and entropy, by transformers' forward and a loop."""
    logits = model(torch.tensor(row.tokens[None, :-1]).long()).logits[0] / temperature
    sets = np.split(row.kept_ids, row.kept_counts.cumsum()) if row.kept_ids is not None else [[]] * len(row.tokens)
    scores = []
    for place in np.flatnonzero(row.action_mask):
        ids = [int(token) for token in sets[place]] or list(range(len(tiny.VOCAB)))
        logprobs = logits[place - 1, ids].log_softmax(0)
        scores.append(torch.stack([logprobs[ids.index(row.tokens[place])], -(logprobs.exp() * logprobs).sum()]))
    return torch.stack(scores)


def weighted_loss(logprob, entropy, advantages, action_mask):
    return ((logprob * advantages + 3 * entropy) * action_mask).sum(), {}


@pytest.mark.parametrize(
    ("architecture", "fast"), [("llama", False), ("qwen3", True), ("gemma2", True), ("granite", True), ("phi", True)]
)
def test_loss_and_gradient_are_those_of_the_models_own_logits_within_the_sets(
    architecture, fast, model_dir, monkeypatch
):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 300)
    path, rows = model_dir(architecture), with_sets(tiny.experiences())
    settings = f"model.fast_path={fast}", "rollout.temperature=0.7", "train.tokens_per_microbatch=30"
    policy = LLMPolicy(tiny.config(path, *settings, "train.max_grad_norm=null"), weighted_loss)
    gradient, metrics = tiny.gradient_of(policy, rows)
    model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")
    logprob, entropy = torch.cat([own_scores(model, row) for row in rows]).T
    advantages = torch.tensor(np.concatenate([row.advantages[row.action_mask] for row in rows]))
    loss, _ = weighted_loss(logprob, entropy, advantages, 1)
    loss.backward()
    assert metrics["total_loss"] == pytest.approx(loss.item(), rel=1e-4)
    tiny.assert_close(gradient, torch.cat([weight.grad.flatten() for weight in model.parameters()]))


def test_a_joined_batch_with_a_narrowed_mask_keeps_each_tokens_set(make_cfg, model_dir):
    policy, rows = LLMPolicy(make_cfg("rollout.temperature=0.7"), weighted_loss), with_sets(tiny.experiences())
    batch = concatenate(collate(rows[:1]), collate(rows[1:]))
    batch.action_mask[3, 1] = 0
    rows[3].action_mask[batch.start[3] + 1] = False
    entropy = torch.cat([own_scores(policy.model, row) for row in rows])[:, 1].mean()
    assert policy.evaluate(batch)["entropy"] == pytest.approx(entropy.item(), rel=1e-5)
    batch.tokens[1:] = (batch.tokens[1:] + 1) % len(tiny.VOCAB)
    with pytest.raises(InputError, match="not among its `kept_ids`"):
        policy.evaluate(batch)


@pytest.mark.parametrize("fast", [True, False])
def test_the_reference_the_teacher_and_an_advantages_entropy_have_the_same_sets(fast, make_cfg, model_dir):
    def loss(logprob, ref_logprob, teacher_logprobs):
        return logprob.sum(), {}

    teacher = model_dir(seed=1)
    settings = "rollout.temperature=0.7", f"model.fast_path={fast}", f"algorithm.teacher_path={teacher}"
    policy, rows = LLMPolicy(make_cfg(*settings), loss), with_sets(tiny.experiences())
    batch = policy._learner.prepare(collate(rows), 0).batch
    mask = batch["action_mask"].bool()
    own = torch.cat([own_scores(policy.model, row) for row in rows])
    taught = torch.cat([own_scores(AutoModelForCausalLM.from_pretrained(teacher), row) for row in rows])
    tiny.assert_close(batch["ref_logprob"][mask], own[:, 0])
    tiny.assert_close(batch["teacher_logprobs"][mask], taught[:, 0])
    tiny.assert_close(Splitter(batch).gather(policy.models.learner, _vocabulary_statistics, 2)[mask][:, 0], own[:, 1])


def test_stale_rows_are_scored_in_the_sets_of_their_sampler(make_cfg):
    policy = LLMPolicy(make_cfg(*CUTS, "train.lr=0.05", "train.epochs_per_batch=2", "algorithm.kl_coef=0.1"))
    rows = policy.rollout([Problem("1+1="), Problem("2+2=")])
    rows = [replace(row, advantages=row.action_mask * (index % 3 - 1.0)) for index, row in enumerate(rows)]
    first, second = policy.forward(collate(rows))
    assert first["logprob_gap"] < 1e-5 and first["kl"] < 1e-9 < second["kl"]
    learner = torch.cat([own_scores(policy.model, row, 1.0) for row in rows])[:, 0].detach().numpy()
    sampler = np.concatenate([row.logprobs[row.action_mask] for row in rows])
    assert policy.forward(collate(rows))[0]["logprob_gap"] == pytest.approx(abs(learner - sampler).mean(), rel=1e-4)


def test_replayed_rows_keep_their_sets(make_cfg):
    cfg = make_cfg(*CUTS, "train.lr=0", "buffer.storage_type=sql", "buffer.replay.enable=true")
    cfg.train.groups_per_batch = 2
    assert max(step["logprob_gap"] for step in tiny.run_loop(cfg, LLMPolicy(cfg), steps=2)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast_the_operands_are_rounded_but_not_the_logits(dtype):
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(16, 9, bias=False, dtype=dtype), torch.randn(2, 16, requires_grad=True)
    sets, targets = KeptSets(np.array([3, 2]), np.array([4, 0, 7, 7, 1])), np.array([0, 1])
    with torch.autocast("cpu", torch.bfloat16):
        logprob, _ = logprobs_in_sets(head.Head(linear), hidden, sets, targets, torch.ones(2, 1))
    logits = restricted(hidden.bfloat16().float() @ linear.weight.bfloat16().float().T, sets)
    expected = logits.log_softmax(-1)[[0, 1], targets]
    tiny.assert_close(logprob, expected, 1e-6)
    gradients = (torch.autograd.grad(values.sum(), [hidden, linear.weight]) for values in (logprob, expected))
    for actual, reference in zip(*gradients, strict=True):
        tiny.assert_close(actual.float(), reference.float(), 0.01)
