import asyncio
import math
from fractions import Fraction

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainerState

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data import Experience, load_problems
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.numeric import final_number, reference_number


def reply(group=0, reward=None, **fields):
    return Experience([1, 9, 10], [0, 1, 1], group=group, reward=reward, **fields)


def scored(reward, rows=({"prompt": "p"},) * 2, cfg=None, finish=("stop", "stop")):
    problems = load_problems(cfg, rows)
    replies = [
        reply(problem=each, completion="12", finish_reason=end) for each, end in zip(problems, finish, strict=True)
    ]
    ctx = OnlineRLContext(trajectories=replies, train_iter=7)
    mw.reward_mapper(cfg, reward)(ctx)
    return ctx


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("14 * 4 = 56.", 56),
        ("It costs $1,234.50", Fraction(2469, 2)),
        ("so -3", -3),
        ("a loss of -$3", -3),
        ("\u22127", -7),
        ("10-3", None),
        ("1,2,3", None),
        ("1,2345", Fraction("1.2345")),
        ("about .5", Fraction(1, 2)),
        ("Done.5", 5),
        ("3/4 of it", Fraction(3, 4)),
        ("1e3", 1000),
        ("<answer>4</answer> in 3 steps", 4),
        ("#### 72\nThat took 3 steps", 72),
        ("#### Step 1\nIt is 9", 9),
        ("\\boxed{\\frac{1}{2}} after 3 tries", Fraction(1, 2)),
        ("#### 2. Add them\nIt is 9", 9),
        ("#### 72.", 72),
        ("2\\frac{1}{2}", 2.5),
        ("\\boxed{72 \\text{ clips}} in 2 months", 72),
        ("\\boxed{90^\\circ}", 90),
        ("\\boxed{3\\sqrt{2}}", None),
        ("1/0", None),
        ("no idea", None),
        pytest.param("9" * 5000, 10**5000 - 1, id="long"),
    ],
)
def test_final_number(text, expected):
    assert final_number(text) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("a <<48/2=24>>24\n#### 1,080", 1080),
        (7, 7),
        (1e-07, Fraction(1, 10**7)),
        ("-2.50", -2.5),
        ("$5", 5),
        ("1\u00bd", 1.5),
        ("3 cm", 3),
        ("x = 5.", 5),
        ("So \\boxed{12\\%}.", 12),
    ],
)
def test_reference_number(answer, expected):
    assert reference_number(answer) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "Paris",
        "2 or 3",
        "\\sqrt{2}",
        "2\\pi",
        "2\u03c0",
        "3i",
        "sqrt(2)",
        "5 million",
        "\\boxed{3\\sqrt{2}}",
        "x2",
        "1,5",
        "",
        None,
        True,
        [1],
        math.nan,
    ],
)
def test_unclear_reference_is_refused(answer):
    with pytest.raises(ValueError, match="not one number"):
        reference_number(answer)


def test_column_that_only_some_rows_have_is_none_in_the_others():
    replies = [reply(problem=load_problems({}, [{"prompt": "p"}, {"prompt": "p", "hint": 1}])[0])]
    mw.reward_mapper({}, lambda hint: [hint == [None]])(OnlineRLContext(trajectories=replies))
    assert replies[0].reward == 1


def test_numeric_reward_reads_the_named_column():
    rows = [{"prompt": "p", "answer": 1, "gold": gold} for gold in (12, 13)]
    ctx = scored("numeric", rows, {"data.answer_key": "gold"})
    assert [each.reward for each in ctx.trajectories] == [1, 0]


@pytest.mark.parametrize("chat", [False, True])
def test_reward_gets_trl_arguments_in_the_shape_of_the_dataset(chat):
    prompt, seen = [{"role": "user", "content": "p"}] if chat else "p", {}

    def reward(log_extra, log_metric, **kwargs):
        seen.update(kwargs)
        log_extra("note", ["x", "y"])
        log_metric("acc", 0.25)
        return torch.tensor([1, 0])

    ctx = scored(reward, [{"prompt": prompt, "level": 1}, {"prompt": prompt}])
    assert seen["prompts"] == [prompt] * 2 and seen["level"] == [1, None] and seen["completion_ids"] == [[9, 10]] * 2
    assert seen["completions"] == [[{"role": "assistant", "content": "12"}] if chat else "12"] * 2
    assert isinstance(seen["trainer_state"], TrainerState) and seen["trainer_state"].global_step == 7
    assert [each.info for each in ctx.trajectories] == [{"note": "x"}, {"note": "y"}]
    assert ctx.info_for_logging == {"reward": 0.5, "reward_std": 0.5, "unscored": 0, "rewards/acc": 0.25}


def test_async_reward_works_inside_a_running_loop():
    async def reward(completions):
        await asyncio.sleep(0)
        return [len(each) for each in completions]

    async def cell():
        return scored(reward)

    assert asyncio.run(cell()).info_for_logging["reward"] == 2


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1], "list of 2 values"),
        (lambda completions: 1.0, "list of 2 values"),
        (lambda completions: ["1", "0"], "Return numbers"),
        (lambda completions, solution: [1, 1], "needs 'solution', which is neither a column"),
    ],
)
def test_bad_reward_is_explained(reward, message):
    with pytest.raises(InputError, match=message):
        scored(reward)


def test_reward_error_is_never_a_quiet_zero():
    with pytest.raises(ZeroDivisionError):
        scored(lambda completions: 1 / 0)


def test_groups_go_by_id_and_equal_or_lone_rewards_get_no_advantage():
    rewards = {"five": [1, 0, 0, 0.5, 1], "two": [0.9, 0.9], "one": [1]}
    replies = [reply(group, reward) for group, values in rewards.items() for reward in values]
    ctx = OnlineRLContext(trajectories=[replies[index] for index in (5, 0, 7, 3, 1, 6, 4, 2)])
    mw.advantage_estimator({})(ctx)
    assert [each.advantages[-1] for each in replies[:5]] == pytest.approx([1, -1, -1, 0, 1], abs=1e-5)
    assert not np.any([each.advantages for each in replies[5:]])
    assert len(ctx.trajectories) == 8 and ctx.info_for_logging["groups_with_signal"] == 1 / 3


@given(st.floats(-1e6, 1e6), st.integers(2, 16))
def test_equal_rewards_give_exactly_zero(reward, size):
    ctx = OnlineRLContext(trajectories=[reply(0, reward) for _ in range(size)])
    mw.advantage_estimator({})(ctx)
    assert not np.any([each.advantages for each in ctx.trajectories])


def test_unscored_replies_leave_the_baseline_and_are_counted(caplog):
    ctx = scored(lambda completions: [1, None, 0, math.nan], [{"prompt": "p"}] * 4, finish=["stop"] * 4)
    replies = list(ctx.trajectories)
    mw.advantage_estimator({})(ctx)
    assert [each.reward for each in replies] == [1, None, 0, None]
    assert [each.advantages[-1] for each in ctx.trajectories] == pytest.approx([0.5**0.5, -(0.5**0.5)], abs=1e-5)
    assert replies[1].advantages is None and replies[3].advantages is None
    assert (ctx.info_for_logging["unscored"], ctx.info_for_logging["reward"]) == (2, 0.5)
    assert "2 of 4 replies have no score" in caplog.text


@pytest.mark.parametrize(("policy", "expected"), [("score", 3), ("zero", 0), ("drop", None)])
def test_truncation_policy_is_explicit(policy, expected):
    cfg = {"rollout.on_truncation": policy}
    ctx = scored(lambda completions: [3] * len(completions), cfg=cfg, finish=("length", "stop"))
    assert [(each.reward, each.finish_reason) for each in ctx.trajectories] == [(expected, "length"), (3, "stop")]


@pytest.mark.parametrize(
    ("overrides", "reward", "words"),
    [
        (["rollout.max_new_tokens=1"], 0, ["equal rewards (0)", "were truncated", "rollout.max_new_tokens (now 1)"]),
        (["rollout.max_new_tokens=400"], 1, ["equal rewards (1)"]),
        (["rollout.max_new_tokens=400", "rollout.samples_per_prompt=1"], 1, ["rollout.samples_per_prompt"]),
        (["rollout.max_new_tokens=400"], None, ["no reply has a score"]),
    ],
)
def test_step_without_signal_says_why(overrides, reward, words, make_cfg, caplog):
    cfg = make_cfg(*overrides)
    (metrics,) = tiny.run_loop(cfg, LLMPolicy(cfg), lambda completions: [reward] * len(completions))
    (message,) = [each for each in caplog.messages if "no learning signal" in each]
    assert all(each in message for each in words)
    assert ("truncated" in message) == (metrics["truncated"] > 0) and metrics["groups_with_signal"] == 0
