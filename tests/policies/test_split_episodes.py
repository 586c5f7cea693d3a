"""Splitting an episode into rows changes neither its weight nor its gradient."""

from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import tiny
import torch
from tiny import assert_close, gradient_of

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.buffer import DPOFormatter, FormatConfig, SFTFormatter
from ding_llm.data import Experience, collate, split_episodes
from ding_llm.data.batch import as_batch
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.gradient import GradientPass
from ding_llm.policies.losses import POLICY_LOSS_FN, aggregate_loss, masked_mean
from ding_llm.policies.masked import AGG_MODES
from ding_llm.policies.presets import PRESETS

# For each episode, the lengths of its replies. Three episodes make a group.
REPLIES = [(2, 5, 1), (4,), (3, 3), (1, 6), (2, 2, 2, 4), (5,)]
FORGETFUL = tiny.TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('=')[-1]")
# Only the template's last turn keeps its "h=", so the first example is three rows.
EXAMPLES = [
    {"messages": [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]}
    for texts in (["a", "h=b", "c", "h=dddd", "e", "h=f"], ["g", "ab"])
]


def slow_but(names, *fast):
    return [name if name in fast else pytest.param(name, marks=pytest.mark.slow) for name in names]


def episodes(model, version=0):
    """Episodes of one row each. Those of another `version` than 0 are stale, and far off the model's log-probs."""
    rng, rows = np.random.default_rng(0), []
    for number, lengths in enumerate(REPLIES):
        mask, turns = [], []
        for length in lengths:
            mask += [False] * rng.integers(2, 6) + [True] * length
            turns.append({"end": len(mask), "finish_reason": "stop", "reward": rng.normal(), "state": str(len(turns))})
        mask = np.array(mask)
        row = Experience(rng.integers(3, len(tiny.VOCAB), len(mask)), mask, group=number // 3, episode=number % 3)
        row.turns, row.reward = turns, sum(turn["reward"] for turn in turns) + 1
        row.versions, row.logprobs = np.where(mask, version, -1), np.zeros(len(mask))
        row.logprobs[mask] = tiny.own_logprobs(model, row).detach().numpy()
        row.logprobs += mask * rng.normal(0, 0.4 if version else 0.002, len(mask))
        row.advantages = mask * rng.normal()
        row.extras = {"ref_logprob": row.logprobs + rng.normal(0, 0.3, len(mask)), "reward_baselines": 0.5}
        row.extras["teacher_logprobs"] = row.logprobs + rng.normal(0, 0.3, len(mask))
        rows.append(row)
    return rows


def split(whole_rows):
    """A row for each turn, in which only that turn is an action. Each token keeps its context, and so its log-prob."""
    rows = []
    for whole in whole_rows:
        start = 0
        for step, turn in enumerate(whole.turns):
            end = turn["end"]
            mask = whole.action_mask[:end] & (np.arange(end) >= start)
            arrays = {name: getattr(whole, name) for name in ("tokens", "logprobs", "versions", "advantages")}
            fields = {name: values[:end] for name, values in arrays.items() if values is not None}
            fields["extras"] = {name: value[:end] if np.ndim(value) else value for name, value in whole.extras.items()}
            continued = turn is not whole.turns[-1]
            rows.append(replace(whole, **fields, action_mask=mask, step=step, turns=[turn], continued=continued))
            start = end
    return rows


def estimated(cfg, rows, advantage_fn=None):
    ctx = OnlineRLContext(trajectories=[replace(row.copy(), advantages=None) for row in rows])
    mw.advantage_estimator(cfg, advantage_fn)(ctx)
    return ctx.trajectories


def assert_same_step(policy, whole, parts):
    """The split batch gives the gradient and the metrics of the whole one, in one pass and in a pass for each row."""
    expected, expected_metrics = gradient_of(policy, whole)
    for budget in (10_000, 1):
        policy.cfg.train.tokens_per_microbatch = budget
        with patch.object(GradientPass, "run", autospec=True, side_effect=GradientPass.run) as run:
            gradient, metrics = gradient_of(policy, parts)
        assert run.call_count == 1  # No pass was made in vain.
        assert_close(gradient, expected)
        for name in expected_metrics.keys() - {"microbatches", "trained_tokens", "skipped_rows"}:
            assert metrics[name] == pytest.approx(expected_metrics[name], rel=1e-3, abs=1e-5), name
    assert metrics["microbatches"] > expected_metrics["microbatches"]
    assert not policy.state_dict()["coupled_loss"]  # Later batches get no extra pass.


@pytest.mark.parametrize("name", slow_but(PRESETS, "gspo", "ppo", "dpo"))
def test_splitting_an_episode_does_not_change_its_weight(name, make_cfg):
    settings = [f"algorithm.name={name}", "algorithm.kl_coef=0.2", "algorithm.entropy_coef=0.1"]
    if name == "ppo":
        settings += ["algorithm.advantage_args={gamma: 0.9, lam: 0.8}", "critic.lr=1e-12"]
    policy = LLMPolicy(make_cfg(*settings))
    if name == "ppo":
        policy.models.critic._module["head"]["weight"].data.normal_(generator=torch.Generator().manual_seed(0))
    whole = episodes(policy.model, version=1)
    parts = split(whole)
    if PRESETS[name].advantage:
        whole, parts = estimated(policy.cfg, whole), estimated(policy.cfg, parts)
    for row in whole + parts:
        row.extras["expert_mask"] = "mix" in name and row.group == 1
    assert_same_step(policy, whole, parts)


def own_mean(logprob, advantages, action_mask):
    return -((logprob * advantages * action_mask).sum(1) / action_mask.sum(1)).mean(), {}


def own_ratio(logprob, old_logprob, reward, action_mask):
    return -(masked_mean(logprob - old_logprob, action_mask, axis=1).exp() * reward).mean(), {}


def own_entropy(logprob, entropy, action_mask):
    return masked_mean(entropy, action_mask, axis=1).square().mean(), {}


def own_turns(logprob, action_mask):
    """Weighs each token by the number of its turn, which it tells from the mask."""
    turn = (action_mask.diff(dim=1, prepend=0 * action_mask[:, :1]) > 0).cumsum(1)
    return aggregate_loss(-logprob * turn, action_mask, "seq-mean-token-sum"), {}


def own_tokens(logprob, tokens, start, action_mask):
    places = (start[:, None] + torch.arange(logprob.shape[1])).clamp(max=tokens.shape[1] - 1)
    return masked_mean(-logprob * tokens.gather(1, places), action_mask), {}


LOSSES = {
    **{name: (name, {}) for name in ("importance_sampling", "sft_is", "sft_phi")},
    **{mode: ("ppo", {"loss_agg_mode": mode}) for mode in AGG_MODES},
    "sequence_masking": ("ppo", {"enable_sequence_masking": True, "delta_sequence_masking": 0.01}),
    "wide_gspo": ("gspo", {"clip_range": 0.1, "clip_range_low": None, "clip_range_high": None}),
    "rec_gspo": ("rec", {"clip_mode": "gspo-one-side", "weight": "gspo_importance_sampling", "epsilon_high": 0.05}),
    "mix_by_row": ("mix", {"loss_agg_mode": "seq-mean-token-mean"}),
    **{loss.__name__: loss for loss in (own_mean, own_ratio, own_entropy, own_turns, own_tokens)},
}
# These get on-policy episodes, and so importance weights.
FRESH = ("importance_sampling", "seq-mean-token-sum", "own_mean")


@pytest.mark.parametrize("name", slow_but(LOSSES, "seq-mean-token-mean", "own_ratio"))
def test_every_loss_counts_an_episode_once(name, make_cfg):
    loss = LOSSES[name] if callable(LOSSES[name]) else POLICY_LOSS_FN.build(*LOSSES[name])
    policy = LLMPolicy(make_cfg("algorithm.kl_coef=0.2", "algorithm.entropy_coef=0.1"), loss)
    whole = episodes(policy.model, version=0 if name in FRESH else 1)
    for row in whole:
        row.extras["expert_mask"] = row.episode == 0
    assert_same_step(policy, whole, split(whole))


@pytest.mark.parametrize("name", slow_but(["gspo", "rloo", "clipb"], "gspo"))
def test_minibatches_and_epochs_give_the_same_updates(name, make_cfg):
    settings = [f"algorithm.name={name}", "train.minibatches=2", "train.epochs_per_batch=2", "train.lr=1e-3"]
    settings += {
        "gspo": ["algorithm.loss_args.clip_range=0.2"],
        "rloo": ["algorithm.kl_penalty_coef=0.3", "algorithm.kl_penalty_target=0.01"],
        "clipb": ["algorithm.advantage_args.mu=0.1", "algorithm.loss_args.loss_agg_mode=seq-mean-token-mean"],
    }[name]

    def updates(arrange):
        policy = LLMPolicy(make_cfg(*settings, "train.tokens_per_microbatch=1"))
        outputs = policy.forward(collate(estimated(policy.cfg, arrange(episodes(policy.model)))))
        norms = [metrics["grad_norm"] for metrics in outputs]
        return [*norms, *(metrics["total_loss"] for metrics in outputs), policy.state_dict()["kl_penalty_coef"]]

    assert updates(split) == pytest.approx(updates(list), rel=1e-3, abs=1e-5)


def test_branches_with_their_own_contexts_share_one_ratio(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.name=gspo", "algorithm.loss_args.clip_range=0.9"))
    policy.cfg.train.tokens_per_microbatch = 1
    rows = episodes(policy.model, version=1)
    for row, episode, continued in zip(rows, [0, 0, 0, 1, 2, 2], [1, 1, 0, 0, 1, 0], strict=True):
        row.group, row.episode, row.continued = 0, episode, bool(continued)
        row.advantages = row.action_mask * (episode - 0.7)
    terms = []
    for episode, branches in enumerate(split_episodes(rows)):
        new = torch.cat([tiny.own_logprobs(policy.model, row) for row in branches])
        old = torch.tensor(np.concatenate([row.logprobs[row.action_mask] for row in branches]))
        terms.append(-(episode - 0.7) * (new - old).mean().exp())
    loss = torch.stack(terms).mean()
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, policy.model.parameters())])
    gradient, metrics = gradient_of(policy, rows)
    assert_close(gradient, expected)
    assert metrics["total_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "version", "arrange", "passes"),
    [("grpo", 1, split, 0), ("gspo", 0, split, 0), ("gspo", 1, list, 0), ("gspo", 1, split, 1)],
)
def test_only_a_loss_that_needs_the_other_rows_gets_an_extra_pass(name, version, arrange, passes, make_cfg):
    policy, with_grad = LLMPolicy(make_cfg(f"algorithm.name={name}")), []
    rows = arrange(episodes(policy.model, version))
    policy.evaluate(collate(rows))  # The check at start-up makes passes too.
    policy.model.get_input_embeddings().register_forward_hook(lambda *args: with_grad.append(torch.is_grad_enabled()))
    policy.forward(collate(rows))
    assert with_grad == [False] * passes + [True]


def test_coupling_that_the_probe_misses_still_gets_the_true_gradient(make_cfg, monkeypatch):
    policy = LLMPolicy(make_cfg("train.tokens_per_microbatch=1"), own_ratio)
    whole = episodes(policy.model, version=1)
    expected = gradient_of(policy, whole)[0]
    monkeypatch.setattr(GradientPass, "_couples_split_episodes", lambda self: False)
    assert_close(gradient_of(policy, split(whole))[0], expected)


def test_an_episode_is_skipped_only_as_a_whole(make_cfg):
    policy = LLMPolicy(make_cfg())
    whole = episodes(policy.model)
    whole[0].advantages[: whole[0].turns[0]["end"]] = 0
    whole[2].advantages[:] = 0
    assert_same_step(policy, whole, split(whole))
    assert gradient_of(policy, split(whole))[1]["skipped_rows"] == len(REPLIES[2])


def test_what_an_advantage_function_sets_reaches_every_row(make_cfg):
    def even_tokens(experiences):
        for reply in experiences:
            reply.action_mask = reply.action_mask & (reply.tokens % 2 == 0)
            reply.advantages = reply.action_mask * reply.reward
            reply.extras["weight"] = reply.tokens / 10
            reply.reward += 1
        return experiences, {}

    def loss(logprob, advantages, weight, reward, action_mask):
        return aggregate_loss(logprob * advantages * weight * reward[:, None], action_mask, "seq-mean-token-mean"), {}

    policy = LLMPolicy(make_cfg(), loss)
    whole = episodes(policy.model)
    assert_same_step(policy, *(estimated(policy.cfg, rows, even_tokens) for rows in (whole, split(whole))))


@pytest.mark.parametrize("name", slow_but(["grpo", "rloo", "multi_step_grpo", "gigpo"], "gigpo"))
@pytest.mark.parametrize("has_turns", [True, False])
def test_only_the_last_row_needs_the_reward_and_no_row_its_step(name, has_turns, make_cfg):
    policy = LLMPolicy(make_cfg(f"algorithm.name={name}"))
    whole = episodes(policy.model)
    parts = [replace(row, step=0, reward=None if row.continued else row.reward) for row in split(whole)]
    if not has_turns:
        whole, parts = ([replace(row, turns=[]) for row in rows] for rows in (whole, parts))
    assert_same_step(policy, estimated(policy.cfg, whole), estimated(policy.cfg, parts))


def test_a_flag_that_an_operator_sets_holds_for_the_whole_episode(make_cfg):
    def mark(experiences):
        for reply in experiences:
            reply.extras["expert_mask"] = reply.episode == 0
        return experiences, {}

    policy = LLMPolicy(make_cfg("algorithm.name=mix", "algorithm.advantage=rloo"))
    whole = episodes(policy.model)
    contexts = [OnlineRLContext(trajectories=estimated(policy.cfg, rows)) for rows in (whole, split(whole))]
    for ctx in contexts:
        mw.experience_operators(policy.cfg, [mark])(ctx)
    assert_same_step(policy, *(ctx.trajectories for ctx in contexts))


def test_a_batch_that_ends_within_an_episode_is_refused(make_cfg):
    policy = LLMPolicy(make_cfg())
    batch = collate(split(episodes(policy.model)))
    with pytest.raises(InputError, match="rows of an episode together"):
        policy.forward({name: values[:2] for name, values in batch.items()})


@pytest.fixture
def forgetful_cfg():
    path = tiny.save_model("model")
    tiny.make_tokenizer(FORGETFUL).save_pretrained(path)
    return partial(tiny.config, path)


def test_an_example_that_the_template_splits_counts_once(forgetful_cfg):
    cfg = forgetful_cfg("algorithm.name=sft", "algorithm.loss_args.loss_agg_mode=seq-mean-token-mean")
    examples, policy = mw.offline_dataset(cfg, EXAMPLES), LLMPolicy(cfg)
    assert list(map(len, examples)) == [3, 1]
    means = [torch.cat([tiny.own_logprobs(policy.model, row) for row in rows]).mean() for rows in examples]
    loss = -torch.stack(means).mean()
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, policy.model.parameters())])
    assert_close(gradient_of(policy, as_batch(examples, 0))[0], expected)
    assert policy.evaluate(as_batch(examples, 0))["total_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_trinitys_formatters_take_a_split_example_and_refuse_a_split_pair(forgetful_cfg):
    path, messages = forgetful_cfg().model.path, EXAMPLES[0]["messages"]
    (rows,) = SFTFormatter(path, FormatConfig(messages_key="messages")).format_rows("rows", [("row", EXAMPLES[0])])
    assert [row.continued for row in rows] == [True, True, False]
    with pytest.raises(InputError, match="more than two rows"):
        DPOFormatter(path, FormatConfig()).format(
            {"prompt": messages[:1], "chosen": messages[1:], "rejected": messages[1:2]}
        )


def test_the_share_of_expert_examples_is_one_of_episodes(forgetful_cfg):
    cfg = forgetful_cfg("algorithm.name=mix", "algorithm.loss_args.loss_agg_mode=seq-mean-token-mean")
    policy, batches = LLMPolicy(cfg), []
    whole = episodes(policy.model)
    for rows in (whole, split(whole)):
        ctx = OnlineRLContext(train_data=collate(rows, step=0))
        mw.expert_mixer(cfg, EXAMPLES)(ctx)
        batches.append(ctx.train_data)
        assert ctx.train_data.expert_mask[~ctx.train_data.continued].tolist() == [False] * 6 + [True] * 6
    assert_same_step(policy, *batches)
