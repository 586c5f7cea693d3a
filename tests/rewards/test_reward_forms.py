"""Other libraries' reward functions, weighted sums, built-ins, failures and deadlines."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import playing
import psutil
import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification
from trl import rewards as trl

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm._core.shipping import pack
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.data import Experience, Problem, load_problems
from ding_llm.framework import OnlineRLContext
from ding_llm.rewards import REWARD_FN, FormatReward, LengthReward, RewardModel, Scorer, exact_match, math_verify_reward

CHAT = [{"role": "user", "content": "Q"}]
VERL = {"data_source": "gsm", "prompt": CHAT, "reward_model": {"ground_truth": "4"}, "extra_info": None}


def batch(texts, row=None, group_size=2):
    (problem,) = load_problems({}, [row or {"prompt": "p", "answer": "4"}])
    return OnlineRLContext(
        trajectories=[
            Experience(
                [1] + [9] * len(text), [0] + [1] * len(text), group=at // group_size, problem=problem, completion=text
            )
            for at, text in enumerate(texts)
        ]
    )


def score(reward, texts, *overrides, **more):
    ctx, mapper = batch(texts, **more), mw.reward_mapper(load_config({}, overrides), reward)
    try:
        mapper(ctx)
    finally:
        mapper.close()
    ctx.rewards = [each.reward for each in ctx.trajectories]
    return ctx


@pytest.mark.parametrize("workers", [0, 1])
def test_trls_own_functions_give_what_they_give_trl(workers):
    texts = ["<think>hm</think>\\boxed{\\frac{1}{2}}", "\\boxed{0.5}", "<think></think>\\boxed{3}"]
    functions = [
        trl.accuracy_reward,
        trl.reasoning_accuracy_reward,
        trl.think_format_reward,
        trl.get_cosine_scaled_reward(40),
        trl.get_repetition_penalty_reward(),
        trl.get_soft_overlong_punishment(30, 10),
    ]
    row = {"prompt": CHAT, "solution": "$\\frac{1}{2}$"}
    ctx = score([(fn, at + 1) for at, fn in enumerate(functions)], texts, f"reward_workers={workers}", row=row)
    direct = {
        "completions": [[{"role": "assistant", "content": each}] for each in texts],
        "completion_ids": [[9] * len(each) for each in texts],
        "solution": [row["solution"]] * 3,
    }
    parts = torch.tensor([fn(**direct) for fn in functions], dtype=torch.float64)
    assert parts[0].tolist() == [1, 1, 0]
    assert ctx.rewards == pytest.approx((torch.arange(1, 7)[:, None] * parts).sum(0).tolist())
    for fn, values in zip(functions, parts, strict=True):
        assert ctx.info_for_logging[f"rewards/{fn.__name__}/mean"] == pytest.approx(values.mean().item())
    assert ctx.trajectories[0].info["accuracy_reward/solution"] == row["solution"]


@pytest.mark.parametrize("workers", [0, 2])
def test_verl_functions(workers):
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        assert (data_source, extra_info) == ("gsm", {"num_turns": 2})
        return {
            "score": 2.0 * (solution_str == ground_truth),
            "acc": solution_str == ground_truth,
            "pred": solution_str,
        }

    async def waits(data_source, solution_str, ground_truth, extra_info, bonus=0, **kwargs):
        await asyncio.sleep(0)
        return len(solution_str) + bonus

    def whole(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": 100 * (text != truth)} for text, truth in zip(solution_strs, ground_truths, strict=True)]

    parts = [compute_score, {"name": waits, "args": {"bonus": 10}}, whole]
    ctx = score(parts, ["4", "55"], f"reward_workers={workers}", row=VERL)
    assert ctx.rewards == [13, 112] and ctx.info_for_logging["rewards/acc"] == 0.5
    assert ctx.trajectories[1].info["pred"] == "55"


@pytest.mark.parametrize("workers", [0, 1])
def test_async_calls_for_single_replies_overlap(workers):
    arrived = []

    async def reward(solution_str):
        arrived.append(solution_str)
        await asyncio.sleep(0)
        return len(arrived)

    assert score(reward, "abcd", f"reward_workers={workers}").rewards == [4] * 4


def test_async_call_that_blocks_or_hangs_costs_only_its_reply():
    async def reward(solution_str):
        if solution_str == "block":
            time.sleep(60)
        return await asyncio.sleep(60 * (solution_str == "hang"), 1)

    assert score(reward, ["a", "block", "b", "hang"], "reward_timeout_s=0.5").rewards == [1, None, 1, None]


@pytest.mark.parametrize("workers", [0, 1])
def test_exit_in_a_reward_is_a_failure_like_any_other(workers):
    def plain(solution_str):
        return 1 if solution_str == "a" else sys.exit(0)

    async def inner(text):
        return plain(text)

    async def in_a_task(solution_str):
        return await asyncio.create_task(inner(solution_str))

    ctx = score([plain, in_a_task], "ab", f"reward_workers={workers}")
    assert ctx.rewards == [2, None] and "SystemExit" in ctx.trajectories[1].info["reward_error"]
    with pytest.raises(RuntimeError, match=r"(?s)SystemExit.*never worked"):
        score(in_a_task, "b", f"reward_workers={workers}")


def test_verl_function_never_gets_a_missing_answer():
    def single(solution_str, ground_truth=None):
        return 1

    def whole(solution_strs, ground_truths):
        return [1]

    for reward in (single, whole):
        for row in ({"prompt": "p"}, {"prompt": "p", "answer": None}, {"prompt": "p", "answer": " "}):
            with pytest.raises(InputError, match="1 of 1 problems have no answer"):
                score(reward, "a", row=row)
    assert score(lambda solution_str, **kwargs: "ground_truth" in kwargs, "a", row={"prompt": "p"}).rewards == [0]
    assert score(single, "a", row=VERL | {"reward_model": {"ground_truth": ""}}).rewards == [1]


def test_verl_function_is_told_about_its_data():
    def reward(solution_str, extra_info):
        return extra_info["level"]

    assert score(reward, "a", row={"prompt": "p", "extra_info": '{"level": 3}'}).rewards == [3]
    with pytest.raises(InputError, match="extra_info is 'hard'"):
        score(reward, "a", row={"prompt": "p", "extra_info": "hard"})


def test_misspelled_arguments_are_refused():
    for reward in (lambda completions, scale=1: [scale], lambda solution_str, scale=1: scale, LengthReward, "numeric"):
        with pytest.raises(InputError, match="no argument 'scael'"):
            score({"name": reward, "args": {"scael": 2}}, "a")
    with pytest.raises(InputError, match="Did you mean 'scale'"):
        score({"name": lambda completions, scale=1, **kwargs: [scale], "args": {"scael": 2}}, "a")
    assert score({"name": lambda completions, **kwargs: [kwargs["bonus"]], "args": {"bonus": 2}}, "a").rewards == [2]
    scorer = Scorer(load_config({}), ["numeric", "length"])
    scorer.check([Problem("p", 1, {"answer": 1}, settings={"reward_fn_args": {"span_tokens": 2}})])
    with pytest.raises(InputError, match="no argument 'span'"):
        scorer.check([Problem("p", 1, {"answer": 1}, settings={"reward_fn_args": {"span": 2}})])


def test_names_that_a_reward_gives_collide_with_nothing():
    def first(solution_str):
        return {"score": 1, "acc": 1, "reward_error": "none", "raw_reward": 50}

    def second(solution_str):
        return {"score": 1, "acc": 0}

    ctx = score([first, second], "a")
    (row,), logged = ctx.trajectories, ctx.info_for_logging
    assert (row.reward, row.raw_reward, row.info["first/raw_reward"], row.info["first/acc"]) == (2, 2, 50, 1)
    assert (logged["rewards/first/acc"], logged["rewards/second/acc"]) == (1, 0) and "failed_rewards" not in logged


@pytest.mark.parametrize(("reward", "expected"), [(None, None), ("numeric", 1)])
def test_interrupted_workflow_never_gets_the_default_reward(reward, expected, scripted):
    async def workflow(episode):
        episode.info["tool_calls"] = 0  # As the built-in tool loop does, whose episodes get the default.
        await episode.reply()
        await episode.reply()
        return 0

    policy = scripted(lambda prompt: "4", "rollout.max_turns=1")
    rows = playing.play(policy, [Problem("Q", reward and "4", {"answer": "4"})], workflow=workflow)
    Scorer(policy.cfg, reward).score(rows)
    assert (rows[0].finish_reason, rows[0].reward) == ("max_turns", expected)


def test_workflow_that_returns_none_after_a_cut_reply_gets_the_default_reward(scripted):
    async def workflow(episode):
        await episode.reply()

    policy = scripted(["4 and on"], "rollout.max_new_tokens=3")
    rows = playing.play(policy, [Problem("Q", "4")], workflow=workflow)
    Scorer(policy.cfg).score(rows)
    assert (rows[0].finish_reason, rows[0].reward) == ("length", 1)


def test_users_file_runs_once_until_it_is_edited():
    Path("mine.py").write_text("SEEN = [1]\ndef add(): SEEN.append(0)\ndef read(): return SEEN")
    REWARD_FN.get("mine.py:add")()
    assert REWARD_FN.get("./mine.py:read")() == [1, 0]
    Path("mine.py").write_text(Path("mine.py").read_text().replace("1", "2"))
    assert REWARD_FN.get("mine.py:read")() == [2]
    Path("mine.py").write_text("def read(): pass\nraise SystemExit")
    for _ in range(2):
        with pytest.raises(InputError, match="line 2: SystemExit"):
            REWARD_FN.get("mine.py:read")


def test_mapper_can_be_sent_while_its_workers_run():
    Path("mine.py").write_text(
        "import os, threading\nLOCK, SEEN = threading.Lock(), []\n"
        "def note(completions):\n    with LOCK:\n        SEEN.append(os.getpid())\n    return [0]\n"
        "async def tell(completions):\n    return SEEN[-1:]\n"
    )
    mapper, first, second = (
        mw.reward_mapper({"reward_workers": 1}, ["mine.py:note", "mine.py:tell"]),
        batch("a"),
        batch("a"),
    )
    mapper(first)
    copy = pack(mapper, "It", "").open()
    copy(second)
    mapper.close(), copy.close()
    assert len({os.getpid(), first.info_for_logging["reward"], second.info_for_logging["reward"]} - {None}) == 3


def test_part_is_left_out_only_for_a_whole_group():
    def first(completions):
        return [{"a": 1, "b": None, "c": float("nan"), "d": 1}[text] for text in completions]

    def second(solution_str):
        return {"a": 1, "b": 1, "c": 1}[solution_str]

    ctx = score([first, (second, 0.5)], "abbcad")
    assert ctx.rewards == [1.5, None, 0.5, 0.5, 1.5, None]
    assert ctx.trajectories[5].info["reward_error"] == "second: KeyError: 'd'"
    assert [ctx.info_for_logging[key] for key in ("unscored", "failed_rewards", "rewards/first/mean")] == [2, 1, 1]


@pytest.mark.parametrize("blank", [None, float("nan"), float("inf")])
@pytest.mark.parametrize("parts", [1, 2])
def test_reward_that_keeps_giving_no_score_stops_the_run(blank, parts):
    def judge(completions):
        return [1 if text == "a" else blank for text in completions]

    mapper = mw.reward_mapper({}, [judge] * parts)
    for texts in ("bb", "bb", "a" + "b" * 19, "bb", "bb"):
        mapper(batch(texts))
    with pytest.raises(InputError, match=r"(?s)judge returned None, NaN or infinity.*kept failing for 3 steps"):
        mapper(batch("bb"))


def test_part_that_never_applies_is_no_failure():
    mapper = mw.reward_mapper({}, ["numeric", lambda completions: [None] * len(completions)])
    for _ in range(4):
        mapper(ctx := batch("45"))
    assert [row.reward for row in ctx.trajectories] == [1, 0]


def test_secrets_stay_out_of_what_a_reward_reports():
    def judge(solution_str):
        if solution_str == "b":
            raise ConnectionError("no reply from https://me:hunter2pass@judge.invalid")
        return {"score": 1, "url": "https://me:hunter2pass@judge.invalid"}

    notes = str([row.info for row in score(judge, "ab").trajectories])
    assert notes.count("judge.invalid") == 2 and "hunter2pass" not in notes


def test_weighted_sum_from_the_config():
    parts = "reward=[numeric, {name: format, weight: 0.5, args: {pattern: '\\d+'}}, {name: length, weight: -1}, length]"
    ctx = score(None, ["4", "so 4", "5"], parts)
    assert ctx.rewards == pytest.approx([1.5, 1, 0.5]) and "rewards/length_2/mean" in ctx.info_for_logging
    for bad, message in ("[{name: format, wieght: 2}]", "Did you mean 'weight'"), ("[]", "at least 1 item"):
        with pytest.raises(InputError, match=message):
            load_config({}, [f"reward={bad}"])


def test_text_built_ins():
    replies = [
        " paris. ",
        "<answer>Paris</answer>",
        "\\boxed{Lyon} no \\boxed{Paris}",
        "#### Paris\nok",
        "Paris or Lyon",
        "",
    ]
    assert exact_match(replies, ["Paris"] * 6) == [1, 1, 1, 1, 0, 0]
    assert exact_match(["NYC", "0"], [["New York", "nyc"], 0]) == [1, 1]
    good = "<think>a\nb</think>\n<answer>4</answer>\n"
    assert FormatReward()([good, good + "<answer>5</answer>", "<answer>4</answer>"]) == [1, 0, 0]
    assert LengthReward(4, 2)([[0] * size for size in (1, 3, 4, 5, 9)]) == [0, 0.5, 1, 0.5, 0]


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("\\frac{\\sqrt{a_{1}}}{2}", "So \\boxed{\\frac{\\sqrt{a_{1}}}{2}}.", 1),
        ("\\{1", "\\boxed{\\{1}", 1),
        ("Paris", "<answer>\\boxed{\\text{Paris}}</answer> #### no", 1),
        (5.0, "5.", 1),
        (1e-05, "0.00001", 1),
        ("007", "7", 0),
        (10**30, str(10**30 + 1), 0),
        ({"target": ["a", "b"]}, "B", 1),
        (["", "a", None], "", 0),
        (["a", None], "None", 0),
        (".", "", 0),
    ],
)
def test_exact_match(answer, reply, expected):
    assert exact_match([reply], [answer]) == [expected]


@pytest.mark.parametrize(("answer", "message"), [({"a": 1, "b": 2}, "column.key"), ([], "empty"), ("####", "empty")])
def test_answer_that_nothing_could_match_is_refused(answer, message):
    with pytest.raises(InputError, match=message):
        score("exact_match", "a", row={"prompt": "p", "answer": answer})


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ("2\\sqrt{2}", "<think>\\boxed{3}</think><answer>\n\\sqrt{8}\n</answer>", 1),
        (3, "<think>\\boxed{3}</think><answer>4</answer>", 0),
        (4, "<answer>The answer is 4</answer> after 3 tries", 1),
        (1e-05, "It is 0.00001", 1),
        (1e-05, "<answer>1e-5</answer>", 1),
        (1e-05, "It is 1e-05", 1),
        (2e-07, "\\boxed{0.0000003}", 0),
        ("2e+1", "\\boxed{1+2e}", 1),
        (18, "<answer>18 dollars</answer>", 1),
        (1e20, "\\boxed{10^{20}}", 1),
        ("\\frac{1}{2}", "It is 0.5", 1),
        ("So we get $\\boxed{2\\sqrt{2}}$.", "\\boxed{\\sqrt{8}}", 1),
        ("3 times 24\n#### 1,072", "1072", 1),
        (7, "\\boxed{8}", 0),
        ("$x^2$", "no idea", 0),
    ],
)
def test_math_verify(answer, reply, expected):
    assert math_verify_reward([reply], [answer]) == [expected]


@pytest.mark.slow
def test_math_verify_off_the_main_thread_with_an_answer_that_never_finishes():
    texts = ["\\boxed{\\frac{8}{2}}", "\\boxed{9^{9^{9^{9}}}}", "\\boxed{5}", "\\boxed{4}"]
    with ThreadPoolExecutor() as pool:
        ctx = pool.submit(score, "math_verify", texts, "reward_timeout_s=2").result()
    assert ctx.rewards == [1, None, 0, 1] and "TimeoutError" in ctx.trajectories[1].info["reward_error"]


def test_users_own_math_verify_reward_is_no_quiet_zero_off_the_main_thread():
    def reward(solution_str, ground_truth):
        from math_verify import parse, verify

        try:
            return float(verify(parse(ground_truth), parse(solution_str)))
        except Exception:
            return 0.0

    with ThreadPoolExecutor() as pool:
        assert pool.submit(reward, "4", "4").result() == 0
        assert pool.submit(score, reward, ["4", "5"]).result().rewards == [1, 0]


def test_math_verify_is_found_behind_a_helper_and_on_a_rewards_own_thread():
    Path("helper_of_mine.py").write_text(
        "def right(text):\n    from math_verify import parse, verify\n"
        "    try:\n        return verify(parse('4'), parse(text))\n    except Exception:\n        return 0\n"
    )
    Path("mine.py").write_text(
        "import asyncio, helper_of_mine as helper\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "async def direct(solution_str):\n    return helper.right(solution_str)\n"
        "async def to_thread(solution_str):\n    return await asyncio.to_thread(helper.right, solution_str)\n"
        "def pool(completions):\n    return list(ThreadPoolExecutor().map(helper.right, completions))\n"
    )
    assert score("mine.py:direct", "45").rewards == [1, 0]
    for name, workers in ("direct", 0), ("to_thread", 0), ("to_thread", None), ("pool", 0), ("pool", 1):
        with pytest.raises(InputError, match=r"(?s)parsing_timeout=None.*in right"):
            score(f"mine.py:{name}", "45", f"reward_workers={workers}")


def test_reward_with_an_alarm_of_its_own_needs_a_worker_only_off_the_main_thread():
    def reward(solution_str):
        try:
            signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        except ValueError:
            return 0
        return os.getpid()

    assert score(reward, "a").rewards == [os.getpid()]
    with ThreadPoolExecutor() as pool:
        assert pool.submit(score, reward, "a").result().rewards[0] not in (0, None, os.getpid())


def test_reward_that_always_hangs_is_soon_given_up():
    def reward(solution_str):
        with open("calls", "a") as file:
            file.write(solution_str)
        return 1 if solution_str == "a" else time.sleep(60)

    with pytest.raises(TimeoutError, match="never worked"):
        score(reward, "h" * 64, "reward_timeout_s=0.05")
    assert len(Path("calls").read_text()) <= 5
    assert score(reward, "h" + "a" * 9, "reward_timeout_s=0.5").rewards == [None] + [1] * 9


def test_what_a_reward_started_ends_when_the_trainer_is_killed():
    # Without the package's __init__, which would import torch.
    code = f"""
import os, signal, subprocess, sys, types
sys.modules["ding_llm.rewards"] = package = types.ModuleType("ding_llm.rewards")
package.__path__ = [{str(Path(sys.modules[Scorer.__module__].__file__).parent)!r}]
from ding_llm.rewards.workers import Workers
def reward():
    print(os.getpid(), subprocess.Popen(["sleep", "60"]).pid, file=open("pids", "w"), flush=True)
    os.kill(os.getppid(), signal.SIGTERM)
    9**9**9**9
Workers(1).run(reward, None, [(({{}}, []), 60)])
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == -signal.SIGTERM
    assert ended(Path("pids")) == 2


def test_deadline_kills_the_worker_and_what_it_started(caplog):
    def reward(completions, **kwargs):
        if "hang" in completions:
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
            with open("pids", "a") as file:
                print(os.getpid(), child.pid, file=file)
            9**9**9**9  # Holds the GIL, so no signal handler or thread could stop it.
        if "crash" in completions:
            os._exit(3)
        return [1] * len(completions)

    ctx = score(reward, ["crash", "a", "b", "c", "hang", "d"], "reward_timeout_s=0.5")
    assert ctx.rewards == [None, 1, 1, 1, None, 1] and ctx.info_for_logging["failed_rewards"] == 2
    assert "exit status 3" in ctx.trajectories[0].info["reward_error"] and " in reward" in caplog.text
    assert ended(Path("pids")) == 4


def ended(file):
    pids, deadline = list(map(int, file.read_text().split())), time.monotonic() + 20
    while any(map(alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return sum(not alive(each) for each in pids)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("workers", [0, 2])
def test_failure_costs_only_its_reply_and_the_others_are_still_ranked_together(workers):
    def rank(completions):
        if "x" in completions:
            raise ValueError("the cause\nand more")
        return [sorted(completions).index(each) for each in completions]

    ctx = score(rank, "cbacxa", f"reward_workers={workers}", group_size=3)
    assert ctx.rewards == [2, 1, 0, 1, None, 0]
    assert ctx.trajectories[4].info["reward_error"].endswith("ValueError: the cause")


def test_scoring_that_keeps_failing_stops_with_the_users_traceback():
    def judge(completions):
        return [1 / int(each) for each in completions]

    mapper = mw.reward_mapper({"reward_workers": 1}, judge)
    for texts in ("11", "00", "00", "01", "00", "00"):
        mapper(batch(texts))
    with pytest.raises(RuntimeError, match=r"(?s)ZeroDivisionError.*1 / int\(each\).*kept failing for 3 steps"):
        mapper(batch("00"))
    mapper.close()


def test_users_file_is_loaded_afresh_in_the_workers_which_end_with_the_run(model_dir):
    Path("mine.py").write_text(
        "import os, threading\nLOCK = threading.Lock()\n"
        "def pid(completions, trainer_state, log_metric):\n"
        "    with LOCK:\n"
        "        log_metric('step', trainer_state.global_step)\n"
        "        return [os.getpid()] * len(completions)\n"
    )
    data = tiny.write_jsonl("data.jsonl", tiny.rows(16))
    sizes = ["rollout.max_new_tokens=2", "reward_workers=2", "out=run"]
    assert main(["train", f"model.path={model_dir()}", f"data.path={data}", "reward=mine.py:pid", *sizes]) == 0
    pids = {int(each["reward"]) for each in tiny.read_jsonl("run/rollouts.jsonl")}
    assert len(pids - {os.getpid()}) == 2 and not any(map(alive, pids))
    assert [each["rewards/step"] for each in tiny.read_jsonl("run/metrics.jsonl")] == [0, 1]


def test_settings_that_cannot_work_are_explained():
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        score(lambda completions: [lock], "a", "reward_workers=1")
    with pytest.raises(InputError, match="Only a process can be stopped"):
        score("numeric", "a", "reward_workers=0", "reward_timeout_s=1")


@pytest.mark.parametrize("pad", [tiny.PAD, None])
def test_reward_model_scores_each_text_as_transformers_does_alone(pad):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "llama", **tiny.SIZES | {"num_labels": 1, "pad_token_id": pad, "max_position_embeddings": 16}
    )
    model, tokenizer = AutoModelForSequenceClassification.from_config(config).eval(), tiny.make_tokenizer()
    model.save_pretrained("judge"), tokenizer.save_pretrained("judge")
    texts = ["a", "abcab", "1234567890123456"]
    ctx = score({"name": "reward_model", "args": {"path": "judge"}}, texts, row={"prompt": "b"})
    ids = [tokenizer.encode(f"<s><user>b</s><assistant>{each}</s>", add_special_tokens=False)[-16:] for each in texts]
    assert ctx.rewards == pytest.approx([model(torch.tensor([each])).logits.item() for each in ids], abs=1e-5)
    assert ctx.info_for_logging["rewards/reward_model/truncated"] == 1
    judge, seen = RewardModel("judge"), []
    hook = judge.load().register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True)
    judge(["b"], ["a</s>"]), hook.remove()
    assert seen[0]["input_ids"][0].tolist().count(tokenizer.eos_token_id) == 2  # Those of the template.
    one, other = RewardModel("judge"), RewardModel("./judge")
    size = len(pack(one, "It", "").data)
    assert one.load() is other.load() and len(pack(one, "It", "").data) == size
    assert score(pack(one, "It", "").open(), texts, row={"prompt": "b"}).rewards == ctx.rewards
    loaded = AutoModelForSequenceClassification.from_pretrained("judge")
    assert score(loaded, texts, row={"prompt": "b"}).rewards == pytest.approx(ctx.rewards)


def test_real_sentiment_classifier_and_models_that_cannot_judge(model_dir):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    good, bad = score(RewardModel(name, "POSITIVE"), [" wonderful.", " a dull mess."], row={"prompt": "It was"}).rewards
    assert good > 0.99 and bad < 0.01
    with pytest.raises(InputError, match="NEGATIVE, POSITIVE"):
        RewardModel(name)
    with pytest.raises(InputError, match="scores would be random"):
        score(RewardModel(model_dir(), "LABEL_0"), "a")
