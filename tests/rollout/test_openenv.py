"""OpenEnv's environments, in this process and on its own server."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import cloudpickle
import pytest
import tiny
from playing import play, shown
from serving import call, results, serving

from ding_llm import InputError
from ding_llm._core import background
from ding_llm._core.plugins import import_file
from ding_llm.cli import main
from ding_llm.data import Problem
from ding_llm.envs.making import EnvMaker
from ding_llm.rollout import Workflows
from ding_llm.rollout.episodes.mcp_connection import ServerError

pytestmark = pytest.mark.slow  # OpenEnv takes seconds to import.
ECHO_FILE = """
from __future__ import annotations
from openenv.core.env_server import Action, Environment, Observation, State

class Say(Action):
    message: str

class Text(Observation):
    text: str

class Echo(Environment):
    state = State()

    def __init__(self, turns=2):
        super().__init__()
        self.turns_left = turns

    def reset(self, seed=None):
        return Text(text=f"Say {seed}")

    def step(self, action: Say):
        self.turns_left -= 1
        return Text(text="More", reward=sum(action.message.encode()) % 7, done=not self.turns_left)
"""


@pytest.fixture(scope="module")
def envs():
    """Each environment with the type of its actions."""
    from fastmcp import FastMCP
    from openenv.core.env_server import Action, CallToolAction, Environment, MCPEnvironment, Observation, State

    class Say(Action):
        message: str

    class Move(Action):
        """Walk along the line."""

        way: Literal["left", "right"]
        steps: int = 1

    class Text(Observation):
        text: str

    class Place(Observation):
        at: int
        goal: int

    class Echo(Environment):
        state, alive, most_alive = State(), 0, 0

        def reset(self, seed=None, word="it"):
            Echo.alive += 1
            Echo.most_alive = max(Echo.most_alive, Echo.alive)
            self.turn = 0
            return Text(text=f"Say {word} {seed}", metadata={"answer": "hidden"})

        def step(self, action: Say):
            self.turn += 1
            return Text(text=f"{self.turn}:{action.message}", reward=len(action.message), done=self.turn == 2)

        def close(self):
            Echo.alive -= hasattr(self, "turn")

    class Line(Environment[Move, Place, State]):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def reset(self, seed=None):
            self.at = 0
            return Place(at=0, goal=3)

        def step(self, action):
            if action.steps == 13:
                raise KeyError("a bug")
            self.at += action.steps if action.way == "right" else -action.steps
            return Place(at=self.at, goal=3, reward=5 if self.at == 3 else -1, done=self.at == 3)

    class Shop(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def __init__(self):
            server, self.items = FastMCP("shop"), []

            @server.tool
            def buy(item: str) -> str:
                """Buys one item."""
                if item == "moon":
                    raise ValueError("Not for sale")
                self.items.append(item)
                return ", ".join(self.items)

            super().__init__(server)

        def reset(self, **row):
            return Observation()

        def _step_impl(self, action, **_):
            raise NotImplementedError

        async def step_async(self, action, **_):
            observation = await super().step_async(action)
            if len(self.items) == 2:
                observation.reward, observation.done = 7, True
            return observation

    return {"echo": (Echo, Say, Text), "line": (Line, Move, Place), "shop": (Shop, CallToolAction, Observation)}


@pytest.fixture
def served(envs):
    from openenv.core.env_server import create_fastapi_app

    with ExitStack() as stack:
        yield (
            lambda name, sessions=1: (
                "openenv:" + stack.enter_context(serving(create_fastapi_app(*envs[name], max_concurrent_envs=sessions)))
            )
        )


@pytest.fixture(params=["class", "url"])
def env(request, envs, served):
    return served if request.param == "url" else lambda name: envs[name][0]


def test_action_of_one_text_is_the_reply_and_episodes_take_turns(env, envs, scripted):
    policy = scripted(["<think>hm</think>ab", "cde"])
    rows = play(policy, [Problem("", row={"seed": 4, "word": "hi", "other": 1})], 3, env=env("echo"))
    for row in rows:
        assert [message["content"] for message in row.messages[::2]] == ["Say hi 4", "1:ab", "2:cde"]
        assert (row.reward, row.finish_reason) == (5, "stop")
    assert len(rows) == 3 and envs["echo"][0].most_alive == 1


def test_typed_action_is_a_tool_and_only_the_environment_ends_the_episode(env, scripted):
    right = call("step", way="right")
    policy = scripted([call("step", way="up"), "I give up.", call("step", way="right", steps="2"), right + right])
    workflows = cloudpickle.loads(cloudpickle.dumps(Workflows(policy.cfg, env=env("line"))))
    (row,) = policy.rollout([Problem("Walk.", row={"seed": 0})], workflows=workflows)
    refused, moved, arrived, late = results(row)
    assert "'up' is not one of" in refused and late == "The episode is over."
    assert [json.loads(moved), json.loads(arrived)] == [{"at": 2, "goal": 3}, {"at": 3, "goal": 3}]
    assert (row.reward, row.finish_reason, row.info["tool_errors"]) == (4, "stop", 2)
    text = shown(policy.tokenizer, row)
    assert "Walk along the line." in text and "metadata" not in text


def test_exception_in_a_step_is_not_the_models_to_read(env, scripted):
    with pytest.raises(ServerError, match=r"step failed.*a bug"):
        play(scripted([call("step", way="left", steps=13)]), 1, env=env("line"))


def test_mcp_style_environment_offers_its_tools(env, scripted):
    shop = env("shop")
    policy = scripted([call("buy", item="tea"), call("buy", item="moon"), call("buy", item="jam")])
    for row in play(policy, [Problem("Shop.")], 2, env=shop):
        first, refused, second = results(row)
        assert (first, second, row.reward) == ("tea", "tea, jam", 7) and "Not for sale" in refused
        assert "Buys one item." in shown(policy.tokenizer, row)
    assert play(scripted(["No."]), [Problem("Shop.")], env=shop)[0].reward == 0


def test_command_line_trains_and_evaluates_alike_on_a_class_and_on_its_server(text_model):
    from openenv.core.env_server import create_fastapi_app

    Path("my_env.py").write_text(ECHO_FILE)
    mine = import_file("my_env.py", "environment")
    command = ["train", f"model.path={text_model()}", "model.device=cpu", "train.steps=2", "eval.seeds=2"]
    command += ["rollout.max_new_tokens=4", "rollout.prompts_per_step=1", "rollout.samples_per_prompt=3"]
    command += ["eval.samples_per_prompt=1", "eval.greedy=false"]
    assert main([*command, "env=my_env.py:Echo", "env_args.turns=3", "out=class"]) == 0
    with serving(create_fastapi_app(lambda: mine.Echo(3), mine.Say, mine.Text)) as url:
        assert main([*command, f"env=openenv:{url}", "out=url"]) == 0
    rewards = []
    for out in "class", "url":
        steps, evals = tiny.read_jsonl(f"{out}/metrics.jsonl"), tiny.read_jsonl(f"{out}/evals.jsonl")
        assert [(step["unscored"], step["mean_turns"], step["grad_norm"] > 0) for step in steps] == [(0, 3, True)] * 2
        assert [result["unscored"] for result in evals] == [0, 0]
        rewards.append([line["reward"] for line in steps + evals])
    assert rewards[0] == rewards[1]


def test_server_that_stays_full_stops_the_run(served, scripted):
    url = served("line")
    with EnvMaker(url, {})().sync() as other:
        other.reset()
        with pytest.raises(ServerError, match="no free session"):
            play(scripted(["."], "rollout.step_timeout_s=0.5"), 4, env=url)


def test_lost_session_is_not_replaced_by_a_new_one(served):
    from websockets import ConnectionClosed

    async def lose_and_step():
        async with EnvMaker(served("line", sessions=2), {})() as client:
            await client.reset()
            await client._ws.close()
            await client.step({"way": "left"})

    with pytest.raises(ConnectionClosed):
        background.finish(lose_and_step())


def test_mistakes_name_the_fix(envs, scripted):
    with pytest.raises(InputError, match="write openenv:URL"):
        Workflows({"env": "http://localhost:8000"})
    with pytest.raises(InputError, match="Set env to its class"):
        play(scripted(["."]), 1, env=lambda: envs["line"][0]())
