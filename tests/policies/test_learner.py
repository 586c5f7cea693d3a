"""What the presets need beyond a loss: a critic, a teacher, baselines, expert rows, refills and mini-batches."""

import numpy as np
import pytest
import tiny
import torch
from tiny import assert_close, run_loop
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data import Experience, Problem, collate, group_experiences
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.policies.advantages import ADVANTAGE_FN, RLOOAdvantageFn, TokenAdvantageFn
from ding_llm.policies.losses import masked_mean
from ding_llm.storage import load_state, save_state


def rewarded(rows=None):
    rows = rows or tiny.experiences()
    for index, row in enumerate(rows):
        row.reward, row.advantages = float(index % 3), None
    return rows


def prepared(policy, rows):
    return policy._learner.prepare(collate(rows), policy.version).batch


def collect(*steps, max_step=1):
    with task.start(ctx=OnlineRLContext()):
        for step in steps:
            task.use(step)
        task.run(max_step)
    return task.ctx


@pytest.mark.parametrize("name", ["ppo", "reinforceplusplus"])
def test_observation_tokens_change_no_return(name, make_cfg):
    policy, results = LLMPolicy(make_cfg(f"algorithm.name={name}", "algorithm.advantage_args.gamma=0.5")), []
    for observation in (1, 9):
        mask = [0, 1, 1] + [0] * observation + [1] + [0] * observation
        batch = prepared(policy, [Experience([9] * len(mask), mask, reward=1.0)])
        results.append(batch["advantages"][batch["action_mask"].bool()])
        assert batch["returns"].tolist() == [[0.25, 0.5] + [0] * observation + [1]]
    assert_close(*results)


def test_gae_steps_over_the_values_of_observations():
    fn = ADVANTAGE_FN.get("ppo")(gamma=0.5, lam=0.5)
    fields = {"action_mask": [1, 0, 0, 1], "values": [0.25, 9, 9, 0.5], "token_level_rewards": [0, 0, 0, 1]}
    result = fn({name: torch.tensor([values]) for name, values in fields.items()})[0]
    assert result["returns"].tolist() == [[0.5 * 0.5 + 0.25 * 0.5, 0, 0, 1]]


def test_critic_learns_the_returns_alike_on_every_path(make_cfg):
    results = []
    for fast, budget in ((True, 10_000), (True, 1), (False, 30)):
        settings = [f"model.fast_path={fast}", f"train.tokens_per_microbatch={budget}", "train.lr=0", "critic.lr=1e-2"]
        policy, batch = LLMPolicy(make_cfg("algorithm.name=ppo", *settings)), collate(rewarded())
        history = [policy.forward(batch) for _ in range(25 if budget > 30 else 3)]
        results.append(torch.tensor([[metrics["vf_loss"], metrics["critic/grad_norm"]] for metrics in history[:3]]))
        assert (
            budget <= 30
            or history[0]["critic/explained_variance"] == 0 < 0.3 < history[-1]["critic/explained_variance"]
        )
    assert_close(results[1], results[0], 1e-3)
    assert_close(results[2], results[0], 1e-3)


def test_value_of_a_token_does_not_see_that_token(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.name=ppo", "critic.lr=1e-2"))
    policy.forward(collate(rewarded()))
    values = prepared(policy, [Experience([1, 9, token, 9], [0, 0, 1, 1], reward=0.0) for token in (10, 11)])["values"]
    assert values[0, 0] == values[1, 0] != 0 and values[0, 1] != values[1, 1]


@pytest.mark.parametrize("lora", ["null", "4"])
def test_critic_and_adaptive_kl_are_restored_bit_for_bit(lora, make_cfg):
    settings = [
        "algorithm.kl_penalty_coef=0.1",
        "algorithm.kl_penalty_target=1e-3",
        "algorithm.kl_penalty_horizon_samples=10",
    ]
    cfg = make_cfg("algorithm.name=ppo", "train.lr=1e-2", "train.minibatches=2", f"lora.rank={lora}", *settings)
    policy, restored = LLMPolicy(cfg), LLMPolicy(cfg)
    coefs = [metrics["kl_penalty/kl_coef"] for metrics in run_loop(cfg, policy, steps=3)]
    assert coefs[:2] == pytest.approx([0.1, 0.1 * (1 - 0.2 * 8 / 10)])
    save_state(policy.state_dict(), "state")
    restored.load_state_dict(load_state("state"))
    first, second = (run_loop(cfg, learner, steps=2)[-1] | {"rollout_time": 0} for learner in (policy, restored))
    assert first == second


def test_kl_penalty_is_taken_from_each_tokens_reward(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.name=rloo", "algorithm.kl_penalty_coef=0.5"))
    policy.model.lm_head.weight.data *= 2
    rows, start = rewarded(policy.rollout([Problem("a")])), AutoModelForCausalLM.from_pretrained(policy.cfg.model.path)
    batch = prepared(policy, rows)
    for row, rewards in zip(rows, batch["token_level_rewards"], strict=True):
        expected = -0.5 * (tiny.own_logprobs(policy.model, row) - tiny.own_logprobs(start, row))
        expected[-1] += row.reward
        assert_close(rewards[: len(expected)], expected)


@pytest.mark.parametrize("fast", [True, False])
def test_own_token_advantage_is_given_what_it_names(fast, make_cfg, model_dir):
    seen = {}

    class Spy(TokenAdvantageFn):
        def compute(self, teacher_logprobs, old_logprob, entropy, necs):
            seen.update(locals())
            return {"advantages": entropy}, {"mine": 1.0}

    teacher, rows = model_dir("qwen2"), tiny.experiences()
    cfg = make_cfg(
        f"algorithm.teacher_path={teacher}", f"model.fast_path={fast}", "train.lr=0", "rollout.temperature=0.5"
    )
    policy = LLMPolicy(cfg, advantage_fn=Spy())
    assert policy.forward(collate(rows))["mine"] == 1
    row, mask = rows[1], collate(rows).action_mask[1].bool()
    probs = (policy.model(torch.tensor(row.tokens[None, :-1]).long()).logits[0][row.action_mask[1:]] / 0.5).softmax(-1)
    entropy = -(probs * probs.log()).sum(-1)
    assert_close(seen["entropy"][1][mask], entropy)
    assert_close(seen["necs"][1][mask], (probs**2 * (entropy[:, None] + probs.log())).sum(-1))
    assert_close(seen["old_logprob"][1][mask], tiny.own_logprobs(policy.model, row, 0.5))
    assert_close(
        seen["teacher_logprobs"][1][mask], tiny.own_logprobs(AutoModelForCausalLM.from_pretrained(teacher), row, 0.5)
    )


def test_teacher_with_another_vocabulary_is_refused(make_cfg, tmp_path):
    path = tiny.save_model(tmp_path / "teacher")
    file = tmp_path / "teacher/tokenizer.json"
    file.write_text(file.read_text().replace('"h"', '"z"'))
    with pytest.raises(InputError, match="another vocabulary"):
        LLMPolicy(make_cfg("algorithm.name=jsd", f"algorithm.teacher_path={path}")).rollout([Problem("a")])


def test_advantage_function_in_the_wrong_place_is_refused():
    with pytest.raises(InputError, match=r"LLMPolicy\(advantage_fn=\)"):
        mw.advantage_estimator({}, RLOOAdvantageFn())
    with pytest.raises(InputError, match="advantage_estimator"):
        LLMPolicy({}, advantage_fn=ADVANTAGE_FN.get("grpo")())


@pytest.mark.parametrize(("name", "words"), [("remax", "Use greedy_baseline"), ("mix", "Use expert_mixer")])
def test_missing_middleware_is_named(name, words, make_cfg):
    cfg = make_cfg(f"algorithm.name={name}")
    with pytest.raises(InputError, match=words):
        run_loop(cfg, LLMPolicy(cfg))


def test_remax_subtracts_the_reward_of_the_greedy_reply(make_cfg):
    cfg = make_cfg("algorithm.name=remax", "data.shuffle=false", "rollout.prompts_per_step=3")
    policy = LLMPolicy(cfg)

    def reward(completion_ids, answer):
        return [
            None if number == 2 and len(answer) == 3 else sum(ids)
            for ids, number in zip(completion_ids, answer, strict=True)
        ]

    steps = [mw.problem_fetcher(cfg, tiny.rows()), mw.rollout_collector(cfg, policy), mw.reward_mapper(cfg, reward)]
    ctx = collect(*steps, mw.greedy_baseline(cfg, policy, reward))
    assert (len(ctx.trajectories), ctx.info_for_logging["groups_without_baseline"]) == (8, 1)
    for row, advantages in zip(ctx.trajectories, prepared(policy, ctx.trajectories)["advantages"], strict=True):
        prompt = torch.tensor(row.tokens[None, ~row.action_mask]).long()
        greedy = policy.model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
        assert advantages[0] == row.reward - greedy.sum()


@pytest.mark.parametrize("advantage", ["grpo", "reinforceplusplus"])
def test_expert_rows_join_the_batch_and_leave_the_advantages_alone(advantage, make_cfg):
    cfg = make_cfg("algorithm.name=mix", f"algorithm.advantage={advantage}", "algorithm.expert_data_ratio=0.2")
    policy, rows = LLMPolicy(cfg), tiny.experiences() if advantage == "grpo" else rewarded()
    ctx = OnlineRLContext(train_data=collate(rows, step=0))
    mw.expert_mixer(cfg, [{"prompt": "a", "response": "b" * 20}])(ctx)
    batch = policy._learner.prepare(ctx.train_data, 0).batch
    assert batch["expert_mask"].tolist() == [False] * 6 + [True] * 2 and len(batch["group"].unique()) == 4
    assert batch["action_mask"][6:].sum() == 2 * 21 and not batch["advantages"][6:].any()
    alone = prepared(LLMPolicy(make_cfg(f"algorithm.advantage={advantage}")), rows)["advantages"]
    assert_close(batch["advantages"][:6, : alone.shape[1]], alone)


def test_minibatches_hold_whole_groups_and_the_log_probs_from_before_any_update(make_cfg, caplog):
    seen = []

    def loss(logprob, old_logprob, action_mask, group, expert_mask):
        if not logprob.requires_grad:
            seen.append((group.tolist(), expert_mask.sum(), old_logprob.sum(), (logprob - old_logprob).abs().max()))
        return -masked_mean(logprob, action_mask)

    policy = LLMPolicy(make_cfg("train.epochs_per_batch=3", "train.minibatches=2", "train.lr=1e-2"), loss)
    rows = tiny.experiences([3] * 12, group_size=2)
    for row in rows:
        row.extras["expert_mask"] = row.group >= 4
    before = sum(tiny.own_logprobs(policy.model, row).sum().item() for row in rows)
    assert len(policy.forward(collate(rows))) == 6 and policy.version == 1
    groups, experts, old, moved = zip(*seen, strict=True)
    for first in (0, 2, 4):
        assert sorted(groups[first] + groups[first + 1]) == [row.group for row in rows]
        assert not set(groups[first]) & set(groups[first + 1]) and old[first] + old[first + 1] == pytest.approx(before)
    assert (
        set(map(int, experts)) == {2} and len(set(map(tuple, groups))) > 2 and moved[0] < 1e-5 < 0.01 < min(moved[1:])
    )
    assert len(policy.forward(collate(rows[:2]))) == 3 and "too few groups" in caplog.text


def refilled(cfg, solvable):
    def reward(answer):
        return [index % 2 if number in solvable else 1 for index, number in enumerate(answer)]

    rows = [{"prompt": "a", "answer": number} for number in range(10)]
    steps = mw.problem_fetcher(cfg, rows), mw.rollout_collector(cfg, LLMPolicy(cfg)), mw.reward_mapper(cfg, reward)
    refiller = mw.group_refiller(cfg, *steps)
    return collect(refiller, mw.advantage_estimator(cfg)), refiller


def test_dapo_refills_groups_whose_raw_rewards_are_equal(make_cfg, caplog):
    ctx, refiller = refilled(make_cfg("algorithm.name=dapo", "data.shuffle=false"), {1, 4, 5})
    assert [group[0].problem.answer for group in group_experiences(ctx.trajectories)] == [1, 4, 5]
    counts = {name: ctx.info_for_logging[name] for name in ("refills", "dropped_groups", "samples", "raw_reward")}
    assert counts == {"refills": 2, "dropped_groups": 3, "samples": 24, "raw_reward": 0.75}
    assert len(ctx.rollouts) == ctx.env_step == 24 and refiller.state_dict()["0"]["position"] == 6
    assert "Only" not in caplog.text


@pytest.mark.parametrize(("setting", "groups"), [("algorithm.max_refills=1", 4), ("data.epochs=1", 10)])
def test_refilling_ends_and_says_so(setting, groups, make_cfg, caplog):
    ctx, _ = refilled(make_cfg("algorithm.name=dapo", "algorithm.max_refills=99", setting), set())
    assert ctx.trajectories == [] and f"Only 0 of {groups} groups" in caplog.text


def test_overlong_replies_lose_reward():
    replies = [Experience([9] * (size + 1), [0] + [1] * size) for size in (3, 16, 17, 20)]
    cfg = {"algorithm.name": "dapo", "rollout.max_new_tokens": 20}
    mw.reward_mapper(cfg, lambda completions: [1] * 4)(OnlineRLContext(trajectories=replies))
    assert [row.reward for row in replies] == [1, 1, 0.75, 0]


def test_implicit_kl_is_taken_from_the_reward(make_cfg):
    cfg = make_cfg("algorithm.implicit_kl_coef=0.1")
    with pytest.raises(InputError, match="policy="):
        mw.reward_mapper(cfg)
    policy, start = LLMPolicy(cfg), AutoModelForCausalLM.from_pretrained(cfg.model.path)
    policy.model.lm_head.weight.data *= 2
    ctx = OnlineRLContext(trajectories=policy.rollout([Problem("a")]))
    mw.reward_mapper(cfg, lambda completions: [1, 1, 1, None], policy=policy)(ctx)
    for row in ctx.trajectories[:3]:
        x = (tiny.own_logprobs(start, row) - tiny.own_logprobs(policy.model, row)).detach()
        assert row.reward == pytest.approx(1 - 0.1 * (x.exp() - x - 1).sum().item(), rel=1e-4) and row.reward < 0.999
    assert ctx.trajectories[3].reward is None and ctx.info_for_logging["raw_reward"] == 1


def test_extras_become_fields_of_the_batch():
    first = Experience([1, 2, 3], [0, 1, 1], extras={"flag": True, "number": 2, "each": [7, 8, 9]})
    batch = collate([first, Experience([1, 2], [0, 1])])
    assert batch.flag.tolist() == [True, False]
    np.testing.assert_equal(batch.number.numpy(), [2, np.nan])
    np.testing.assert_equal(batch.each.numpy(), [[8, 9], [np.nan, 0]])


def test_critic_does_not_learn_from_expert_rows(make_cfg):
    cfg, losses = make_cfg("algorithm.name=mix", "algorithm.advantage=ppo"), []
    for reply in ("b", "b" * 20):
        ctx = OnlineRLContext(train_data=collate(rewarded()))
        mw.expert_mixer(cfg, [{"prompt": "a", "solution": reply}])(ctx)
        losses.append(LLMPolicy(cfg).forward(ctx.train_data)["vf_loss"])
    assert losses[0] == pytest.approx(losses[1]) and losses[0] > 0


def test_rounding_in_the_sampler_is_no_kl_to_penalise(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.name=grpo_verl", "algorithm.kl_penalty_coef=0.1"))
    rows = policy.rollout([Problem("a")])
    for index, row in enumerate(rows):
        row.reward, row.logprobs = 0.0, row.logprobs + 0.01 * index * row.action_mask
    batch = collate(rows)
    batch.action_mask = batch.action_mask.bool()
    assert policy.forward(batch)["grad_norm"] == 0
