"""Agents that put their key into a global, and those that only look alike."""

import asyncio
import contextvars
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
from calling import chat, openai_client, say, user
from playing import play

from ding_llm import InputError
from ding_llm.data import Problem
from ding_llm.rollout import Workflows

PROBLEMS = [Problem("Q", draw=0)]


@pytest.fixture
def policy(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "unset")
    monkeypatch.setattr(openai, "api_key", None)
    return scripted(lambda prompt: "a", "rollout.step_timeout_s=20")


@pytest.fixture
def default():
    """Holds a client as a framework does."""
    return SimpleNamespace(client=None)


def on_a_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def refusal(policy, agent):
    with pytest.raises(InputError, match=r"Build a client in each episode.*agent_command") as raised:
        play(policy, PROBLEMS, 2, agent=agent)
    assert "sk-ding" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_key_in_the_environment_stops_the_run_though_the_agent_hides_errors(is_async, policy):
    together, together_async = threading.Barrier(2, timeout=20), asyncio.Barrier(2)

    def plain(run):
        os.environ["OPENAI_API_KEY"] = run.api_key
        together.wait()
        try:
            say(openai.OpenAI(base_url=run.base_url), user("Q"))
        except openai.APIError:
            return 0

    async def awaiting(run):
        os.environ["OPENAI_API_KEY"] = run.api_key
        await together_async.wait()
        try:
            await chat(openai.AsyncOpenAI(base_url=run.base_url), user("Q"))
        except openai.APIError:
            return 0

    refusal(policy, awaiting if is_async else plain)


@pytest.mark.parametrize("place", ["OPENAI_API_KEY", "openai.api_key"])
def test_a_key_in_a_known_global_stops_the_run_before_any_call_goes_astray(place, policy):
    together = threading.Barrier(2, timeout=20)

    def agent(run):
        if place == "openai.api_key":
            openai.api_key = run.api_key
        else:
            os.environ[place] = run.api_key
        together.wait()
        on_a_thread(say, openai_client(run), user("Q"))

    assert f"{place}. Episodes" in refusal(policy, agent)


@pytest.mark.parametrize("is_async", [False, True])
def test_one_call_through_anothers_client_stops_the_run_though_each_has_made_its_own(is_async, policy, default):
    together, together_async = threading.Barrier(2, timeout=20), asyncio.Barrier(2)

    def plain(run):
        client = default.client = openai_client(run)
        say(client, user("Q"))  # It must leave no connection for the other episode to take.
        together.wait()
        if default.client is not client:
            say(default.client, user("R"))
        together.wait()

    async def awaiting(run):
        client = default.client = openai_client(run, openai.AsyncOpenAI)
        await chat(client, user("Q"))
        await together_async.wait()
        if default.client is not client:
            await asyncio.create_task(chat(default.client, user("R")))
        await together_async.wait()

    assert "with the key of another episode" in refusal(policy, awaiting if is_async else plain)


def test_a_client_that_is_kept_from_a_finished_episode_stops_the_run(scripted, default):
    def agent(run):
        default.client = default.client or openai_client(run)
        say(default.client, user("Q"))

    policy = scripted(lambda prompt: "a", "rollout.max_concurrent_episodes=1")
    assert "with the key of another episode" in refusal(policy, agent)


def test_threads_that_use_a_default_client_stop_the_run(policy, default):
    together = threading.Barrier(2, timeout=20)

    def agent(run):
        default.client = openai_client(run)
        together.wait()
        on_a_thread(say, default.client, user("Q"))
        together.wait()

    assert "no call had its key" in refusal(policy, agent)


def test_a_global_is_fine_for_one_episode_at_a_time(policy, scripted):
    def agent(run):
        os.environ["OPENAI_API_KEY"] = run.api_key
        say(openai.OpenAI(base_url=run.base_url), user("Q"))
        return run.sample

    rows = play(scripted(["a"], "rollout.max_concurrent_episodes=1"), PROBLEMS, 2, agent=agent)
    assert [row.reward for row in rows] == [0, 1]


@pytest.mark.parametrize("on_threads", [False, True])
def test_a_shared_client_and_pool_are_fine_and_a_skipped_problem_costs_only_its_episode(on_threads, policy):
    shared = openai.OpenAI(api_key="none", max_retries=0)
    together = threading.Barrier(4, timeout=20)
    skipping = set() if on_threads else {3}  # With threads, it is so only after the first episodes.

    def agent(run):
        client = shared.with_options(base_url=run.base_url, api_key=run.api_key)
        together.wait()
        for _ in range(0 if run.sample in skipping else 3):
            if on_threads:
                pool.submit(say, client, user("Q")).result()
            else:
                say(client, user("Q"))
        together.wait()
        return 1

    workflows = Workflows(policy.cfg, agent=agent)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            rows = policy.rollout(PROBLEMS, 4, workflows=workflows)
            assert [row.reward for row in rows if not row.continued] == [1, 1, 1, None if skipping else 1]
            skipping.add(3)


def test_a_shared_async_client_is_fine_though_episodes_queue_for_its_one_connection(policy):
    limits = type(openai.DEFAULT_CONNECTION_LIMITS)(max_connections=1)
    shared = openai.AsyncOpenAI(api_key="none", http_client=openai.DefaultAsyncHttpxClient(limits=limits))

    async def agent(run):
        client = shared.with_options(base_url=run.base_url, api_key=run.api_key, max_retries=0)
        await asyncio.gather(chat(client, user("Q")), chat(client, user("R")))
        return 1

    assert [row.reward for row in play(policy, PROBLEMS, 3, agent=agent) if not row.continued] == [1] * 3


def test_a_worker_of_all_episodes_is_fine_in_a_context_of_its_own(policy):
    def agent_with(new_context):
        queue, together, workers = asyncio.Queue(), asyncio.Barrier(2), []
        shared = openai.AsyncOpenAI(api_key="none", max_retries=0)

        async def work():
            for _ in range(2):
                run = await queue.get()
                await chat(shared.with_options(base_url=run.base_url, api_key=run.api_key), user("Q"))

        async def agent(run):
            if not workers:
                workers.append(asyncio.create_task(work(), context=new_context()))
            await together.wait()
            queue.put_nowait(run)
            await workers[0]
            return 1

        return agent

    assert "context=contextvars.Context()" in refusal(policy, agent_with(contextvars.copy_context))
    assert [row.reward for row in play(policy, PROBLEMS, 2, agent=agent_with(contextvars.Context))] == [1, 1]


def test_a_call_may_go_out_from_the_port_of_another_episodes_connection_to_a_tool(policy):
    together, ports = threading.Barrier(2, timeout=20), []

    def connected(port, server):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        client.bind(("127.0.0.1", port))
        client.connect(server)
        return client

    def call(run):
        connection = HTTPConnection("127.0.0.1")
        connection.sock = connected(ports[0], ("127.0.0.1", urlsplit(run.base_url).port))
        connection.request("GET", "/v1/models", headers={"x-api-key": run.api_key})
        with connection.getresponse() as response:
            return response.status

    def agent(run):
        say(openai_client(run), user("Q"))
        if run.sample:
            together.wait()
            status = on_a_thread(call, run)
            together.wait()
            return status
        with connected(0, tool.getsockname()) as client:
            ports.append(client.getsockname()[1])
            together.wait()
            together.wait()
        return 1

    with socket.create_server(("127.0.0.1", 0)) as tool:
        assert [row.reward for row in play(policy, PROBLEMS, 2, agent=agent)] == [1, 200]
