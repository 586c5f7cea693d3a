"""Episodes on their way to the learner: advantages, stores and whole runs."""

import asyncio
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
import torch
from playing import Countdown, play

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.buffer import ExperiencePipeline, RewardFilter, StoredRollouts
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.data import Experience, collate
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy


def episode(number, rewards, split=False, observation=2, states="abc", total=None):
    """Turns of two action tokens; in one row, or with `split` in one each."""
    rows, tokens, mask, turns = [], [], [], []
    for turn, reward in enumerate(rewards):
        tokens, mask = tokens + [9] * observation + [10, 11], mask + [0] * observation + [1, 1]
        turns = [*turns, {"end": len(tokens), "finish_reason": "stop", "reward": reward, "state": states[turn]}]
        if split or turn == len(rewards) - 1:
            fields = {"step": turn + 1 - len(turns), "turns": turns, "continued": turn < len(rewards) - 1}
            whole = sum(rewards) if total is None else total
            rows.append(Experience(tokens, mask, np.zeros(len(mask)), episode=number, reward=whole, **fields))
            tokens, mask, turns = [], [], []
    return rows


def advantages(rows, *overrides):
    ctx = OnlineRLContext(trajectories=rows)
    mw.advantage_estimator(load_config({}, overrides))(ctx)
    return np.concatenate([row.advantages[row.action_mask] for row in ctx.trajectories])[::2].tolist()


def seen_by_the_loss(cfg, rows, name):
    seen = {}

    def loss(logprob, action_mask, advantages, returns):
        seen.update(advantages=advantages[action_mask.bool()].tolist(), returns=returns[action_mask.bool()].tolist())
        return (logprob * advantages).sum(), {}

    policy = LLMPolicy(cfg, loss)
    if "values" in policy.inputs:
        policy.models.critic._module["head"]["bias"].data.fill_(0.5)
    policy.forward(collate(rows))
    return seen[name]


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("observation", [1, 30])
def test_returns_and_gae_step_over_observations(split, observation, make_cfg):
    rows = episode(0, [0, 1], split, observation)
    cfg = make_cfg("algorithm.name=reinforceplusplus", "algorithm.advantage_args={gamma: 0.5}")
    assert seen_by_the_loss(cfg, rows, "returns") == [0.125, 0.25, 0.5, 1]
    cfg = make_cfg("algorithm.name=ppo", "algorithm.advantage_args={gamma: 0.5, lam: 0.5}")
    # With every value at 0.5, the errors are -0.25 three times and then 0.5.
    assert seen_by_the_loss(cfg, rows, "returns") == [0.1796875, 0.21875, 0.375, 1]


@pytest.mark.parametrize("split", [False, True])
def test_step_rewards_reach_gae_and_a_further_reward_lands_on_the_last_token(split, make_cfg):
    rows = episode(0, [1, 2, 4], split, total=17) + episode(1, [3]) + episode(2, [5, 0], split)
    assert seen_by_the_loss(make_cfg("algorithm.name=ppo"), rows, "returns") == [
        17,
        17,
        16,
        16,
        14,
        14,
        3,
        3,
        5,
        5,
        0,
        0,
    ]


@pytest.mark.parametrize("split", [False, True])
def test_each_episode_counts_once_in_its_groups_baseline(split, make_cfg):
    def rows():
        return episode(0, [1, 1, 1], split) + episode(1, [0]) + episode(2, [0])

    expected = pytest.approx([2 / 3**0.5] * 3 + [-1 / 3**0.5] * 2, abs=1e-5)
    assert advantages(rows()) == expected
    assert advantages(rows(), "algorithm.name=multi_step_grpo") == expected
    assert seen_by_the_loss(make_cfg("algorithm.name=grpo_verl"), rows(), "advantages")[::2] == expected
    assert advantages(rows(), "algorithm.name=multi_step_grpo", "algorithm.advantage_args={enable_step_norm: true}")[
        2:4
    ] == pytest.approx([2 / 3**1.5, -1 / 3**0.5], abs=1e-5)


@pytest.mark.parametrize("split", [False, True])
def test_step_rewards_and_states_reach_gigpo(split):
    rows = episode(0, [4, 0, 0], split, states="abc") + episode(1, [0, 2], split, states="ab")
    # Episodes: +1 and -1. From a, the returns are 4 and 2; from b, 0 and 2; only one came to c.
    assert advantages(rows, "algorithm.name=gigpo") == pytest.approx([2, 0, 1, -2, 0], abs=1e-5)


def test_operators_keep_or_drop_whole_episodes_and_a_torn_one_is_refused():
    def bonus(experiences):
        for row in experiences:
            row.reward += 1
        return experiences, {}

    ctx = OnlineRLContext(trajectories=episode(0, [0, 0], True) + episode(1, [0, 1], True))
    mw.experience_operators({}, [RewardFilter(1), bonus])(ctx)
    assert [(row.episode, row.reward) for row in ctx.trajectories] == [(1, 2), (1, 2)]
    with pytest.raises(InputError, match="no longer whole"):
        advantages(episode(0, [0, 0], True)[:1] + episode(1, [1]))


def test_pipeline_counts_the_unscored_episodes_that_leave_before_the_advantages():
    def ones(experiences):
        for row in experiences:
            row.advantages = row.action_mask * row.reward
        return experiences, {}

    rows, buffer = episode(0, [1]) + episode(1, [0, 0], True), mw.experience_buffer({})
    rows[1].reward = rows[2].reward = None
    metrics = asyncio.run(ExperiencePipeline({}, ones, buffer).process(rows))
    assert [metrics[f"experience_pipeline/{name}_count"] for name in ("experience", "unscored")] == [1, 1]


def test_gradient_of_episodes_is_that_of_plain_transformers(make_cfg):
    policy = LLMPolicy(make_cfg("train.max_grad_norm=null"))
    ctx = OnlineRLContext(trajectories=play(policy, env=lambda: Countdown(counts=True)))
    mw.advantage_estimator(policy.cfg)(ctx)
    actual, metrics = tiny.gradient_of(policy, ctx.trajectories)
    policy.model.zero_grad()
    terms = [
        tiny.own_logprobs(policy.model, row) * torch.tensor(row.advantages[row.action_mask]) for row in ctx.trajectories
    ]
    (-torch.cat(terms).mean()).backward()
    tiny.assert_close(actual, torch.cat([parameter.grad.flatten() for parameter in policy.model.parameters()]))
    assert metrics["logprob_gap"] < 1e-5


@pytest.fixture
def command(model_dir):
    Path("mine.py").write_text(
        "from playing import Countdown\n"
        "async def forgetful(episode, env, turns):\n"
        "    game = env()\n"
        "    text = game.reset(seed=episode.seed)[0]\n"
        "    for _ in range(turns):\n"
        "        reply = await episode.reply([{'role': 'user', 'content': text}])\n"
        "        text, reward, *_ = await episode.call(game.step, reply.text)\n"
        "        episode.add_reward(reward)\n"
    )
    sizes = ["rollout.prompts_per_step=2", "rollout.max_new_tokens=4", "train.lr=0.01", "train.steps=12"]
    return ["train", f"model.path={model_dir()}", "model.device=cpu", "out=run", *sizes]


GAME = ["env=mine.py:Countdown", "env_args={counts: true}"]
FORGETFUL = ["workflow=mine.py:forgetful", "workflow_args={turns: 3}"]
OTHER_PRESETS = [
    *(pytest.param(preset, marks=pytest.mark.slow) for preset in ("gigpo", "ppo")),
    *(pytest.param(preset, marks=pytest.mark.extended) for preset in ("multi_step_grpo", "remax", "dapo")),
]


@pytest.mark.parametrize("more", [[], FORGETFUL], ids=["one_row", "several_rows"])
@pytest.mark.parametrize("name", ["grpo", *OTHER_PRESETS])
def test_return_rises_from_the_command(name, more, command):
    assert main([*command, *GAME, *more, f"algorithm.name={name}", "eval.seeds=16"]) == 0
    before, after = tiny.read_jsonl("run/evals.jsonl")
    assert after["mean@1_low"] > before["mean@1_high"] and after["problems"] == 16
    first = tiny.read_jsonl("run/metrics.jsonl")[0]
    assert first["mean_turns"] == 3 and first["rewritten_histories"] == first["samples"] * 2 * bool(more)
    logged = [
        record for record in tiny.read_jsonl("run/rollouts.jsonl") if record["step"] == 1 and "continued" not in record
    ]
    assert first["reward"] == pytest.approx(fmean(record["reward"] for record in logged)) and logged[0]["prompt"]


def test_episodes_pass_through_every_store_and_train_again(command):
    stores = ["buffer.storage_type=sql", "buffer.input_save_path=store.jsonl", "train.steps=1"]
    assert main([*command, *GAME, *FORGETFUL, "algorithm.name=gigpo", *stores]) == 0

    def fields(source):
        return [(e.turns, e.continued, e.messages, e.step, e.reward) for group in StoredRollouts(source) for e in group]

    assert fields("run") == fields("store.jsonl") == fields("sqlite:///run/buffer.db") and len(fields("run")) == 48
    assert main([*command, "data.rollouts_path=run", "algorithm.name=gigpo", "train.steps=1", "out=again"]) == 0
    old, new = (tiny.read_jsonl(f"{name}/metrics.jsonl")[0] for name in ("run", "again"))
    assert (new["reward"], new["grad_norm"]) == pytest.approx((old["reward"], old["grad_norm"]), rel=1e-3)


def test_eval_seeds_beside_task_sets_points_to_eval_sets(command, capsys):
    sets = "data.tasksets=[{env: 'mine.py:Countdown', seeds: 4}]"
    advice = "[{env: 'mine.py:Countdown', seeds: 2}]"
    assert main([*command, sets, "eval.seeds=2"]) and f'eval.sets="{advice}"' in capsys.readouterr().err
    assert main([*command, sets, f"eval.sets={advice}", "train.steps=1"]) == 0


def test_each_task_set_has_its_own_workflow(command):
    tiny.write_jsonl("sums.jsonl", tiny.rows(4))
    sets = "data.tasksets=[{path: sums.jsonl}, {env: 'mine.py:Countdown', seeds: 4}]"
    assert main([*command, sets, "train.steps=1", "rollout.prompts_per_step=8"]) == 0
    kinds = {
        (record["taskset"], len(record.get("turns", [])), record["reward"] > 1)
        for record in tiny.read_jsonl("run/rollouts.jsonl")
    }
    assert kinds == {(0, 0, False), (1, 3, True)}
