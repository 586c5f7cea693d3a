"""Agents that hang, crash or meet a limit, and the programs that they are or start."""

import asyncio
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import kills
import openai
import psutil
import pytest
import tiny
from calling import chat, episode_of, in_turn, openai_client, say, trained, user
from playing import play

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.rewards.scorer import Scorer
from ding_llm.rollout import Workflows
from ding_llm.rollout.agents.command import _starts
from ding_llm.rollout.agents.function import AgentFunction
from ding_llm.scrub import scrubbed

# It needs no library, and so starts at once.
PROGRAM = """
import json, os, subprocess, sys, time, urllib.request

def ask(text):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    headers = {"x-api-key": os.environ["ANTHROPIC_API_KEY"]}
    request = urllib.request.Request(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", body, headers)
    return json.load(urllib.request.urlopen(request))["content"][0]["text"]

problem = json.load(open(os.environ["DING_LLM_PROBLEM"]))
prompt = sys.stdin.read()
ask(prompt)
if prompt != "$(touch ran) é":
    children = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
    open(f"{prompt}.pids", "w").write(json.dumps([os.getpid(), *(child.pid for child in children)]))
print(problem["row"], sys.argv[1:], os.environ["OPENAI_AGENTS_DISABLE_TRACING"], flush=True)
if prompt == "hang":
    time.sleep(600)
while prompt == "endless":
    ask(prompt)
sys.exit(3 if prompt == "crash" else 0)
"""


def problems(*prompts):
    return [Problem(prompt, row={"level": 1}, index=index, draw=index) for index, prompt in enumerate(prompts)]


def have_ended(pids):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_alive, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_alive, pids))


@pytest.fixture
def command():
    Path("program.py").write_text(PROGRAM)
    return "agent_command=" + json.dumps([sys.executable, "-I", "program.py", "a b", 7])


def test_a_program_gets_its_problem_as_data_and_no_proxy_or_real_key(command, scripted, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-real-key")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    policy = scripted(lambda prompt: "7", command)
    (row,) = policy.rollout(problems("$(touch ran) é"))
    assert (row.messages, row.finish_reason) == (
        [user("$(touch ran) é"), {"role": "assistant", "content": "7"}],
        "stop",
    )
    assert row.info["output"] == "{'level': 1} ['a b', '7'] 1\n" and not Path("ran").exists()


def test_programs_start_where_python_cannot_tell_the_affinity_as_on_macos(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity")
    assert not _starts(object()).locked()


def test_a_program_that_hangs_or_crashes_costs_its_episode_and_all_its_processes_end(command, scripted, caplog):
    policy = scripted(lambda prompt: "7", command, "rollout.step_timeout_s=2", "rollout.max_turns=2")
    prompts = "fine", "hang", "endless", "crash"
    rows = [row for row in policy.rollout(problems(*prompts)) if not row.continued]
    assert [row.finish_reason for row in rows] == ["stop", "error", "max_turns", "error"]
    rows[2].problem.answer = 7
    Scorer(policy.cfg).score(rows[2:3])
    assert rows[2].reward == 1  # A program returns no reward, so a limit leaves none missing.
    assert "got no reply for rollout.step_timeout_s=2" in rows[1].info["error"]
    assert "exit status 3.\nIts last output:\n{'level': 1}" in caplog.text
    assert have_ended([pid for prompt in prompts for pid in json.loads(Path(f"{prompt}.pids").read_text())])


@pytest.mark.faults
@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_program_ends_with_the_run(sent, command, text_model):
    tiny.write_jsonl("data.jsonl", [{"prompt": "hang", "answer": 1}])
    settings = [f"model.path={text_model()}", "data.path=data.jsonl", "rollout.max_new_tokens=2", command]
    settings += ["rollout.samples_per_prompt=2", "rollout.max_concurrent_episodes=1", "rollout.step_timeout_s=600"]
    run = kills.start(Path.cwd(), ["train", *settings])
    while not (Path("hang.pids").exists() and Path("hang.pids").read_text()):
        assert run.is_alive()
        time.sleep(0.1)
    while run.is_alive():  # The first interrupt would let the step end.
        with suppress(ProcessLookupError):
            os.kill(run.pid, sent)
        run.join(0.5)
    assert have_ended(json.loads(Path("hang.pids").read_text()))


def spin():
    while True:
        pass


def fail():
    raise KeyError("lost")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("fault", ["raises", "exits", "waits", "spins", "blocks"])
def test_a_function_that_hangs_or_crashes_costs_its_episode_and_its_programs_end(fault, is_async, scripted):
    started, released = [], threading.Event()

    def go_wrong():
        started.append(subprocess.Popen(["sleep", "600"]))
        waits = (lambda: None) if is_async else started[-1].wait
        {"raises": fail, "exits": sys.exit, "waits": waits, "spins": spin, "blocks": released.wait}[fault]()

    def plain(run):
        say(openai_client(run), user("Q"))
        return go_wrong() if run.problem.prompt == "bad" else 1

    async def awaiting(run):
        async with openai_client(run, openai.AsyncOpenAI) as client:
            await chat(client, user("Q"))
            if run.problem.prompt == "bad":
                go_wrong()
                await asyncio.sleep(600)
            await asyncio.sleep(0.2)
            await chat(client, user("R"))
        return 1

    policy = scripted(lambda prompt: "a", "rollout.step_timeout_s=1.5")
    try:
        rows = play(policy, problems("good", "bad", "good"), agent=awaiting if is_async else plain)
    finally:
        released.set()
    last_rows = [row for row in rows if not row.continued]
    assert [(row.finish_reason, row.reward) for row in last_rows] == [("stop", 1), ("error", None), ("stop", 1)]
    assert {"raises": "lost", "exits": "SystemExit"}.get(fault, "step_timeout_s") in last_rows[1].info["error"]
    assert started and have_ended([program.pid for program in started])
    for program in started:
        program.wait()


def test_async_agents_share_a_client_and_may_also_call_the_endpoint_blocking(scripted):
    shared = openai.AsyncOpenAI(api_key="none", max_retries=0)

    async def agent(run):
        await chat(shared.with_options(base_url=run.base_url, api_key=run.api_key), user("Q"))
        say(openai_client(run), user("R"))
        return run.sample

    policy = scripted(lambda prompt: "a")
    for _ in range(2):
        assert [row.reward for row in play(policy, problems("Q"), 3, agent=agent)] == [0, 0, 1, 1, 2, 2]


def test_the_step_limit_starts_anew_with_each_reply(scripted):
    def agent(run):
        client = openai_client(run)
        for _ in range(6):
            time.sleep(0.3)
            say(client, user("Q"))

    async def workflow(episode):
        async def inner():
            for _ in range(6):
                await asyncio.sleep(0.3)
                await episode.reply([user("Q")])

        await episode.call(inner)
        await episode.call(time.sleep, 5)

    policy = scripted(lambda prompt: "a", "rollout.step_timeout_s=1.5")
    assert [row.finish_reason for row in episode_of(policy, agent)] == ["stop"] * 6
    with pytest.raises(TimeoutError, match="sleep took over"):
        play(policy, problems("Q"), workflow=workflow)


@pytest.mark.parametrize(("setting", "reason"), [("max_turns=2", "max_turns"), ("max_episode_tokens=260", "length")])
@pytest.mark.parametrize("handles", [False, True])
def test_an_agent_at_a_limit_is_truncated_and_has_only_the_reward_that_it_gave(setting, reason, handles, scripted):
    def agent(run):
        client, messages = openai_client(run), []
        try:
            while True:
                messages += [user("Q")]
                messages += [say(client, *messages)]
        except openai.BadRequestError:
            if not handles:
                raise
        return 0.5

    policy = scripted(lambda prompt: "7", f"rollout.{setting}")
    rows = play(policy, [Problem("Q", answer=7)], agent=agent)
    Scorer(policy.cfg).score(rows)
    assert [(row.finish_reason, row.reward) for row in rows] == [(reason, 0.5 if handles else None)]


@pytest.mark.parametrize(("raises", "outcome"), [(True, ("length", None)), (False, ("stop", 1))])
@pytest.mark.parametrize("sizes", [(1, 300), (300, 1), (1, 30_000), (30_000, 1)])
def test_a_full_context_ends_an_episode_alike_in_any_order_of_calls(sizes, raises, outcome, scripted, caplog):
    def agent(run):
        client, refusals = openai_client(run), []
        opening = [user("Q"), say(client, user("Q"))]
        for size in sizes:
            try:
                say(client, *opening, user("x" * size))
            except openai.BadRequestError as error:
                refusals.append(error)
        if raises:
            raise refusals[0]
        return 1

    policy = scripted(lambda prompt: "7", "rollout.max_episode_tokens=260")
    (row,) = rows = play(policy, [Problem("Q", answer=7)], agent=agent)
    Scorer(policy.cfg).score(rows)
    assert (row.finish_reason, row.reward) == outcome and ("count as truncated" in caplog.text) == raises


def test_a_full_context_is_no_error_though_no_parallel_reply_has_come_yet(scripted):
    def agent(run):
        say(openai_client(run), user(run.problem.prompt))
        return 1

    rows = play(scripted(["a"], "rollout.max_episode_tokens=260"), problems("Q", "x" * 300), agent=agent)
    assert [(row.finish_reason, row.reward) for row in rows] == [("stop", 1), ("length", None)]


def test_an_agent_that_retries_for_ever_at_a_limit_is_truncated(scripted):
    def agent(run):
        client = openai_client(run)
        while True:
            try:
                say(client, user("Q"))
            except openai.APIError:
                time.sleep(0.1)

    rows = episode_of(scripted(lambda prompt: "7", "rollout.max_turns=1", "rollout.step_timeout_s=1.5"), agent)
    assert [row.finish_reason for row in rows] == ["max_turns"]


def test_an_agent_that_returns_none_leaves_even_a_cut_reply_to_the_default_reward(scripted):
    policy = scripted(in_turn("7 and on"), "rollout.max_new_tokens=3")
    rows = play(policy, [Problem("Q", answer=7)], agent=lambda run: say(openai_client(run), user("Q")) and None)
    Scorer(policy.cfg).score(rows)
    assert (trained(policy, rows), rows[0].finish_reason, rows[0].reward) == ([["7 a"]], "length", 1)


def test_mistakes_in_setting_up_an_agent_name_their_fix(scripted):
    for settings, cause in [
        ({"agent_command": "no-such-program --x"}, "'no-such-program', which is no program"),
        ({"agent": "os.path:join", "agent_command": ["sh"]}, "agent_command has no effect"),
        ({"agent": "os.path:join", "env": "ding_llm/GuessNumber-v0"}, "env has no effect"),
        ({"agent": "os.path:samefile"}, "function of one argument"),
        ({"workflow": "agent"}, "Set agent"),
    ]:
        with pytest.raises(InputError, match=cause):
            Workflows(settings)
    with pytest.raises(InputError, match="Build its client from the base URL"):
        episode_of(scripted([]), lambda run: 1)
    with pytest.raises(InputError, match="is not a finite number"):
        episode_of(scripted(["a"]), lambda run: say(openai_client(run), user("Q")))
    with pytest.raises(InputError, match="no chat template"):
        episode_of(scripted([], template=(None, "</s>")), lambda run: 1)
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"


def test_tracing_is_off_in_a_process_that_is_sent_the_agent(monkeypatch):
    sent = pickle.dumps(AgentFunction(openai_client))
    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING")
    pickle.loads(sent)
    assert os.environ["OPENAI_AGENTS_DISABLE_TRACING"] == "1"


def test_a_command_may_be_typed_as_a_line_and_its_secrets_are_not_stored():
    cfg = load_config({}, ["agent_command=run --api-key s3cr3t-value-77 --say 'a, b: c'"])
    assert cfg.agent_command == ["run", "--api-key", "s3cr3t-value-77", "--say", "a, b: c"]
    assert "s3cr3t" not in json.dumps(scrubbed(cfg.model_dump())) + repr(cfg)
