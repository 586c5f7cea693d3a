"""Whole sweeps of a tiny model."""

import json
import shlex
import signal
import sqlite3
import subprocess
from pathlib import Path

import kills
import pytest
import sweeping
import tiny
from pretended_runs import wait_until

from ding_llm import recipes
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.runs import Run, compare
from ding_llm.storage import load_state, loop_format
from ding_llm.sweep import sweep
from ding_llm.sweep.fork import Source, begin_fork

MINE = """
import os, pathlib, time

def graded(completions, **kwargs):
    return [sum(text.encode()) % 11 / 10 for text in completions]

def fragile(completions, trainer_state, api_key=None, note=None, fails=False):
    if fails and trainer_state.global_step == 1 and pathlib.Path("outage").exists():
        raise OSError(f"{api_key} is down")
    return graded(completions)

def slow(completions, trainer_state):
    if trainer_state.global_step == 1 and not pathlib.Path("reached").exists():
        pathlib.Path("reached").touch()
        time.sleep(600)
    return graded(completions)

class CountingLoss:
    calls = 0

    def __call__(self, logprob, action_mask, advantages):
        self.calls += 1
        return -(logprob * advantages * action_mask).sum(), {}

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
"""


@pytest.fixture(autouse=True)
def _files(model_dir):
    Path("mine.py").write_text(MINE + kills.ENV)
    tiny.write_jsonl("problems.jsonl", tiny.rows(12))
    settings = {"model.path": model_dir(), "model.device": "cpu", "reward": "mine.py:graded", "train.lr": 3e-3}
    settings |= {"data.path": "problems.jsonl", "eval.split": "[-3:]", "eval.greedy": False, "train.steps": 1}
    settings |= {"rollout": {"prompts_per_step": 2, "samples_per_prompt": 3, "max_new_tokens": 4}}
    Path("config.yaml").write_text(json.dumps(settings))


@pytest.fixture
def started(monkeypatch):
    return sweeping.in_this_process(monkeypatch)


def command(line):
    return main(["sweep", *shlex.split(line)])


def names(jobs):
    found = [job.name for job in jobs]
    jobs.clear()
    return found


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def weights(run):
    return kills._exact(load_state(Path(run, "checkpoints/final")))


def logs(run):
    metrics = [{key: value for key, value in line.items() if "time" not in key} for line in Run(run).metrics]
    return metrics, [{key: value for key, value in line.items() if "time" not in key} for line in Run(run).evals]


def test_a_sweep_grows_and_refuses_another_base(started, capsys):
    assert command("config.yaml out=s --variant algorithm.loss=gspo --variant train.lr=0") == 0
    assert names(started) == ["algorithm.loss=gspo_seed=0", "train.lr=0_seed=0"]
    recipes.train(load_config("config.yaml", ["algorithm.loss=gspo", "out=alone"]))
    assert "Held-out reward on 3 problems" in capsys.readouterr().out
    assert weights("s/algorithm.loss=gspo_seed=0") == weights("alone") != weights("s/train.lr=0_seed=0")

    # The same values in other spellings, a key that changes only the speed, and one more seed.
    assert command("config.yaml train.lr=0.0,0e0 seed=0,1 train.tokens_per_microbatch=99 out=./s/") == 0
    assert names(started) == ["train.lr=0.0_seed=1"]
    assert [setting.seeds for setting in compare("s").settings] == [[0], [0, 1]]
    # A key that was not varied before.
    assert command("config.yaml train.lr=0 rollout.temperature=1,0.5 out=s") == 0
    assert names(started) == ["train.lr=0_rollout.temperature=0.5_seed=0"]
    assert len({run.name for run in Path("s").glob("*/")}) == 4

    before = contents("s")
    for settings, message in {
        "train.steps=2": "changes train.steps from 1 to 2",
        "algorithm.kl_coef=0.1 'checkpoint.allow_changes=[algorithm]'": "changes algorithm.kl_coef from 0.0 to 0.1",
        "--fork alone": "are no forks",
    }.items():
        assert command(f"config.yaml seed=5 out=s {settings}") == 2 and message in capsys.readouterr().err
    Path("config.yaml").write_text(Path("config.yaml").read_text().replace("0.003", "0.004"))
    assert command("config.yaml out=s --variant algorithm.loss=gspo --variant train.lr=0") == 2
    assert "changes train.lr from 0.003 to 0.004" in capsys.readouterr().err
    for rows, message in [(tiny.rows(12)[1:], "training data has changed"), (tiny.rows(13), "held-out data is not")]:
        tiny.write_jsonl("problems.jsonl", rows)
        assert command("config.yaml train.lr=0 seed=5 out=s") == 2 and message in capsys.readouterr().err
    assert contents("s") == before and not started


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.lr=0,fast", "train.lr='fast'"),
        ("train.rl=0,1", "Unknown config key"),
        ("algorithm.loss=ppo,gpso", "algorithm.loss=gpso_seed=0: Unknown"),
        ("--variant --variant buffer.operators=[{name:\\ nothing}]", "Unknown"),
        ("--variant --variant algorithm.teacher_path=x", "has no effect"),
        ("model.device=cpu,cuda:99", "cuda:99"),
        ("--variant --variant distributed.collectors=1 distributed.address=nonsense", "Cannot join the Ray cluster"),
        ("eval.seed=0,1", "another eval.seed"),
        ("reward=numeric,mine.py:graded", "another reward"),
        ("env=mine.py:Dice env_args.sides=4,6", "another env_args"),
        ("data.path=problems.jsonl,more.jsonl", "held-out data is not that of the other runs"),
        ("--variant out=t", "out cannot differ"),
        ("--variant env_args.api_key=swordfish-22", "holds a secret"),
        ("buffer.input_save_path=postgresql://localhost:1/db", "one table"),
        ("--gpus-per-run 0", "above 0"),
        ("--fork nowhere", "is no checkpoint"),
        ("out=config.yaml/s", "not a writable folder"),
    ],
)
def test_bad_input_is_refused_before_any_run(settings, message, started, capsys):
    tiny.write_jsonl("more.jsonl", tiny.rows(20))
    assert command(f"config.yaml out=s {settings}") == 2
    error = capsys.readouterr().err
    assert message in error and "swordfish" not in error
    assert not started and not Path("s").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"data.shuffle": True, "rollout.temperature": [1, 0.3], "rollout.max_new_tokens": 3, "lora.rank": 2},
        pytest.param(
            {"env": "mine.py:Dice", "data.path": None, "eval.split": None, "eval.seeds": 3, "reward": None},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["rows", "environment"],
)
def test_an_untrained_model_scores_the_same_in_every_run(settings, started):
    grid = {"train.lr": 0, "seed": [0, 1], "eval.samples_per_prompt": 3} | settings
    runs = [Run(folder) for folder in sweep("config.yaml", grid, out="s").finished]
    scores = {(line["reward"], line["reward_std"]) for run in runs for line in run.evals}
    assert len(runs) == len(started) > 1 and len(scores) == 1
    assert len({str([row["tokens"] for row in run.rollouts(1)]) for run in runs}) == len(runs)
    (other,) = sweep("config.yaml", grid | {"eval.seed": 1, "seed": 0, "rollout.temperature": 1}, out="t").finished
    assert (Run(other).evals[0]["reward"], Run(other).evals[0]["reward_std"]) not in scores


def test_a_failed_run_is_tried_again_and_no_secret_is_stored(started, capsys, caplog, monkeypatch):
    monkeypatch.setenv("NOTE_TOKEN", "correct-horse-9")
    Path("outage").touch()
    line = """config.yaml train.steps=2 out=s 'eval.sets=[{path: held.jsonl, reward: mine.py:graded}]' eval.split=null
        max_failed_steps=1
        'reward=[{name: mine.py:fragile, args: {api_key: swordfish-22}}]'
        --variant reward.0.args.fails=true,false 'reward.0.args.note=${env:NOTE_TOKEN}'"""
    tiny.write_jsonl("held.jsonl", tiny.rows(2))
    assert command(line) == 1
    failed, other = names(started)
    output = "".join(capsys.readouterr()) + caplog.text
    assert f"These runs failed: {failed}." in output and f"{failed}/log.txt" in output
    assert len(Run(f"s/{failed}").metrics) == 1
    assert f"Left out 1 run that did not finish: s/{failed} (at step 1)" in " ".join(output.split())
    Path("outage").unlink()
    assert command(line) == 0 and names(started) == [failed]
    assert weights(f"s/{failed}") == weights(f"s/{other}")
    written = b"".join(bytes(path) + content for path, (content, _) in contents("s").items()) + output.encode()
    assert b"swordfish" not in written and b"correct-horse" not in written


def test_runs_share_no_store(started):
    line = (
        "config.yaml seed=0,1 out=s buffer.storage_type=sql buffer.path=sqlite:///a.db buffer.input_save_path=b.jsonl"
    )
    assert command(line) == 0 and not Path("a.db").exists() and not Path("b.jsonl").exists()
    assert [setting.seeds for setting in compare("s").settings] == [[0, 1]]
    for run in ("s/seed=0", "s/seed=1"):
        assert len(tiny.read_jsonl(f"{run}/b.jsonl")) == 6
        assert sqlite3.connect(f"{run}/a.db").execute("select count(*) from experiences").fetchone() == (6,)


def test_runs_share_no_table_of_a_server_and_no_wandb_name(monkeypatch):
    jobs = []
    sweeping.in_this_process(monkeypatch)
    monkeypatch.setattr("ding_llm.sweep.running.run_jobs", lambda left, gpus: jobs.extend(left) or {})
    monkeypatch.setenv("WANDB_NAME", "mine")
    for out in ("s", "t", "s"):
        command(f"config.yaml seed=0,1 out={out} wandb.enable=true buffer.path=postgresql://localhost:1/db")
    configs = [job.call.args[0] for job in jobs]
    tables = [cfg.buffer.name for cfg in configs]
    assert len(set(tables)) == 4 and tables[:2] == tables[4:]
    assert [cfg.wandb.name for cfg in configs[:2]] == ["mine/seed=0", "mine/seed=1"]


def train(*settings):
    recipes.train(load_config("config.yaml", ["out=source", "train.steps=3", "checkpoint.every=1", *settings]))


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.kl_coef=0.1 train.schedule=cosine eval.every=1 buffer.input_save_path=source/input.jsonl",
        pytest.param(
            "algorithm.name=ppo lora.rank=2 buffer.replay.enable=true buffer.path=source/copy.jsonl",
            marks=pytest.mark.slow,
        ),
        pytest.param("algorithm.name=dapo algorithm.loss=mine.py:CountingLoss", marks=pytest.mark.slow),
        pytest.param("algorithm.name=sft data.answer_key=answer train.rows_per_batch=2", marks=pytest.mark.slow),
    ],
)
def test_an_unchanged_fork_equals_the_continued_run(settings, started):
    train(*settings.split())
    before = contents("source")
    assert command("out=s --fork source/checkpoints/iteration_1") == 0
    assert weights("s/seed=0") == weights("source") and logs("s/seed=0") == logs("source")
    assert Run("s/seed=0").steps == Run("source").steps[1:]
    assert contents("source") == before and not Path("s/seed=0/checkpoints/iteration_1").exists()


def test_a_forks_own_settings_take_effect(started, capsys):
    replay = "buffer.replay.enable=true", "buffer.replay.priority_fn=decay_limit_randomization"
    train("train.steps=1", "algorithm.loss=mine.py:CountingLoss", *replay)
    line = "train.steps=2 out=s --fork source --variant seed=0,1 --variant train.lr=0"
    assert command(f"{line} --variant algorithm.name=dapo algorithm.loss=ppo") == 0
    same, frozen, dapo, reseeded = (f"s/{name}" for name in names(started))
    assert weights(frozen)["model"] == weights("source")["model"] != weights(same)["model"]
    assert weights(same)["optimizer"]["moments"][0]["step"] != weights("source")["optimizer"]["moments"][0]["step"]
    assert [row["tokens"] for row in Run(reseeded).rollouts(2)] != [row["tokens"] for row in Run(same).rollouts(2)]
    streams = [loop_format.read(Path(run, "checkpoints/final"))["task"] for run in (same, reseeded)]
    priorities = [state["middleware"]["OffPolicyLearner"]["0"]["0"]["priority_fn"] for state in streams]
    assert priorities[0] != priorities[1]
    assert streams[0]["random"]["python"][1].tolist() != streams[1]["random"]["python"][1].tolist()
    comparison = compare("s")
    assert sorted(setting.seeds for setting in comparison.settings) == [[0], [0], [0, 1]]
    assert all([point.step for point in setting.curve] == [0, 1, 2] for setting in comparison.settings)
    assert any("share their first 1 step" in note for note in comparison.notes)
    assert compare("source", same).settings[1].values["forked_from"].startswith("step 1 ")
    assert str(comparison) in capsys.readouterr().out
    # DAPO's chain keeps the position in the data elsewhere.
    assert (
        "refills" in Run(dapo).metrics[1] and Run(dapo).rollouts(2)[0]["prompt"] == Run(same).rollouts(2)[0]["prompt"]
    )

    for settings, message in {
        "train.steps=2 lora.rank=null,2": "cannot change lora.rank from None to 2",
        "train.steps=2 data.shuffle=false": "cannot change data.shuffle",
        "train.steps=2 buffer.storage_type=sql": "SQL buffer",
        "train.steps=1,2": "has made 1",
        "train.steps=2 out=source/forks": "a fork leaves as it is",
    }.items():
        assert command(f"out=t {settings} --fork source") == 2 and message in capsys.readouterr().err
    train("train.steps=2", "resume=true", "algorithm.loss=mine.py:CountingLoss", *replay)
    assert weights("source") == weights(same)
    assert command(line) == 2 and "are forks of what" in capsys.readouterr().err
    Path("source/checkpoints/final/loop.bin").write_text("damaged")
    before = contents("source")
    assert command("out=t --fork source/checkpoints/final") == 2 and "is damaged" in capsys.readouterr().err
    assert contents("source") == before and not Path("t").exists() and not started


def test_a_fork_takes_the_logs_up_to_its_checkpoint_and_not_the_status():
    train("train.groups_per_batch=4", "train.steps=4", "eval.split=null")
    assert [line["step"] for line in tiny.read_jsonl("source/trained_later.jsonl")] == [2, 4]
    begin_fork(Source(Path("source/checkpoints/iteration_1")).identity, load_config("source/config.yaml", ["out=f"]))
    assert tiny.read_jsonl("f/trained_later.jsonl") == tiny.read_jsonl("source/trained_later.jsonl")[:1]
    assert Run("source").status.state == "finished" and not Path("f/status.json").exists()


@pytest.mark.slow
def test_forks_with_other_rewards_are_scored_anew_by_one(started):
    train("train.steps=1")
    held_out = {"path": "problems.jsonl", "split": "[-3:]", "reward": "mine.py:graded"}
    grid = {"reward": ["mine.py:graded", "numeric"], "train.steps": 2, "eval.split": None, "eval.sets": [[held_out]]}
    graded, numeric = map(Run, sweep(None, grid, out="s", fork="source").finished)
    assert [line["train_iter"] for line in numeric.evals] == [1, 2]
    assert graded.evals[0]["reward"] == numeric.evals[0]["reward"] == Run("source").evals[-1]["reward"]
    assert graded.metrics[0] == numeric.metrics[0] and graded.metrics[1]["reward"] != numeric.metrics[1]["reward"]


@pytest.mark.slow
def test_sigterm_saves_a_real_run_and_the_same_command_finishes_it(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As in this process, so that both round alike.
    line = "config.yaml reward=mine.py:slow train.steps=2 seed=0,1 out=s"
    command_line = sweeping.planned_command(["sweep", *line.split()])
    with subprocess.Popen(command_line, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: Path("reached").exists() or process.poll() is not None)
            process.send_signal(signal.SIGTERM)
            error = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 143 and "The same command goes on" in error, error
    assert "The sweep has imported torch: False" in error
    assert "Saved step 1" in Path("s/seed=0/log.txt").read_text() and not Path("s/seed=1").exists()
    assert Run("s/seed=0").status == ("stopped", 2)
    sweeping.in_this_process(monkeypatch)
    assert command(line) == 0
    train("train.steps=2")
    assert weights("s/seed=0") == weights("source") and Run("s/seed=0").status == ("finished", 2)
