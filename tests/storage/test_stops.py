"""What a run leaves when the clock, an error or a signal calls for a checkpoint."""

import os
import signal
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import kills
import numpy as np
import pytest
import tiny
import torch
from test_resume import Feeder, Walker, crash, kill, losses, saved, walk

from ding_llm import InputError, recipes
from ding_llm import middleware as mw
from ding_llm._core import waits
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.errors import RunError, Terminated
from ding_llm.framework import Middleware, OnlineRLContext, task

NO_EVERY = "checkpoint.every=null"


@pytest.fixture
def unbroken():
    return walk("out=unbroken")


@pytest.fixture
def slow_steps(monkeypatch):
    """A middleware with which each step takes 16 minutes."""
    clock = SimpleNamespace(seconds=0, perf_counter=time.perf_counter, monotonic=lambda: clock.seconds)
    monkeypatch.setattr("ding_llm.framework.runner.time", clock)
    monkeypatch.setattr("ding_llm.framework.loop.time", clock)

    def pass_time(ctx):
        clock.seconds += 16 * 60

    return [pass_time]


@pytest.fixture
def short_grace(monkeypatch):
    """A step is aborted at once, and this process is never ended."""
    monkeypatch.setattr("ding_llm._core.signals.watchdog._GRACE_S", 0.02)
    monkeypatch.setattr("ding_llm._core.signals.work.rescuing", nullcontext)


def test_by_default_the_newest_two_half_hourly_checkpoints_are_kept(unbroken, slow_steps):
    with pytest.raises(ZeroDivisionError):
        walk(NO_EVERY, events={6: kill}, more=slow_steps)
    assert saved() == ["iteration_2", "iteration_4"]
    assert walk(NO_EVERY, events={4: crash}, more=slow_steps) == unbroken and losses() == losses("unbroken")
    assert saved() == ["final", "iteration_4", "iteration_6"]


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("checkpoint.every=3", [3, 6, 9, 10, 11]),
        ("checkpoint.every=3 checkpoint.keep=1", [9, 10, 11]),
        ("checkpoint.every=3 checkpoint.every_minutes=null", [3, 6, 9]),
    ],
)
def test_timed_checkpoints_neither_move_nor_replace_the_regular_ones(slow_steps, settings, kept):
    walk("checkpoint.every_minutes=1", *settings.split(), runs=[11], more=slow_steps)
    assert set(saved()) == {"final", *(f"iteration_{number}" for number in kept)}


@pytest.mark.parametrize("runs", [(7,), (3, 4)])
@pytest.mark.parametrize("stop", [crash, sys.exit])
def test_an_error_saves_the_step_before_it(unbroken, runs, stop):
    with pytest.raises((ZeroDivisionError, SystemExit)):
        walk(NO_EVERY, runs=runs, events={6: stop})
    assert "iteration_5" in saved()
    assert walk(NO_EVERY, runs=runs, events={5: crash}) == unbroken and losses() == losses("unbroken")


def test_an_error_after_the_update_saves_nothing(unbroken, caplog):
    with pytest.raises(ZeroDivisionError):
        walk(more=[lambda ctx: 1 / (ctx.train_iter - 4)])
    assert saved() == ["iteration_2"] and "Step 4 stopped after its update" in caplog.text
    assert walk() == unbroken


@pytest.mark.parametrize(("size", "is_saved"), [(2, True), (2**19, False)])
def test_what_a_failed_step_changed_in_place_is_never_saved(size, is_saved):
    class Changes:
        def __init__(self, cfg, policy):
            self.cfg, self.policy, self.total, self.rng = cfg, policy, torch.zeros(size), np.random.default_rng(0)

        def __call__(self, ctx):
            self.total += self.rng.random()
            self.cfg.rollout.temperature /= 2
            ctx.keep("seen")
            vars(ctx).setdefault("seen", []).append(self.total[0].item())
            self.policy.path.append((*ctx.seen, self.cfg.rollout.temperature))

        def state_dict(self):
            return {"total": self.total, "rng": self.rng}

        def load_state_dict(self, state):
            self.total, self.rng = state["total"], state["rng"]

    def run(out, events=()):
        cfg, policy = mw.ding_init({"out": out, "resume": True}), Walker()
        with task.start(ctx=OnlineRLContext()):
            task.use(Changes(cfg, policy)).use(Feeder(dict(events))).use(mw.CkptSaver(policy, out)).run(4)
        return policy.path

    with pytest.raises(ZeroDivisionError):
        run("run", {3: crash})
    assert ("iteration_0" in saved()) == is_saved
    assert run("run") == run("unbroken")


@pytest.mark.parametrize("hook", ["on_checkpoint", "on_finish"])
def test_an_error_between_steps_saves_the_last(hook):
    def fail(self, ctx):
        if ctx.train_iter:
            crash()

    failing = type("Failing", (Middleware,), {"__call__": lambda self, ctx: None, hook: fail})
    with pytest.raises(ZeroDivisionError), task.start(ctx=OnlineRLContext()):
        saver = mw.CkptSaver(policy := Walker(), "run", save_finish=False, every_minutes=1e-12)
        task.use(Feeder({})).use(mw.trainer(None, policy)).use(failing()).use(saver).run(1)
    assert saved() == ["iteration_1"]


def hang():
    signal.raise_signal(signal.SIGTERM)
    threading.Event().wait()


def hang_and_swallow():
    try:
        hang()
    except KeyboardInterrupt:
        return


@pytest.mark.parametrize("event", [hang, hang_and_swallow])
def test_sigterm_gives_up_a_step_that_hangs(unbroken, short_grace, event):
    with pytest.raises(Terminated):
        walk(NO_EVERY, events={4: event})
    assert saved() == ["iteration_3"] and len(losses()) == 3
    assert walk(NO_EVERY) == unbroken


def test_sigterm_gives_up_a_last_evaluation_that_hangs(unbroken, short_grace):
    class Hangs(Middleware):
        def __call__(self, ctx):
            pass

        def on_finish(self, ctx):
            hang()

    with pytest.raises(Terminated):
        walk(NO_EVERY, more=[Hangs()])
    assert saved() == ["final"] and walk(NO_EVERY, events={7: crash}) == unbroken


def test_a_second_ctrl_c_saves_the_step_before(unbroken):
    with pytest.raises(KeyboardInterrupt):
        walk(NO_EVERY, events={4: lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]})
    assert saved() == ["iteration_3"] and walk(NO_EVERY) == unbroken


def test_a_long_wait_names_the_middleware_and_the_users_line(monkeypatch, caplog):
    def asks_a_server(ctx):
        while "Still waiting" not in caplog.text:
            time.sleep(0.01)

    monkeypatch.setattr(waits, "_LONG_S", 0)
    with task.start():
        task.use(task.serial(asks_a_server)).run(1)
    assert "Still waiting for serial<asks_a_server> > asks_a_server, after" in caplog.text
    assert f"asks_a_server ({__file__}, line" in caplog.text


def unsavable_from(iteration):
    def keeps_a_file(ctx):
        ctx.output = sys.stderr if ctx.train_iter >= iteration else None
        ctx.keep("output")

    return [keeps_a_file]


def test_the_last_resumable_checkpoint_is_not_pruned(unbroken):
    walk("checkpoint.every=1", "checkpoint.keep=1", more=unsavable_from(4))
    assert saved() == ["final", "iteration_3", "iteration_7"]
    assert walk("checkpoint.every=1", "checkpoint.keep=1", events={3: crash}) == unbroken


def test_a_resumable_final_checkpoint_outlasts_one_that_is_not(unbroken):
    walk(NO_EVERY, runs=[3])
    walk(NO_EVERY, runs=[5], more=unsavable_from(4))
    assert saved() == ["final", "iteration_3"]
    assert walk(NO_EVERY, events={3: crash}) == unbroken


@pytest.fixture
def command(model_dir):
    """`command(scenario, *settings)` are the words of a short run without `checkpoint.*`."""
    kills.write_inputs(Path.cwd())
    Path("here").mkdir()
    os.chdir("here")

    def words(scenario, *settings):
        usual = [word for word in kills.arguments(scenario, model_dir()) if not word.startswith("checkpoint.")]
        return [*usual, "train.steps=4", *settings]

    return words


def add_code(code):
    with open("../mine.py", "a") as file:
        file.write(code)


OUTAGE = """
def judged(completions, trainer_state):
    import os
    if os.path.exists("outage") and trainer_state.global_step >= 2:
        raise ConnectionError("The judge is down.")
    return mixed(completions)
"""


@pytest.mark.parametrize(
    "scenario", ["grpo_kl_replay_curriculum", *(pytest.param(name, marks=pytest.mark.slow) for name in ("ppo", "lora"))]
)
def test_a_run_that_an_outage_stops_resumes_from_its_last_step(command, scenario):
    add_code(OUTAGE)
    words = command(scenario, "reward=../mine.py:judged", "max_failed_steps=1", "eval.every=null")
    assert main(words) == 0
    whole = kills.outcome(Path("run").rename("whole"))
    Path("outage").touch()
    with pytest.raises(ConnectionError):
        main(words)
    assert "iteration_2" in saved()
    Path("outage").unlink()
    assert main(words) == 0 and kills.outcome(Path("run")) == whole
    assert not list(Path("run").glob("*.abandoned"))


def test_a_stop_for_the_log_prob_gap_is_saved(command, monkeypatch):
    def stale(self, ctx):
        original(self, ctx)
        for row in ctx.trajectories:
            row.logprobs = row.logprobs - 2 * (ctx.total_step >= 2)

    original = mw.reward_mapper.__call__
    monkeypatch.setattr(mw.reward_mapper, "__call__", stale)
    with pytest.raises(RunError, match="log-probs differ"):
        recipes.train(load_config(None, command("ppo", "max_failed_steps=1")[1:]))
    assert "iteration_4" in saved() and len(losses()) == 2


NAN_LOSS = """
def nan_from(logprob, action_mask, step):
    import os
    return (logprob * action_mask).mean() * (float("nan") if step[0] >= int(os.environ["NAN_FROM"]) else 1), {}
"""


def test_a_stop_for_gradients_that_are_not_finite_is_saved(command, monkeypatch):
    add_code(NAN_LOSS)
    monkeypatch.setenv("NAN_FROM", "2")
    assert main(command("sft", "algorithm.loss=../mine.py:nan_from", "train.max_nonfinite_steps=1")) == 1
    assert "iteration_2" in saved()


@pytest.mark.parametrize(
    ("scenario", "setting", "cause"),
    [
        ("ppo", "train.groups_per_batch=64", "No step had a batch"),
        ("sft", "algorithm.loss=../mine.py:nan_from", "finite"),
    ],
)
def test_a_run_without_an_update_fails(command, monkeypatch, scenario, setting, cause):
    add_code(NAN_LOSS)
    monkeypatch.setenv("NAN_FROM", "0")
    with pytest.raises(RunError, match=f"made no update.*{cause}"):
        recipes.train(load_config(None, command(scenario, setting, "train.steps=1", "eval.path=null")[1:]))


HANGS = """
import os, pathlib, sqlite3, threading

def waits(global_step, how):
    if global_step >= 2 and not os.path.exists("hung"):
        pathlib.Path("hung").touch()
        how()

def retry_forever():
    while True:
        try:
            threading.Event().wait()
        except BaseException:
            pass

def query_forever():
    endless = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers) SELECT count(*) FROM numbers"
    sqlite3.connect(":memory:").execute(endless).fetchall()

def retries(completions, trainer_state):
    waits(trainer_state.global_step, retry_forever)
    return mixed(completions)

def queries(completions, trainer_state):
    waits(trainer_state.global_step, query_forever)
    return mixed(completions)

def forks(completions):
    import multiprocessing, time
    for _ in range(20):
        (child := multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])).start()
        child.terminate()
        child.join()
    time.sleep(4)
    return mixed(completions)

class Stuck(Dice):
    def step(self, action):
        log = pathlib.Path("run/metrics.jsonl")
        waits(len(log.read_text().splitlines()) if log.exists() else 0, threading.Event().wait)
        return super().step(action)
"""


@pytest.mark.faults
@pytest.mark.parametrize(
    ("scenario", "setting"),
    [
        ("grpo_kl_replay_curriculum", "reward=../mine.py:retries"),
        ("lora", "reward=../mine.py:queries"),
        ("multi_turn", "env=../mine.py:Stuck"),
    ],
)
def test_sigterm_saves_a_process_that_hangs(command, scenario, setting):
    add_code(HANGS)
    here, whole, words = Path.cwd(), Path.cwd().with_name("whole"), command(scenario, setting, "eval.every=null")
    process = kills.start(here, words)
    while process.is_alive() and not Path("hung").exists():
        time.sleep(0.05)
    process.terminate()
    kills.finish(process, here, 143)
    assert "iteration_2" in saved()
    whole.mkdir()
    (whole / "hung").touch()
    for folder in (here, whole):
        kills.finish(kills.start(folder, words), folder)
    assert kills.outcome(here / "run") == kills.outcome(whole / "run")


@pytest.mark.faults
def test_sigterm_for_a_rewards_own_child_does_not_stop_the_run(command):
    add_code(HANGS)
    words = command("ppo", "reward=../mine.py:forks", "train.steps=1", "eval.path=null")
    kills.finish(kills.start(Path.cwd(), words), Path.cwd())


@pytest.mark.parametrize(
    ("scenario", "file", "column"),
    [("ppo", "problems", "prompt"), ("ppo", "problems", "answer"), ("sft", "examples", "completion")],
)
def test_other_data_is_refused_and_nothing_is_lost(command, capsys, scenario, file, column):
    words, path = command(scenario, "eval.path=null", "train.steps=2"), f"../{file}.jsonl"
    assert main([*words, "train.steps=1"]) == 0
    rows = tiny.read_jsonl(path)
    tiny.write_jsonl(path, rows[1:])
    assert main(words) == 2 and "has 6 rows, and had 7" in capsys.readouterr().err
    for changed in (rows[::-1], [*rows[:-1], rows[-1] | {column: "ba"}]):
        tiny.write_jsonl(path, changed)
        assert main(words) == 2 and "has changed since the checkpoint" in capsys.readouterr().err
    tiny.write_jsonl(path, [dict(reversed(row.items())) for row in rows])
    assert main(words) == 0 and len(losses()) == 2


def test_a_position_without_a_hash_still_loads(make_cfg):
    fetcher, other = (mw.problem_fetcher(make_cfg(), rows) for rows in (tiny.rows(), tiny.rows()[::-1]))
    fetcher.scheduler.draw(3)
    state = fetcher.state_dict()
    with pytest.raises(InputError, match="another order"):
        other.load_state_dict(state)
    del state["fingerprint"]
    other.load_state_dict(state)
    assert other.scheduler.position == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda number: {"image": np.full((2, 2), number), "tool": object()},
        lambda number: (torch.full((2,), number, dtype=torch.bfloat16), {"a", "b"}),
        lambda number: {1: bytes([number]), "a": "\ud800"},
    ],
)
def test_rows_of_any_kind_are_hashed_by_content(make):
    first, same, other = (
        mw.offline_data_fetcher(None, list(map(make, order))).state_dict() for order in ([1, 2], [1, 2], [2, 1])
    )
    assert first == same != other
