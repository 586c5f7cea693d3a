import math

import numpy as np
import pytest
import tiny
import torch
from tiny import assert_close, gradient_of, run_loop
from transformers import AutoModelForCausalLM, AutoTokenizer

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data import Experience, Problem, collate, group_experiences
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.optimizer import schedule_factor
from ding_llm.policies.losses import masked_mean
from ding_llm.rollout import Request
from ding_llm.storage import load_state, save_state


def weights(policy):
    return torch.cat([parameter.detach().flatten() for parameter in policy.model.parameters()])


def sampled(policy, advantages=(1, -1, 0.5, 0, 0, 0, 0, 0)):
    replies = policy.rollout([Problem("1+1=", draw=0), Problem("2+3=", draw=1)])
    for row, advantage in zip(replies, advantages, strict=True):
        row.advantages = row.action_mask * advantage
    return replies


@pytest.mark.parametrize(("architecture", "async_mode"), [("llama", False), ("gpt_neox", False), ("llama", True)])
def test_reward_rises(architecture, async_mode, model_dir):
    cfg = tiny.config(model_dir(architecture), "train.lr=1e-2", "rollout.samples_per_prompt=8")
    history = run_loop(cfg, LLMPolicy(cfg), steps=20, async_mode=async_mode)
    assert history[0]["reward"] < 0.15 and history[-1]["reward"] > 0.8
    assert max(metrics["logprob_gap"] for metrics in history) < 1e-4


def test_nothing_loads_until_it_is_needed(make_cfg):
    assert LLMPolicy({"model": {"path": "./nowhere"}}).version == 0
    policy = LLMPolicy(make_cfg())
    policy.rollout([Problem("a")])
    assert not policy.models.loaded("optimizer")
    assert "kl" not in run_loop(policy.cfg, policy)[0]
    assert not any(map(policy.models.loaded, ["reference", "critic", "teacher"]))


def test_counters_go_back_without_loading_a_model_and_tell_the_engine(make_cfg):
    policy = LLMPolicy(make_cfg())
    start = policy.counters.state_dict()
    policy.counters.load_state_dict(start)
    assert not policy.models.loaded("policy") and not policy.has_engine
    policy.forward(collate(sampled(policy)))
    assert policy.rollout([Problem("a")])[0].versions.max() == 1
    policy.counters.load_state_dict(start)
    assert policy.counters.state_dict() == start
    assert policy.rollout([Problem("a")])[0].versions.max() == 0


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("kl_coef", [0, 0.5])
def test_skipping_rows_changes_neither_gradient_nor_metrics(stale, kl_coef, make_cfg):
    results = []
    for fast in (True, False):
        policy = LLMPolicy(make_cfg(f"model.fast_path={fast}", f"algorithm.kl_coef={kl_coef}"))
        batch = sampled(policy)
        policy.model.lm_head.weight.data *= 1.3
        if stale:
            policy.version += 1
        else:
            batch = sampled(policy)
        results.append(gradient_of(policy, batch))
    (gradient, metrics), (expected, plain) = results
    assert_close(gradient, expected)
    assert (metrics["skipped_rows"], plain["skipped_rows"]) == (0 if kl_coef else 5, 0)
    assert (plain["staleness"], plain["ppo_kl"] != 0) == (stale, stale)
    for name in ("total_loss", "ppo_kl", "pg_clipfrac", "grad_norm"):
        assert metrics[name] == pytest.approx(plain[name], rel=1e-4)


def test_rows_are_kept_for_a_loss_that_uses_them_without_advantage(make_cfg):
    def loss(logprob, advantages, action_mask):
        return masked_mean(-(advantages + 0.1) * logprob, action_mask), {}

    policy = LLMPolicy(make_cfg(), loss)
    assert gradient_of(policy, sampled(policy))[1]["skipped_rows"] == 0


def test_step_without_signal_still_measures_the_gap(make_cfg):
    policy = LLMPolicy(make_cfg())
    batch = sampled(policy, [0] * 8)
    for row in batch:
        row.logprobs -= 0.25
    metrics = policy.forward(collate(batch))
    assert (metrics["grad_norm"], metrics["microbatches"]) == (0, 0)
    assert metrics["logprob_gap"] == pytest.approx(0.25, abs=1e-4)


def test_large_gap_is_reported_in_words(make_cfg, caplog):
    policy = LLMPolicy(make_cfg())
    policy.forward(collate(sampled(policy)))
    assert "differ by" not in caplog.text
    batch = sampled(policy)
    policy.model.lm_head.weight.data *= 2
    assert policy.forward(collate(batch))["logprob_gap"] > 0.1
    assert "log-probs differ by" in caplog.text


def test_loss_that_couples_rows_gets_true_values(make_cfg):
    def softmax_over_rows(logprob, action_mask):
        return -masked_mean(logprob, action_mask, axis=1).log_softmax(0)[0]

    softmax_over_rows.couples_rows = True
    whole, split = (
        gradient_of(LLMPolicy(make_cfg(f"train.tokens_per_microbatch={n}"), softmax_over_rows), tiny.experiences())[0]
        for n in (1000, 1)
    )
    assert_close(split, whole)


def test_loss_can_be_swapped_between_steps(make_cfg):
    policy = LLMPolicy(make_cfg())
    policy.loss = lambda logprob, action_mask, **kwargs: (
        masked_mean(-logprob, action_mask),
        {"mine": torch.tensor(2.0)},
    )
    metrics = policy.forward(collate(tiny.experiences()))
    assert metrics["mine"] == 2.0 and metrics["total_loss"] == pytest.approx(math.log(30), abs=0.5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda logprob, advantage: logprob.sum(), "needs 'advantage', but the batch has action_mask, advantages"),
        (lambda logprob: (logprob, {}), "must return"),
        (lambda logprob: logprob.detach().sum(), "no gradient"),
    ],
)
def test_bad_loss_is_explained(loss, message, make_cfg):
    with pytest.raises(InputError, match=message):
        LLMPolicy(make_cfg(), loss).forward(collate(tiny.experiences()))


def test_normaliser_does_not_depend_on_the_padded_width(make_cfg):
    mode = "algorithm.loss_args.loss_agg_mode=seq-mean-token-sum-norm"
    batch = tiny.experiences()
    metrics = LLMPolicy(make_cfg(mode, "rollout.max_new_tokens=50")).forward(collate(batch))
    assert metrics["total_loss"] == pytest.approx(-sum(row.advantages.sum() for row in batch) / 50, rel=1e-5)


def test_nan_off_the_mask_and_an_empty_row_do_no_harm(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.kl_coef=0.1"))
    batch = tiny.experiences()
    for row in batch:
        row.logprobs = np.where(row.action_mask, -3.0, np.nan)
    expected = gradient_of(policy, batch)[0]
    data = collate([*batch, Experience([5, 6], [0, 0], [np.nan] * 2, advantages=[np.nan] * 2)])
    for name in ("sampler_logprob", "advantages"):
        getattr(data, name)[data.action_mask == 0] = torch.nan
    gradient, metrics = gradient_of(policy, data)
    assert_close(gradient, expected)
    assert np.isfinite(list(metrics.values())).all()


@pytest.mark.parametrize("batch", [[], [Experience([5, 6], [0, 0], advantages=[0, 0])]])
def test_batch_without_action_tokens_trains_on_nothing(batch, make_cfg):
    metrics = LLMPolicy(make_cfg()).forward(collate(batch))
    assert (metrics["total_loss"], metrics["grad_norm"]) == (0, 0)


def test_non_finite_gradient_is_never_applied(make_cfg, caplog):
    policy = LLMPolicy(make_cfg(), lambda logprob: (logprob * torch.inf).sum())
    before = weights(policy)
    assert policy.forward(collate(tiny.experiences()))["nonfinite_steps"] == 1
    assert torch.equal(weights(policy), before) and not policy.state_dict()["optimizer"]["moments"]
    assert "not finite" in caplog.text


def test_small_updates_accumulate_from_a_bf16_checkpoint(model_dir):
    policy = LLMPolicy(tiny.config(model_dir(dtype=torch.bfloat16), "train.lr=1e-6"))
    before, batch = policy.model.model.norm.weight.clone(), collate(tiny.experiences((3, 4)))
    for _ in range(100):
        policy.forward(batch)
    # These weights are 1, where bf16 cannot show a change below 0.002.
    assert (policy.model.model.norm.weight - before).abs().median().item() == pytest.approx(1e-4, rel=0.1)
    moments = policy.state_dict()["optimizer"]["moments"].values()
    assert {moment["exp_avg"].dtype for moment in moments} == {torch.float32}


@pytest.mark.parametrize("architecture", ["gpt2", "opt"])
def test_dropout_is_off(architecture, model_dir):
    path = model_dir(architecture, dropout=0.1, resid_pdrop=0.1)
    cfg = tiny.config(path, "algorithm.kl_coef=0.1", "train.activation_checkpointing=true", "train.lr=1e-2")
    first, second = run_loop(cfg, LLMPolicy(cfg), steps=2)
    assert first["logprob_gap"] < 1e-5 and first["kl"] < 1e-10
    assert second["kl"] > 1e-4
    policy = LLMPolicy(cfg)
    batch = collate(sampled(policy))
    batch.old_logprob = batch.sampler_logprob  # So the ratio is measured, not taken to be 1.
    assert abs(policy.forward(batch)["ppo_kl"]) < 1e-5


def test_kl_holds_the_policy_near_the_reference(make_cfg):
    cfgs = [make_cfg("train.lr=5e-3", f"algorithm.kl_coef={coef}") for coef in (1e-9, 5)]
    free, held = (run_loop(cfg, LLMPolicy(cfg), steps=15)[-1]["kl"] for cfg in cfgs)
    assert held < free / 4


@pytest.mark.parametrize("fast", [True, False])
def test_eos_is_trained_when_it_is_also_the_pad_token(fast, model_dir):
    policy = LLMPolicy(tiny.config(model_dir(pad_token_id=tiny.EOS), f"model.fast_path={fast}", "train.lr=1e-3"))
    short = Experience([1, tiny.EOS, 9, tiny.EOS], [0, 0, 0, 1], advantages=[0, 0, 0, 1])
    batch = collate([short, Experience([1, 8, 9, 10, 11, 12], [0, 0, 1, 1, 1, 1], advantages=[0] * 6)])
    assert batch.action_mask.tolist() == [[1, 0, 0, 0], [1, 1, 1, 1]]
    before = tiny.own_logprobs(policy.model, short)
    policy.forward(batch)
    assert tiny.own_logprobs(policy.model, short) > before + 0.05


def test_temperature_is_in_both_log_probs_and_a_repetition_penalty_is_refused(make_cfg):
    cfg = make_cfg("rollout.temperature=0.6")
    assert run_loop(cfg, LLMPolicy(cfg))[0]["logprob_gap"] < 1e-5
    with pytest.raises(InputError, match=r"rollout\.repetition_penalty is refused"):
        make_cfg("rollout.temperature=0.6", "rollout.repetition_penalty=1.2")


def test_tied_embeddings_survive_training_syncing_and_saving(model_dir):
    cfg = tiny.config(model_dir(tie_word_embeddings=True), "train.lr=1e-2")
    policy, synced, restored = LLMPolicy(cfg), LLMPolicy(cfg), LLMPolicy(cfg)
    tokens = torch.tensor([tiny.ids("1+2=abc")])
    untrained = policy.model(tokens).logits
    run_loop(cfg, policy, steps=3)
    synced.engine.update_weights(3, policy.model.state_dict())
    save_state(policy.state_dict(), "state")
    restored.load_state_dict(load_state("state"))
    policy.save_model("saved")
    assert AutoTokenizer.from_pretrained("saved").chat_template == tiny.TEMPLATE
    expected = policy.model(tokens).logits
    assert (expected - untrained).abs().max() > 0.1
    for model in (policy.model, synced.model, restored.model, AutoModelForCausalLM.from_pretrained("saved")):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_close(model(tokens).logits, expected)


def test_restored_policy_continues_bit_for_bit(make_cfg):
    cfg = make_cfg("train.lr=1e-2", "train.schedule=cosine", "train.steps=6")
    policy, restored = LLMPolicy(cfg), LLMPolicy(cfg)
    run_loop(cfg, policy, steps=3)
    save_state(policy.learn_mode.state_dict(), "state")
    restored.load_state_dict(load_state("state"))
    for learner in (policy, restored):
        run_loop(cfg, learner, steps=2)
    assert torch.equal(weights(policy), weights(restored))


@pytest.mark.parametrize("names", [["notes.txt"], ["config.json"], ["config.json", "notes.txt"]])
def test_saving_spares_a_folder_of_other_things(names, make_cfg, tmp_path):
    for name in names:
        (tmp_path / name).write_text("mine")
    for save in (LLMPolicy(make_cfg()).save_model, lambda folder: save_state({}, folder)):
        with pytest.raises(InputError, match="holds other files"):
            save(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == dict.fromkeys(names, "mine")


def test_hand_made_problems_get_their_own_groups_and_seeds(make_cfg):
    policy, drawn = LLMPolicy(make_cfg()), Problem("a", draw=0)
    replies = policy.rollout([drawn, drawn, Problem("a"), Problem("a")]) + policy.rollout([Problem("a")])
    groups = group_experiences(replies)
    assert len({str([row.completion_ids for row in group]) for group in groups}) == len(groups) == 5


def test_learner_uses_the_temperature_of_each_row(make_cfg):
    policy = LLMPolicy(make_cfg())
    ctx = OnlineRLContext(problems=[Problem("a")], collect_kwargs={"temperature": 0.5})
    mw.rollout_collector(make_cfg("rollout.max_new_tokens=2"), policy)(ctx)
    assert max(len(row.completion_ids) for row in ctx.trajectories) == 2
    batch = ctx.trajectories + policy.rollout([Problem("a")], 2, 2.0) + policy.rollout([Problem("a")], 1, 0.0)
    for row in batch:
        row.advantages = row.action_mask * 1.0
    assert policy.forward(collate(batch))["logprob_gap"] < 1e-5


def test_row_without_log_probs_is_on_policy_and_one_without_advantages_is_refused(make_cfg):
    policy = LLMPolicy(make_cfg())
    batch = sampled(policy)
    expected = gradient_of(policy, batch)[0]
    policy.version += 1
    batch[0].logprobs = None
    gradient, metrics = gradient_of(policy, batch)
    assert_close(gradient, expected)
    assert metrics["logprob_gap"] < 1e-5
    batch[0].advantages = None
    with pytest.raises(InputError, match="no advantages"):
        policy.forward(collate(batch))


def test_schedule_follows_the_steps_of_the_run_and_says_when_it_has_ended(make_cfg, caplog):
    policy = LLMPolicy(make_cfg("train.schedule=linear", "train.steps=2", "train.lr=1e-3"))
    rates = [policy.forward(collate(tiny.experiences(), step))["lr"] for step in (0, 0, 0, 1)]
    assert rates == [1e-3, 1e-3, 1e-3, 5e-4] and "has ended" not in caplog.text
    assert policy.forward(collate(tiny.experiences(), 2))["lr"] == 0 and "has ended" in caplog.text


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_schedule(schedule, expected, make_cfg):
    cfg = make_cfg(f"train.schedule={schedule}", "train.steps=6", "train.warmup_steps=2", "train.lr=1e-3")
    history = run_loop(cfg, LLMPolicy(cfg), steps=6)
    assert [metrics["lr"] * 1e3 for metrics in history] == pytest.approx(expected, rel=1e-5)
    assert schedule_factor(cfg.train, 100) == pytest.approx(1 if schedule == "constant" else 0)


def test_decay_needs_an_end(make_cfg):
    with pytest.raises(InputError, match=r"Set train\.steps"):
        LLMPolicy(make_cfg("train.schedule=linear"))


@pytest.mark.parametrize("limit", [0.01, None])
def test_gradient_is_clipped(limit, make_cfg):
    policy = LLMPolicy(make_cfg(f"train.max_grad_norm={limit}"))
    norm = policy.forward(collate(tiny.experiences()))["grad_norm"]
    moments = torch.cat(
        [moment["exp_avg"].flatten() for moment in policy.state_dict()["optimizer"]["moments"].values()]
    )
    assert norm > 0.1 and moments.norm().item() / 0.1 == pytest.approx(limit or norm, rel=1e-3)


@pytest.mark.parametrize("method", ["evaluate", "reference_logprobs", "teacher_logprobs"])
def test_an_idle_engine_sleeps_for_a_pass_without_gradient(method, make_cfg, monkeypatch):
    policy, rows, sleeps = LLMPolicy(make_cfg("algorithm.teacher_hint=answer")), tiny.experiences(), []
    monkeypatch.setattr(policy.engine, "sleep", lambda: sleeps.append(policy.engine.pending()))
    data = collate(rows) if method == "evaluate" else rows
    getattr(policy, method)(data)
    policy.engine.submit(Request([3, 4], 2))
    getattr(policy, method)(data)
    assert sleeps == [0]
