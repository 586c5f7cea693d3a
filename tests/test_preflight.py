"""What `train`, the doctor and the studio all refuse before anything is loaded."""

import os
import sys
from pathlib import Path

import pytest
import tiny

from ding_llm import InputError, recipes
from ding_llm.config import load_config
from ding_llm.doctor import diagnose
from ding_llm.preflight import config_findings
from ding_llm.rewards import REWARD_FN
from ding_llm.rollout import WORKFLOW

# Neither exists, so a run that began to load would be refused for that.
BASE = {"model.path": "./no-model", "data.path": "no-rows.jsonl", "out": "run"}
SQL = {"buffer.storage_type": "sql"}
GAME = {"env": "ding_llm/GuessNumber-v0"}
RANKING = {"name": "judge", "args": {"url": "http://127.0.0.1:9/v1", "model": "m", "rubric": "r", "mode": "rank"}}


def _refusals(values):
    return [finding for finding in config_findings(load_config(BASE | values)) if finding.blocks]


@pytest.mark.parametrize(
    ("values", "key", "words"),
    [
        (
            SQL | {"buffer.replay": {"enable": True, "priority_fn": "decay_limit_randomization"}},
            "buffer.storage_type",
            "no priorities",
        ),
        (SQL | {"buffer.path": "buffer.db"}, "buffer.path", "no URL that is supported"),
        (SQL | {"buffer.name": "my table"}, "buffer.name", "cannot name a table"),
        ({"buffer.input_save_path": "in.txt"}, "buffer.input_save_path", "can hold no copy"),
        ({"buffer.operators": [{"name": "reward_filter", "args": {"x": 1}}]}, "buffer.operators.0.args", "no argument"),
        ({"reward": ["numeric", {"name": "length", "args": {"span": 1}}]}, "reward.1.args", "no argument 'span'"),
        ({"reward": "reward_model"}, "reward", "'path'"),
        ({"reward": [RANKING], "rollout.samples_per_prompt": 1}, "rollout.samples_per_prompt", "several replies"),
        ({"reward": [RANKING], "eval.path": "held.jsonl"}, "data.tasksets", "cannot evaluate"),
        ({"reward_workers": 0, "reward_timeout_s": 1}, "reward_workers", "Only a process"),
        ({"distributed.max_staleness": 1}, "distributed.max_staleness", "Set distributed.collectors"),
        ({"distributed": {"learners": 2, "address": "head"}}, "distributed.address", "host:port"),
        ({"data.selector": "offline_easy2hard"}, "data.selector", "Set feature_keys"),
        ({"data.split": "test"}, "data.path", "is one file"),
        ({"data.encoding": "utf-9"}, "data.encoding", "is no encoding"),
        ({"env": "Nowhere-v0"}, "env", "Nowhere"),
        (GAME | {"env_args": {"hihg": 3}}, "env_args", "no argument 'hihg'"),
        (GAME | {"data.path": None, "reward": "numeric"}, "data.answer_key", "needs answers"),
        ({"tools": [{"mcp": {}}]}, "tools", "either a `command` or a `url`"),
        ({"workflow": "agent"}, "workflow", "nothing to work with"),
        ({"eval": {"path": "h.jsonl", "samples_per_prompt": 0, "greedy": False}}, "eval.samples_per_prompt", "needs"),
        ({"algorithm.kl_penalty_coef": 0.1}, "algorithm.kl_penalty_coef", "would have no effect"),
        ({"train.optimizer": "adam"}, "train.optimizer", "Did you mean 'adamw'"),
        ({"train.optimizer_args": {"momentum": 1}}, "train.optimizer_args", "does not fit adamw"),
        ({"algorithm": {"name": "jsd", "teacher_hint": "{answer"}}, "algorithm.teacher_hint", "is no template"),
        ({"lora.alpha": 4}, "lora.rank", "LoRA is off"),
    ],
)
def test_a_mistake_is_refused_at_its_key_before_anything_loads(values, key, words):
    (finding,) = _refusals(values)
    assert (finding.key, finding.of_machine) == (key, False)
    assert words in finding.text
    for command in (recipes.train, diagnose):
        with pytest.raises(InputError) as refused:
            command(BASE | values)
        assert str(refused.value) == finding.text


@pytest.mark.parametrize(
    ("module", "values"),
    [
        ("vllm", {"rollout.engine": "vllm"}),
        ("ray", {"distributed.collectors": 1}),
        ("wandb", {"wandb.enable": True}),
        ("math_verify", {"reward": "math_verify"}),
        ("textarena", {"env": "textarena:Wordle-v0"}),
    ],
)
def test_a_missing_package_is_this_machines_lack(monkeypatch, module, values):
    monkeypatch.setitem(sys.modules, module, None)
    (finding,) = _refusals(values)
    assert finding.of_machine
    assert "pip install" in finding.text


def test_vllms_limits_need_no_model():
    for values, words in (
        ({"lora.rank": 1024}, "ranks up to 512"),
        ({"vllm.args": {"max_num_seqs": 4}}, "set by the engine"),
        ({"lora.rank": 4, "model.frozen_dtype": "nf4"}, "nf4 base"),
    ):
        assert any(words in finding.text for finding in _refusals(values | {"rollout.engine": "vllm"}))


def test_the_checks_run_no_code_of_the_users_and_write_nothing(monkeypatch):
    Path("mine.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(os.getcwd())

    class Registered:
        def __init__(self):
            Path("built").touch()

    monkeypatch.setitem(REWARD_FN._entries, "registered", Registered)
    stores = SQL | {"buffer.path": "sqlite:///new/buffer.db", "buffer.input_save_path": "sqlite:///new/in.db"}
    for name in ("mine.py:f", "mine:f", "mine.f"):
        for values in (
            dict.fromkeys(("algorithm.loss", "algorithm.advantage", "algorithm.kl_estimator", "data.selector"), name),
            {"reward": [name, "registered"], "env": name, "tools": [name], "workflow": name},
            {"buffer.replay": {"enable": True, "priority_fn": name}, "eval.sets": [{"agent": name}]},
            stores | {"buffer.operators": [{"name": name}], "tools": [{"schema": {"name": "f"}, "handler": name}]},
            {"env": "mine:Game-v0", "reward": "registered", "train.optimizer": name},
        ):
            assert _refusals(values) == []
    assert os.listdir() == ["mine.py"]


def test_beside_own_code_only_what_holds_for_any_code_is_refused():
    Path("mine.py").touch()
    own = {"algorithm.loss": "mine.py:loss", "reward": "mine.py:score"}
    assert _refusals(own) == _refusals(own | {"algorithm.teacher_path": "teacher"}) == []
    assert "data would pile up" in _refusals(own | {"train.groups_per_batch": 1})[0].text
    (finding,) = _refusals({"agent": "mine.py:solve", "workflow": "mine.py:play"})
    assert finding.text.startswith("agent has no effect on the workflow <your code>.")


def test_text_that_looks_like_a_path_of_code_is_none():
    described = {"name": "run", "description": "Runs main.py: the program.", "parameters": {"type": "object"}}
    Path("mine.py").touch()
    for values in (
        {"algorithm": {"name": "jsd", "teacher_hint": "This is solution.py: {answer}"}},
        {"wandb.name": "reward.py:strict", "out": "runs/reward.py:strict"},
        {"tools": [{"schema": described, "handler": "mine.py:run"}]},
    ):
        assert _refusals(values) == []
    absent = {"tools": [{"schema": described, "handler": "a.py:f"}], "reward": ["length", "b.py:f"]}
    absent |= {"train.optimizer": "c.py:f", "eval.sets": [{"agent": "d.py:f"}]}
    places = {"tools.0.handler", "reward.1.name", "train.optimizer", "eval.sets.0.agent"}
    assert {finding.key for finding in _refusals(absent)} == places


def test_vllm_may_be_only_on_the_other_machines_of_a_cluster(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    cluster = {"rollout.engine": "vllm", "distributed.collectors": 1, "distributed.address": "auto"}
    evaluating = cluster | {"eval.path": "held.jsonl"}
    assert _refusals(cluster) == _refusals(evaluating | {"distributed.evaluator": True}) == []
    for values in (evaluating, cluster | {"distributed.address": "local"}):
        assert "needs vLLM" in _refusals(values)[0].text


def test_a_name_may_be_registered_by_the_file_of_a_reward(model_dir, monkeypatch):
    monkeypatch.setattr(WORKFLOW, "_entries", dict(WORKFLOW._entries))
    Path("mine.py").write_text(
        "from ding_llm.rollout import WORKFLOW\n"
        "@WORKFLOW.register_module('once')\n"
        "async def once(episode): await episode.reply()\n"
        "def score(completions): return [len(text) for text in completions]\n"
    )
    tiny.write_jsonl("rows.jsonl", tiny.rows())
    assert not _refusals({"workflow": "once"})[0].of_machine
    assert _refusals({"workflow": "once", "reward": "mine.py:score"})[0].of_machine
    cfg = tiny.config(model_dir(), "data.path=rows.jsonl", "reward=mine.py:score", "train.steps=1")
    assert recipes.train(cfg.replace({"workflow": "once"})).train_iter == 1
    with pytest.raises(InputError, match="Did you mean 'once'"):
        recipes.train(cfg.replace({"workflow": "onse", "out": "other"}))
