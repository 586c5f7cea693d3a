"""Real environments, and the interfaces of others."""

import random
import re
import warnings
from collections import namedtuple

import gymnasium
import numpy as np
import pytest
import reasoning_gym
import textarena
from gymnasium.utils.env_checker import check_env
from playing import Countdown, play

from ding_llm import InputError
from ding_llm.envs import GuessNumber, InWords, RunningTotal, make_env
from ding_llm.rollout import Workflows


@pytest.mark.parametrize("name", ["ding_llm/GuessNumber-v0", "ding_llm/RunningTotal-v0"])
def test_built_in_passes_check_env_without_a_warning(name):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check_env(gymnasium.make(name).unwrapped)


@pytest.mark.parametrize("seed", range(20))
def test_guess_number_yields_to_bisection(seed):
    env, low, high, done = GuessNumber(), 1, 9, False
    env.reset(seed=seed)
    while not done:
        guess = (low + high) // 2
        hint, reward, done, truncated, _ = env.step(f"I say {guess}.")
        low, high = (guess + 1, high) if "Higher" in hint else (low, guess - 1)
    assert reward == 1 and not truncated


@pytest.mark.parametrize("reply", ["1 2 3 4 5 6 7 8 9", "", "4.5", "9" * 5000])
def test_guess_number_takes_one_whole_number(reply):
    env = GuessNumber()
    env.reset(seed=0)
    assert env.step(reply)[1] == -0.1


@pytest.mark.parametrize("error", [0, 1])
def test_running_total_rewards_each_right_total(error):
    env = RunningTotal(turns=4)
    text, total, rewards = env.reset(seed=3)[0], 0, []
    for _ in range(4):
        total += sum(int(each.replace(" ", "")) for each in re.findall(r"-? ?\d+", text))
        text, reward, done, *_ = env.step(str(total + error))
        rewards.append(reward)
    assert done and rewards == [0.25 * (1 - error)] * 4


def test_frozen_lake_in_words(scripted, caplog):
    moves = ["Down.", "hm", "not left but down", "right", "right", "down", "RIGHT"]
    (row,) = play(scripted(moves, "env=FrozenLake-v1", "env_args={is_slippery: false}"), 1)
    assert (row.reward, row.finish_reason, len(row.turns)) == (1, "stop", 7)
    seen = [each["content"] for each in row.messages[::2]]
    assert seen[0].endswith("left, down, right, up.\nP F F F\nF H F H\nF F F H\nH F F G")
    assert seen[1:3] == ["S F F F\nP H F H\nF F F H\nH F F G", "Reply with one of: left, down, right, up."]
    states = [turn["state"] for turn in row.turns]
    assert states[1] == states[2] != states[3] and caplog.text.count("InWords puts it into words") == 1


def test_gymnasiums_time_limit_truncates(scripted):
    (row,) = play(
        scripted(lambda _: "left", "env=FrozenLake-v1", "env_args={max_episode_steps: 2, is_slippery: false}"), 1
    )
    assert (row.finish_reason, len(row.turns)) == ("truncated", 2)


def test_other_discrete_environments():
    env = make_env("CliffWalking-v1")
    assert env.reset(seed=0)[0] == "Reply with one of: 0, 1, 2, 3.\nObservation: 36"
    assert [env.step(each)[:2] for each in ("10", "0")] == [
        ("Reply with one of: 0, 1, 2, 3.", -1),
        ("Observation: 24", -1),
    ]
    env = InWords(gymnasium.make("CartPole-v1"), ["left", "right"], lambda state: f"{state[2]:.0f}", "Balance.")
    assert env.reset(seed=0)[0].startswith("Balance. Reply with one of: left, right.") and env.step("left")[1] == 1
    with pytest.raises(InputError, match="Only discrete"):
        InWords(gymnasium.make("Pendulum-v1"))
    with pytest.raises(InputError, match="has 4 actions"):
        InWords(gymnasium.make("FrozenLake-v1"), ["a", "b"])


def bisect(prompt):
    low, high = 1, 20
    for guess, hint in re.findall(r"\[(\d+)\]<.*?\n.*\nThe target number is (\w+)", prompt):
        low, high = (int(guess) + 1, high) if hint == "higher" else (low, int(guess) - 1)
    return f"[{(low + high) // 2}]"


@pytest.mark.parametrize(
    "env",
    ["textarena:GuessTheNumber-v0", "textarena:GuessTheNumber-v0-raw", lambda: textarena.make("GuessTheNumber-v0")],
)
def test_textarena_guess_the_number(env, scripted):
    rows = play(scripted(bisect), 6, 3, env=env)
    for row in rows:
        assert (row.reward, row.finish_reason) == (1, "stop")
        assert row.completion == f"[{random.Random(row.problem.row['seed']).randint(1, 20)}]"
        assert sum("You are playing" in each["content"] for each in row.messages) == 1
    assert max(len(each.turns) for each in rows) > 2


def test_textarena_ends_on_invalid_moves_and_refuses_two_players(scripted):
    (row,) = play(scripted(lambda _: "no idea"), 1, env="textarena:GuessTheNumber-v0")
    assert (len(row.turns), row.reward, row.info["env"]["invalid_move"]) == (2, 0, True)
    with pytest.raises(InputError, match="single-player"):
        play(scripted([]), 1, env="textarena:TicTacToe-v0")


def test_reasoning_gym_questions_and_scores_are_the_datasets(scripted):
    dataset = reasoning_gym.create_dataset("leg_counting", seed=0, size=3, max_animals=4)
    forms = ["{}", "So <answer> {} </answer>", "about {}"]

    def answer(prompt):
        return next(
            form.format(each["answer"]) for form, each in zip(forms, dataset, strict=True) if each["question"] in prompt
        )

    by_name = play(scripted(answer, "env=reasoning_gym:leg_counting", "env_args={max_animals: 4}"), 3)
    for rows in by_name, *(play(scripted(answer), 3, env=env) for env in (dataset, lambda: dataset)):
        partial = dataset.score_answer(rows[2].completion, dataset[2])
        assert [each.reward for each in rows] == [1, 1, partial] and 0 < partial < 1


def test_gem_interface(scripted):
    class Game:
        def reset(self, seed=None):
            return f"Start {seed}.\n", {"suffix": "Your move."}

        def step(self, action):
            return "Again.", 0.5, action == "end", action == "end", {"suffix": "Your move."}

    (row,) = play(scripted(["go", "end"]), 1, env=Game)
    assert [each["content"] for each in row.messages[:3]] == ["Start 0.\nYour move.", "go", "Again.\nYour move."]
    assert (row.reward, row.finish_reason) == (1, "stop")


@pytest.mark.parametrize("outermost", [True, False])
def test_gems_observation_wrapper_does_not_repeat_the_history(outermost, scripted):
    class Game:
        def reset(self, seed=None):
            return "Start.", {"prefix": "Rules. "}

        def step(self, action):
            return "Again.", 0, action == "end", False, {}

    class Wrapper:
        def __init__(self, env):
            self.env = env
            vars(self).update(vars(env) | vars(self))  # As GEM's wrappers do.

        def reset(self, seed=None):
            return self.env.reset(seed)

        def step(self, action):
            return self.env.step(action)

    class ObservationWrapper(Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.obs_queue = ["Start."]

        def step(self, action):
            observation, *rest = self.env.step(action)
            self.obs_queue.append(observation)
            return "\n".join(self.obs_queue), *rest

    outer, inner = (ObservationWrapper, Wrapper) if outermost else (Wrapper, ObservationWrapper)
    (row,) = play(scripted(["go", "end"]), 1, env=lambda: outer(inner(Game())))
    assert [each["content"] for each in row.messages[::2]] == ["Rules. Start.", "Again.", "Again."]


def test_environment_with_a_score_answer_method_is_no_dataset(scripted):
    class Quiz(Countdown):
        def score_answer(self, answer):
            pass

    assert play(scripted(lambda _: "a"), 1, env=Quiz)[0].reward == 6


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gymnasium.wrappers.TimeLimit(env, 9)])
def test_factory_that_shares_an_instance_is_refused(wrap, scripted):
    shared = Countdown()
    rows = play(scripted(lambda _: "a"), 3, env=lambda: wrap(shared))
    assert ["same Countdown twice" in each.info.get("error", "") for each in rows] == [False, True, True]


def test_di_engine_interface_and_an_instance_that_is_copied(scripted):
    class Game:
        def seed(self, seed, dynamic_seed=True):
            self.text, self.steps = f"{seed} {dynamic_seed}", 0

        def reset(self):
            return self.text

        def step(self, action):
            self.steps += 1
            return namedtuple("Timestep", "obs reward done info")("x", np.array([2.0]), self.steps == 2, {})

    rows = play(scripted(lambda _: "a"), 2, 2, env=Game())
    assert [(each.messages[0]["content"], each.reward) for each in rows[1:3]] == [("0 False", 4), ("1 False", 4)]


def test_bad_env_args_are_refused_at_once():
    with pytest.raises(InputError, match="Check env_args"):
        make_env(GuessNumber, hihg=3)


@pytest.mark.parametrize(
    ("env", "key"),
    [
        ("FrozenLake-v1", "is_slippery"),
        ("ding_llm/GuessNumber-v0", "max_episode_steps"),
        ("textarena:GuessTheNumber-v0", "max_turns"),
        ("reasoning_gym:leg_counting", "max_animals"),
    ],
)
def test_misspelt_env_arg_is_refused_before_any_episode(env, key):
    Workflows({"env": env, "env_args": {key: 5}})
    with pytest.raises(InputError, match=f"Did you mean '{key}'"):
        Workflows({"env": env, "env_args": {key[:-1]: 5}})
