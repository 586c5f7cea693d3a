"""Whole runs with agents: training, evaluation, the doctor, and collectors that run ahead."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
from calling import CALL, episode_of, trained
from unchanged_agents import on_a_framework

from ding_llm import recipes
from ding_llm.doctor import diagnose
from ding_llm.runs import Run

AGENTS = Path(__file__).with_name("unchanged_agents.py")


@pytest.fixture
def cfg_of(text_model):
    Path("own.py").write_text("def varied(completions):\n    return [sum(text.encode()) % 7 for text in completions]\n")
    tiny.write_jsonl("data.jsonl", tiny.rows(8))
    sizes = "rollout.prompts_per_step=1", "rollout.samples_per_prompt=3", "train.steps=2", "train.lr=1e-3"
    return lambda *more: tiny.config(text_model(), "data.path=data.jsonl", "reward=own.py:varied", *sizes, *more)


@pytest.mark.parametrize(
    ("setting", "turns", "rows"),
    [
        (f"agent={AGENTS}:streaming", 2, 1),
        (f"agent={AGENTS}:summarising", 4, 2),
        (f"agent={AGENTS}:delegating", 5, 4),
        pytest.param(f"agent={AGENTS}:on_a_framework", 2, 1, marks=pytest.mark.slow),
        pytest.param("agent_command=" + json.dumps([sys.executable, str(AGENTS)]), 2, 1, marks=pytest.mark.slow),
    ],
    ids=["streaming", "summarising", "delegating", "framework", "program"],
)
def test_an_unchanged_agent_trains_on_what_was_sampled_and_is_evaluated(setting, turns, rows, cfg_of):
    tiny.write_jsonl("held_out.jsonl", [{"prompt": "Other"}])
    recipes.train(cfg_of(setting, "eval.path=held_out.jsonl", "eval.greedy=false"))
    metrics = tiny.read_jsonl("run/metrics.jsonl")
    assert len(metrics) == 2 and [result["unscored"] for result in Run("run").evals] == [0, 0]
    for step in metrics:
        assert (step["samples"], step["unscored"], step["mean_turns"]) == (3, 0, turns)
        assert (step["agent/replies"], step["rewritten_histories"]) == (3 * turns, 3 * (rows - 1))
        assert step["logprob_gap"] < 1e-4 and step["grad_norm"] > 0
    logged = tiny.read_jsonl("run/rollouts.jsonl")
    assert len(logged) == 6 * rows and all(row["messages"][-1]["role"] == "assistant" for row in logged)
    assert "sk-ding" not in Path("run/rollouts.jsonl").read_text()


@pytest.mark.slow
def test_a_frameworks_tool_calls_stay_one_row(scripted):
    replies = ["<think>\nhm\n</think>\n\nWell.\n" + CALL, "5", CALL, "Yes"]
    policy = scripted(replies, template=("qwen3",))
    (row,) = rows = episode_of(policy, on_a_framework)
    assert trained(policy, rows) == [replies]
    assert [message["content"] for message in row.messages if message["role"] == "tool"] == ["5", "5"]


def test_the_doctor_plays_an_agent_and_names_its_failure(cfg_of):
    found = {finding.name: finding for finding in diagnose(cfg_of(f"agent={AGENTS}:delegating")).findings}
    assert [found[name].status for name in ("Failures", "Log-prob gap", "Update")] == ["ok"] * 3
    Path("broken.py").write_text("def agent(run):\n    return run.url\n")
    diagnosis = diagnose(cfg_of("agent=broken.py:agent"))
    assert not diagnosis.healthy and "has no attribute 'url'" in str(diagnosis)


@pytest.mark.ray
def test_a_prefix_that_breaks_in_every_episode_does_not_stall_an_async_run(cfg_of):
    roles = "distributed.collectors=1", "distributed.max_staleness=1", "train.steps=5"
    # Async samples depend on timing, so a reward of their text could be equal for a whole group.
    Path("unequal.py").write_text("def place(completions):\n    return list(range(len(completions)))\n")
    recipes.train(cfg_of(f"agent={AGENTS}:summarising", "reward=unequal.py:place", *roles))
    metrics = tiny.read_jsonl("run/metrics.jsonl")
    assert [(step["rewritten_histories"], step["unscored"]) for step in metrics] == [(3, 0)] * 5
    assert max(step["staleness"] for step in metrics) == 1 and np.all([step["grad_norm"] > 0 for step in metrics])
