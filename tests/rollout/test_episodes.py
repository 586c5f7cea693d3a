"""Playing episodes: what is recorded, the limits, failures, and the cache across turns."""

import asyncio
import random
import signal
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cloudpickle
import math_verify
import numpy as np
import pytest
import tiny
import torch
from playing import Countdown, play, seeds, shown

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm._core.call_hook import raise_in_thread
from ding_llm.data import Problem, group_experiences, split_episodes
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import WORKFLOW, Workflows
from ding_llm.rollout.episodes import own_random


@pytest.fixture
def make_policy(make_cfg):
    return lambda *overrides: LLMPolicy(make_cfg(*overrides))


def assert_true_context(policy, rows):
    for row in rows:
        with torch.no_grad():
            expected = tiny.own_logprobs(policy.model, row).numpy()
        assert row.logprobs[row.action_mask] == pytest.approx(expected, abs=1e-4)


def collect(policy, problems=None, **how):
    ctx = OnlineRLContext(problems=problems or seeds(2))
    mw.rollout_collector(policy.cfg, policy, **how)(ctx)
    return ctx


def test_episode_is_one_row_in_which_only_replies_are_trained(scripted):
    policy = scripted(["one", "two"], "data.system_prompt=S")
    (row,) = play(policy, 1, env=lambda: Countdown(2))
    assert shown(policy.tokenizer, row) == (
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\n850?<|im_end|>\n<|im_start|>assistant\n«one<|im_end|>»\n"
        "<|im_start|>user\n1=<|im_end|>\n<|im_start|>assistant\n«two<|im_end|>»"
    )
    assert (row.reward, [turn["reward"] for turn in row.turns], row.completion) == (3, [1, 2], "two")
    assert [each["content"] for each in row.messages] == ["850?", "one", "1=", "two", "2="]


def test_model_without_a_template_gets_plain_text(scripted):
    policy = scripted(["one", "two"], template=(None, "</s>"))
    (row,) = play(policy, 1, env=lambda: Countdown(2))
    assert shown(policy.tokenizer, row) == "850?«one</s>»\n1=«two</s>»"


@pytest.mark.parametrize("fast", [True, False])
def test_sampled_ids_stay_although_they_do_not_survive_decoding(fast, make_policy):
    policy = make_policy(f"model.fast_path={fast}")
    rows = play(policy, 3, env=Countdown)
    assert len(rows) == 12 and {len(row.turns) for row in rows} == {3}
    # Special tokens are missing from the text, so tokenising it again would give other ids.
    assert sum(token in (0, 1, 3, 4, 5, 6) for row in rows for token in row.completion_ids) > 10
    assert {turn["finish_reason"] for row in rows for turn in row.turns} == {"stop", "length"}
    assert_true_context(policy, rows)


def test_template_that_drops_earlier_thinking_starts_new_rows(scripted):
    replies = ["<think>\nhm\n</think>\n\none", "two", "three"]
    policy = scripted(replies, template=("qwen3",))
    first, second = rows = play(policy, 1, env=Countdown)
    opening = "<|im_start|>user\n850?<|im_end|>\n<|im_start|>assistant\n"
    assert shown(policy.tokenizer, first) == f"{opening}«{replies[0]}<|im_end|>»"
    assert shown(policy.tokenizer, second) == (
        f"{opening}one<|im_end|>\n<|im_start|>user\n1=<|im_end|>\n<|im_start|>assistant\n«two<|im_end|>»\n"
        "<|im_start|>user\n2=<|im_end|>\n<|im_start|>assistant\n«three<|im_end|>»"
    )
    assert [(each.step, each.continued, each.reward) for each in rows] == [(0, True, 6), (1, False, 6)]


def test_rewritten_rows_have_the_context_of_their_sampling(make_policy):
    policy = make_policy()
    policy.tokenizer.chat_template = tiny.TEMPLATE.replace("m.content", "m.content.replace('a', '')")
    try:
        rows = play(policy, 4, env=Countdown)
    finally:
        policy.tokenizer.chat_template = tiny.TEMPLATE
    assert len(rows) > 16 and [sum(len(row.turns) for row in each) for each in split_episodes(rows)] == [3] * 16
    assert_true_context(policy, rows)


@pytest.mark.parametrize(
    "template",
    [("qwen2_5",), ("llama3_1", "<|eot_id|>"), ("gemma3", "<end_of_turn>"), ("phi3", "<|end|>"), ("mistral", "</s>")],
)
def test_real_templates_see_the_conversation_that_they_would_render(template, scripted):
    policy = scripted(["one", "two", "three"], template=template)
    rows = play(policy, 1, env=Countdown)
    expected = policy.tokenizer.apply_chat_template(rows[-1].messages[:-2], add_generation_prompt=True, tokenize=False)
    end = template[-1] if template[1:] else "<|im_end|>"
    # Mistral's puts a space before a reply, which was not sampled.
    assert policy.tokenizer.decode(rows[-1].tokens) == f"{expected}three{end}".replace("[/INST] ", "[/INST]")
    assert len(rows) == 1


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_each_token_goes_through_the_model_once(architecture, model_dir):
    policy, seen = LLMPolicy(tiny.config(model_dir(architecture))), []
    assert not policy.engine.pending()  # Its trial is over before the count begins.
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))
    (row,) = play(policy, 1, 1, env=lambda: Countdown(8))
    assert len(row.turns) == 8 and sum(seen) == len(row.tokens) - 1  # Nothing follows the last.
    seen.clear()
    rows = play(policy, 3, env=lambda: Countdown(8))
    assert sum(seen) < sum(len(each.tokens) - 1 for each in rows)
    assert not policy.engine._decoder._pool.capacity
    assert_true_context(policy, rows)


def test_episodes_depend_on_their_seeds_alone(make_policy):
    def tokens(problems, *overrides):
        return [each.tokens.tolist() for each in play(make_policy(*overrides), problems, env=Countdown)]

    together = tokens(seeds(3))
    assert len(set(map(tuple, together))) == 12
    assert tokens(seeds(3)[1:2]) == together[4:8]
    assert tokens(seeds(3), "rollout.max_concurrent_episodes=2", "rollout.max_concurrent_samples=1") == together


def test_repeatable_gives_the_same_bits_with_slow_steps(make_policy):
    class Slow(Countdown):
        def step(self, action):
            time.sleep(random.SystemRandom().random() * 0.4)
            return super().step(action)

    first, second = (play(make_policy("rollout.repeatable=true"), env=env) for env in (Countdown, Slow))
    assert all(np.array_equal(one.logprobs, other.logprobs) for one, other in zip(first, second, strict=True))


def test_slow_step_holds_no_other_episode_up(make_policy):
    closed = threading.Semaphore(0)

    class FirstWaitsForTheOthers(Countdown):
        def reset(self, *, seed=None, options=None):
            self.first = seed == 0
            return super().reset(seed=seed)

        def step(self, action):
            if self.first and not self.turn:
                assert all(closed.acquire(timeout=20) for _ in range(3))
            return super().step(action)

        def close(self):
            closed.release()

    assert [each.reward for each in play(make_policy(), 4, 1, env=FirstWaitsForTheOthers)] == [6] * 4


def test_group_shares_its_start_and_a_row_gives_the_options(make_policy):
    class Echo(Countdown):
        def reset(self, *, seed=None, options=None):
            return f"{options['level']} {super().reset(seed=seed)[0]}", {}

    problems = [Problem("ab", row={"level": 7}, draw=draw) for draw in (0, 1)]
    starts = [each.messages[0]["content"] for each in play(make_policy(), problems, env=Echo)]
    assert len(set(starts[:4])) == len(set(starts[4:])) == 1 and starts[0] != starts[4]
    assert starts[0].startswith("ab\n\n7 ")


def test_episodes_that_began_differently_are_not_one_group(make_policy, caplog):
    class Unseeded(Countdown):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return next(openings), {}

    openings = iter("1212")
    rows = play(make_policy(), [Problem("")], env=Unseeded)
    assert [[row.messages[0]["content"] for row in group] for group in group_experiences(rows)] == [
        ["1"] * 2,
        ["2"] * 2,
    ]
    assert "began in 2 ways" in caplog.text


def test_global_random_gives_each_episode_its_own_stream(make_policy):
    class Global(Countdown):
        def __init__(self):
            super().__init__()
            time.sleep(random.random() / 100)

        def reset(self, *, seed=None, options=None):
            random.seed(seed)
            time.sleep(0.002)
            return super().reset(seed=seed)

        def step(self, action):
            return "1", random.random(), *super().step(action)[2:]

    before = random.getstate()
    for row in play(make_policy(), 3, env=Global):
        stream = random.Random(row.problem.row["seed"])
        assert [turn["reward"] for turn in row.turns] == [stream.random() for _ in range(3)]
    assert random.getstate() == before


@pytest.mark.parametrize("module", [random, np.random])
@pytest.mark.parametrize("where", ["init", "later reset", "later step"])
def test_draw_is_isolated_wherever_it_first_comes(where, module, scripted, monkeypatch):
    monkeypatch.setattr(own_random, "_TRIAL_S", 60)  # So that a busy machine does not end the trial.

    class Global(Countdown):
        def __init__(self):
            super().__init__()
            self.secret = module.random() if where == "init" else 0

        def reset(self, *, seed=None, options=None):
            self.secret += module.random() if where == "later reset" and seed else 0
            return super().reset(seed=seed)

        def step(self, action):
            self.secret += module.random() if where == "later step" and self.turn == 1 else 0
            return "1", self.secret, *super().step(action)[2:]

    rewards = [row.reward for row in play(scripted(lambda _: "a"), 3, 2, env=Global)]
    assert rewards[::2] == rewards[1::2] and len(set(rewards)) == 3


def test_start_that_draws_only_after_a_while_is_shared(scripted, caplog):
    class Global(Countdown):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            time.sleep(0.3)
            return f"{random.random()}", {}

    one, other = play(scripted(lambda _: "a"), 1, 2, env=Global)
    assert one.messages == other.messages and "may not have shared their start" not in caplog.text


@pytest.mark.parametrize("first", [lambda: time.sleep(0.3), threading.Event().wait], ids=["slow", "hung"])
def test_draw_in_overlapping_starts_is_reported_and_later_starts_take_turns(first, scripted, caplog):
    class Global(Countdown):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            if seed == 0:
                return f"{first()}", {}
            time.sleep(0.5 * (seed == 1))
            return f"{random.random()}", {}

    policy = scripted(lambda _: "a", "rollout.step_timeout_s=1.5")
    workflows = Workflows(policy.cfg, Global)
    policy.rollout(seeds(2), 1, workflows=workflows)
    assert "may not have shared their start" in caplog.text
    one, other = policy.rollout(seeds(3)[2:], 2, workflows=workflows)
    assert one.messages == other.messages


def test_starts_that_draw_do_not_queue_up_to_hang_one_by_one(scripted):
    together = threading.Barrier(2)

    class Global(Countdown):
        def reset(self, *, seed=None, options=None):
            random.seed(seed)
            (together if seed else threading.Event()).wait()
            return super().reset(seed=seed)

    rows = play(scripted(lambda _: "a", "rollout.step_timeout_s=2"), 3, env=Global)
    assert [each.reward for each in rows] == [None, 6, 6]


def test_groups_share_their_start_also_after_starts_have_hung(scripted, caplog):
    class Global(Countdown):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            opening = f"{random.random()}"
            if seed == 1:
                threading.Event().wait()
            return opening, {}

    policy = scripted(lambda _: "a", "rollout.step_timeout_s=1")
    workflows = Workflows(policy.cfg, Global)
    for _ in range(2):
        rows = policy.rollout(seeds(3), 2, workflows=workflows)
        assert [row.reward for row in rows] == [6, 6, None, None, 6, 6] and rows[4].messages == rows[5].messages
    assert "began in" not in caplog.text


@pytest.mark.parametrize(("where", "isolate"), [("step", True), ("step", False), ("reset", False)])
def test_slow_calls_overlap_although_they_draw(where, isolate, scripted, caplog):
    together = threading.Barrier(4, timeout=5)

    class Global(Countdown):
        def reset(self, *, seed=None, options=None):
            random.seed(seed)
            if where == "reset":
                together.wait()
            return super().reset(seed=seed)

        def step(self, action):
            together.wait()
            random.random()
            return super().step(action)

    rows = play(scripted(lambda _: "a", f"rollout.isolate_random={isolate}"), 4, env=Global)
    assert [each.reward for each in rows] == [6] * 4 and ("will not repeat exactly" in caplog.text) == isolate


def test_slow_steps_overlap_although_the_start_draws(scripted, caplog):
    together = threading.Barrier(4, timeout=5)

    class Global(Countdown):
        def reset(self, *, seed=None, options=None):
            self.secret = random.random()
            return super().reset(seed=seed)

        def step(self, action):
            together.wait()
            return "", self.secret, True, False, {}

    rewards = [row.reward for row in play(scripted(["a"]), 2, 2, env=Global)]
    assert rewards[0] == rewards[1] != rewards[2] == rewards[3] and "will not repeat" not in caplog.text


def test_repeatable_isolates_slow_steps_and_waiting_for_a_turn_takes_no_episode_time(scripted, caplog):
    class Global(Countdown):
        def reset(self, *, seed=None, options=None):
            time.sleep(0.1)
            random.seed(seed)
            return super().reset(seed=seed)

        def step(self, action):
            time.sleep(0.1)
            return "", random.random(), True, False, {}

    rows = play(scripted(["a"], "rollout.repeatable=true", "rollout.episode_timeout_s=1.5"), 10, env=Global)
    assert [each.reward for each in rows] == [random.Random(seed).random() for seed in range(10)]
    assert "calls run one at a time" in caplog.text


@pytest.mark.parametrize("where", ["env", "tool", "async tool", "workflow"])
def test_refused_alarm_is_never_a_quiet_zero(where, scripted):
    def check(**limits) -> float:
        try:
            return float(bool(math_verify.parse("$2$", **limits)))
        except ValueError:
            return 0

    def tool() -> float:
        return check()

    async def async_tool() -> float:
        return check()

    class Checked(Countdown):
        def step(self, action):
            return "", check(**self.turns), True, False, {}

    async def workflow(episode):
        await episode.reply()
        return check()

    tool.__name__ = async_tool.__name__ = "check"
    policy = scripted(['<tool_call>{"name": "check"}</tool_call>', "done"])
    how = {
        "env": {"env": lambda: Checked({})},
        "tool": {"tools": [tool]},
        "async tool": {"tools": [async_tool]},
        "workflow": {"workflow": workflow},
    }
    with pytest.raises(InputError, match="parsing_timeout=None"):
        play(policy, [Problem("Q")], **how[where])
    assert play(policy, 1, env=lambda: Checked({"parsing_timeout": None}))[0].reward == 1


def check_with_alarm():
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    except ValueError:
        return 0
    return 1


@pytest.mark.parametrize("where", ["call", "task", "to_thread", "own pool"])
def test_refused_alarm_is_noticed_in_what_a_workflow_starts(where, scripted):
    async def in_task():
        return check_with_alarm()

    async def workflow(episode):
        await episode.reply()
        if where == "call":
            return await episode.call(check_with_alarm)
        if where == "task":
            return await asyncio.create_task(in_task())
        if where == "to_thread":
            return await asyncio.to_thread(check_with_alarm)
        return await asyncio.wrap_future(pool.submit(check_with_alarm))

    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):  # A pool's thread is new only the first time.
            with pytest.raises(InputError, match=r"(?s)signal\.alarm.*in check_with_alarm"):
                play(scripted(["a"]), [Problem("Q")], workflow=workflow)


def test_refused_alarm_costs_only_its_episode_and_leaves_no_hook_behind(scripted):
    class Checked(Countdown):
        def reset(self, *, seed=None, options=None):
            with suppress(ValueError):
                signal.signal(signal.SIGALRM if seed == 1 else signal.SIGTERM, signal.SIG_DFL)
            return super().reset(seed=seed)

    assert [row.reward for row in play(scripted(lambda _: "a"), 3, env=Checked)] == [6, None, 6]
    assert threading.getprofile() is None and sys.getprofile() is None


def test_call_that_interrupts_a_blocked_thread_of_its_own_goes_on(scripted):
    """As libraries such as func_timeout do."""
    release, caught = threading.Event(), []

    def blocked():
        try:
            started.set()
            release.wait()
        except TimeoutError:
            caught.append(True)

    def limited():
        thread.start()
        started.wait()
        time.sleep(0.2)
        raise_in_thread(thread, TimeoutError)
        return thread.is_alive()

    async def workflow(episode):
        await episode.reply()
        return await episode.call(limited)

    thread, started = threading.Thread(target=blocked, daemon=True), threading.Event()
    assert play(scripted(["a"], "rollout.step_timeout_s=10"), [Problem("Q")], workflow=workflow)[0].reward == 1
    release.set()
    thread.join(20)
    assert caught


def test_gathered_calls_overlap_and_one_that_hangs_costs_no_other(scripted):
    async def workflow(episode):
        usual, together = await episode.call(threading.get_ident), threading.Barrier(3)
        calls = [together.wait, threading.Event().wait, together.wait, together.wait]
        results = await asyncio.gather(*map(episode.call, calls), return_exceptions=True)
        assert [isinstance(each, TimeoutError) for each in results] == [False, True, False, False]
        assert await episode.call(threading.get_ident) == usual
        await episode.reply()
        return 1

    assert play(scripted(["a"], "rollout.step_timeout_s=1"), [Problem("Q")], workflow=workflow)[0].reward == 1


def test_environment_that_cannot_close_keeps_its_return(scripted, caplog):
    class Stuck(Countdown):
        def close(self):
            raise OSError("busy")

    (row,) = play(scripted(lambda _: "a"), 1, env=Stuck)
    assert (row.reward, row.finish_reason, row.info["close_error"]) == (6, "stop", "OSError: busy")
    assert "failed to close in 1 of 1" in caplog.text


def test_workflows_can_be_sent_to_another_process(scripted):
    def double(numbers: list[int]) -> int:
        return 2 * sum(numbers)

    policy = scripted(lambda _: "a")
    for how in {"env": Countdown}, {"env": "FrozenLake-v1"}, {"tools": [double]}:
        workflows = Workflows(policy.cfg, **how)
        for _ in range(2):  # Before its first use, and after.
            workflows = cloudpickle.loads(cloudpickle.dumps(workflows))
            assert policy.rollout([Problem("Q")], workflows=workflows)[0].turns


@pytest.mark.parametrize(
    ("env", "override", "reason", "reward"),
    [
        (Countdown, "seed=0", "stop", 6),
        (lambda: Countdown(cut=True), "seed=0", "truncated", 6),
        (Countdown, "rollout.max_turns=2", "max_turns", 3),
        (Countdown, "rollout.max_turns=3", "stop", 6),
        (lambda: Countdown(cut=True), "rollout.on_truncation=zero", "truncated", 0),
        (lambda: Countdown(cut=True), "rollout.on_truncation=drop", "truncated", None),
    ],
)
def test_terminated_and_truncated_stay_distinct(env, override, reason, reward, scripted):
    policy = scripted(lambda prompt: "a", override)
    ctx = collect(policy, seeds(1), env=env)
    for _ in range(2):  # With and without a reward_mapper.
        (row,) = ctx.trajectories
        assert (row.finish_reason, row.truncated, row.reward) == (reason, reason != "stop", reward)
        assert (ctx.info_for_logging[f"episodes/{reason}"], ctx.info_for_logging["reward"]) == (1, reward)
        mw.reward_mapper(policy.cfg)(ctx)


@pytest.mark.parametrize(("context", "limit"), [(40, None), (512, 40)])
def test_episode_that_outgrows_the_context_is_truncated_and_trained(context, limit, model_dir):
    cfg = tiny.config(model_dir(max_position_embeddings=context), f"rollout.max_episode_tokens={limit}")
    policy = LLMPolicy(cfg)
    ctx = collect(policy, env=lambda: Countdown(99))
    assert {each.finish_reason for each in ctx.trajectories} == {"length"} and ctx.info_for_logging["truncated"] == 8
    assert all(len(each.tokens) <= 40 and each.action_mask[-1] and each.scored for each in ctx.trajectories)
    assert_true_context(policy, ctx.trajectories)


def test_opening_beyond_the_context_is_counted_and_stops_a_run_of_nothing_else(make_policy):
    class Wordy(Countdown):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0] + "a" * 600 * seed, {}

    metrics = collect(make_policy(), env=Wordy).info_for_logging
    assert (metrics["unscored"], metrics["episodes/length"], metrics["reward"]) == (4, 4, 6)
    with pytest.raises(InputError, match="before its first reply"):
        play(make_policy(), seeds(2)[1:], env=Wordy)


def failing(where, how):
    """An environment whose method `where` calls `how`, for seed 1 only."""

    class Failing(Countdown):
        closed = 0

        def reset(self, *, seed=None, options=None):
            self.bad = seed == 1
            if self.bad and where == "reset":
                how()
            return super().reset(seed=seed)

        def step(self, action):
            result = super().step(action)
            return how() if self.bad and where == "step" and self.turn == 2 else result

        def close(self):
            Failing.closed += 1

    return Failing


def spin():
    while True:
        pass


@pytest.mark.parametrize(
    ("where", "how", "words"),
    [
        ("reset", lambda: 1 / 0, "ZeroDivisionError"),
        ("step", lambda: 1 / 0, "ZeroDivisionError"),
        ("step", lambda: next(iter([])), "StopIteration"),
        ("step", exit, "SystemExit"),
        ("step", lambda: ("1", float("nan"), False, False, {}), "not a finite number"),
        ("step", lambda: ("1", 0, False, {}), "must return (observation, reward"),
        ("step", lambda: ({"x": 1}, 0, False, False, {}), "Return text"),
        ("reset", threading.Event().wait, "step_timeout_s=1"),
        ("step", threading.Event().wait, "step_timeout_s=1"),
    ],
)
def test_environment_that_raises_or_hangs_costs_only_its_episodes(where, how, words, make_cfg, caplog):
    cfg, env = make_cfg("rollout.step_timeout_s=1", "rollout.prompts_per_step=3"), failing(where, how)
    policy, buffer = LLMPolicy(cfg), mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.problem_fetcher(cfg, range(3)))
        task.use(mw.rollout_collector(cfg, policy, env))
        for step in mw.reward_mapper(cfg), mw.advantage_estimator(cfg), mw.data_pusher(cfg, buffer):
            task.use(step)
        task.use(mw.offpolicy_data_fetcher(cfg, buffer)).use(mw.trainer(cfg, policy)).run(1)
    ctx = task.ctx
    failed = [each for each in ctx.rollouts if each.problem.row["seed"] == 1]
    assert all(each.reward is None and each.finish_reason == "error" and words in each.info["error"] for each in failed)
    assert [ctx.info_for_logging[key] for key in ("episodes/error", "unscored", "reward")] == [4, 4, 6]
    assert len(ctx.train_data.reward) == 8 and env.closed == 12
    assert "failed on 4 of 12 episodes" in caplog.text and "Traceback" in caplog.text


def test_endless_loop_in_a_step_is_stopped_and_shown(make_policy, caplog):
    rows = play(make_policy("rollout.step_timeout_s=2"), 2, 1, env=failing("reset", spin))
    assert rows[1].finish_reason == "error" and "in spin" in caplog.text
    used = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - used < 0.15


def test_environment_that_keeps_failing_stops_the_run(make_policy):
    policy, bad = make_policy(), seeds(2)[1:]
    with pytest.raises(ZeroDivisionError, match="has never worked"):
        play(policy, bad, env=failing("step", lambda: 1 / 0))
    workflows = Workflows(policy.cfg, failing("step", lambda: 1 / 0))
    for problems in (seeds(1), bad, bad, seeds(2), bad, bad):
        policy.rollout(problems, workflows=workflows)
    with pytest.raises(ZeroDivisionError, match="kept failing for 3 steps"):
        policy.rollout(bad, workflows=workflows)
    assert not policy.engine.pending()


def test_episode_beyond_its_time_is_truncated_with_what_it_earned(scripted):
    policy = scripted(lambda prompt: "a", "rollout.episode_timeout_s=1")
    rows = play(policy, env=failing("step", threading.Event().wait))
    assert [(each.finish_reason, each.reward) for each in rows] == [("stop", 6), ("timeout", 1)]


def test_own_workflow_continues_branches_and_rewards(scripted):
    async def workflow(episode):
        await episode.reply()
        episode.add_reward(0.25)
        episode.messages.append({"role": "user", "content": "Sure?"})
        await episode.reply()
        verdict = await episode.reply([{"role": "user", "content": "Judge."}])
        return len(verdict.text) + await episode.call(int, "10")

    policy = scripted(["one", "two", "fine"], "data.system_prompt=S")
    first, second = play(policy, [Problem("Q")], workflow=workflow)
    assert shown(policy.tokenizer, first).count("«") == 2 and "Judge.<|im_end|>\n<|im_start|>assistant\n«fine" in shown(
        policy.tokenizer, second
    )
    assert [turn["reward"] for turn in first.turns + second.turns] == [0.25, None, 14] and second.reward == 14.25


def test_own_workflow_can_ask_in_parallel_and_by_token_ids(make_policy):
    async def workflow(episode):
        drafts = await asyncio.gather(*(episode.reply(episode.messages) for _ in range(3)))
        best = max(drafts, key=lambda each: each.text)
        await episode.reply([*episode.messages, best.message, {"role": "user", "content": "?"}])
        head = await episode.generate(tiny.ids("ab"), 2)
        await episode.generate([*tiny.ids("ab"), *head.tokens, *tiny.ids("c")])

    policy = make_policy()
    rows = play(policy, [Problem("1+1")], 2, workflow=workflow)
    assert [sum(len(row.turns) for row in each) for each in split_episodes(rows)] == [6, 6]
    assert len({tuple(each.completion_ids) for each in rows[:3]}) == 3 and len(rows[-1].turns) == 2
    assert not any(each.scored for each in rows)
    assert_true_context(policy, rows)


def test_limit_passes_a_workflows_own_handler_and_task_group(make_policy):
    async def workflow(episode):
        while True:
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(episode.reply([{"role": "user", "content": "a"}]))
            except Exception:
                pass

    rows = play(make_policy("rollout.max_turns=2"), 1, 1, workflow=workflow)
    assert [each.finish_reason for each in rows] == ["max_turns"] * 2


def test_workflow_that_hangs_or_blocks_the_loop_fails(make_policy):
    async def hangs(episode):
        await asyncio.Event().wait()

    async def blocks(episode):
        release.wait()

    policy, release = make_policy("rollout.step_timeout_s=0.5"), threading.Event()
    with pytest.raises(TimeoutError, match="between two replies"):
        play(policy, workflow=hangs)
    with pytest.raises(TimeoutError, match=r"(?s)blocked all episodes.*in blocks"):
        play(policy, workflow=blocks)
    release.set()
    assert len(play(policy, env=Countdown)) == 8


def test_interrupt_leaves_the_engine_idle_and_works_inside_a_running_loop(make_policy):
    policy, calls = make_policy(), Counter()

    def interrupt(*_):
        calls["forward"] += 1
        if calls["forward"] == 9:
            raise KeyboardInterrupt

    async def cell():
        return play(policy, env=Countdown)

    policy.model.get_input_embeddings().register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        play(policy, env=Countdown)
    assert not policy.engine.pending() and not policy.engine._sessions
    assert_true_context(policy, asyncio.run(cell()))


def test_rows_choose_among_named_workflows_but_never_a_file(make_cfg):
    @WORKFLOW.register_module("twice", force=True)
    async def twice(episode):
        await episode.reply()
        episode.messages.append({"role": "user", "content": "?"})
        await episode.reply()

    cfg = make_cfg("data.workflow_key=kind", "workflows={count: {env: playing.Countdown, env_args: {turns: 4}}}")
    rows = [{"prompt": "1", "kind": kind} for kind in (" count ", " ", "twice\n", "single_turn", "agents.py:x")]
    problems = [Problem("1", row=row, index=at, where=f"line {at}") for at, row in enumerate(rows)]
    assert [len(each.turns) for each in LLMPolicy(cfg).rollout(problems[:4], 1)] == [4, 0, 2, 0]
    with pytest.raises(InputError, match="Unknown workflow in line 4"):
        Workflows(cfg).check(problems)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"workflow": lambda episode: 1}, "async def"),
        ({"workflow": "env"}, "Set env"),
        ({"workflow": "single_turn", "env": Countdown}, "env has no effect"),
        ({"env": Countdown, "tools": [len]}, "tools has no effect"),
        ({"env": 3}, "Give an id"),
        ({"env": "FrozenLake-v9"}, "FrozenLake"),
        ({"env": "textarena:GuessTheNumbr-v0"}, "Did you mean"),
        ({}, "has no prompt. Set data.prompt_key"),
    ],
)
def test_workflow_mistakes_are_explained(how, message):
    with pytest.raises(InputError, match=message):
        Workflows({}, **how).check(seeds(1))


def test_seed_of_a_row_is_checked_before_any_episode():
    problems = [Problem("Q", row={"seed": "-1"}, where="line 7")]
    assert Workflows({}).check(problems) == problems
    with pytest.raises(InputError, match="line 7: the seed is '-1'"):
        Workflows({}, Countdown).check(problems)


def test_step_collector_plays_rounds_until_it_has_enough_steps(make_policy):
    policy, ctx = make_policy("rollout.env_steps_per_collect=30"), OnlineRLContext()
    collector = mw.StepCollector(policy.cfg, policy, Countdown)
    collector(ctx)
    assert (ctx.env_step, ctx.env_episode, ctx.trajectory_end_idx) == (48, 16, list(range(16)))
    twin, other = mw.StepCollector(policy.cfg, policy, Countdown), OnlineRLContext()
    twin.load_state_dict(collector.state_dict())
    first = [each.row for each in ctx.problems]
    collector(ctx), twin(other)
    assert [each.row for each in other.problems] == [each.row for each in ctx.problems] != first
