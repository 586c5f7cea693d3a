"""Checkpoints of the whole loop, and going on from them."""

import datetime
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import kills
import numpy as np
import pytest
import tiny
import torch
from easydict import EasyDict

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm._core import signals
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.data import collate
from ding_llm.errors import Terminated
from ding_llm.framework import Middleware, OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.storage import codec, load_state, loop_format


class Walker:
    """A user's policy, whose steps depend on all three global random streams."""

    def __init__(self):
        self.path = []

    def forward(self, data):
        self.path.append(data + random.random() + np.random.rand() + torch.rand(()).item())
        return {"total_loss": self.path[-1]}

    def state_dict(self):
        return {"path": self.path}

    def load_state_dict(self, state):
        self.path = state["path"]


class Feeder:
    """A user's middleware with state, and no base class."""

    def __init__(self, events):
        self.count, self._events = 0, events

    def __call__(self, ctx):
        self.count += 1
        ctx.total = getattr(ctx, "total", 0) + self.count
        ctx.keep("total")
        ctx.train_data = ctx.total
        self._events.get(self.count, lambda: None)()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def crash():
    raise ZeroDivisionError


def kill():
    """Leaves no checkpoint, as SIGKILL does."""
    signals.commit()
    crash()


def walk(*settings, runs=(7,), events=(), more=()):
    """`events` says what happens in which step."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    cfg = mw.ding_init(load_config({"out": "run", "resume": True, "checkpoint.every": 2}, settings))
    with task.start(ctx=OnlineRLContext()):
        for step in (Feeder(dict(events)), mw.trainer(cfg, policy := Walker()), *more, mw.CkptSaver(policy, cfg.out)):
            task.use(step)
        task.use(mw.jsonl_logger())
        for steps in runs:
            task.run(steps)
    return policy.path


def losses(folder="run"):
    return [(each["step"], each["loss"]) for each in tiny.read_jsonl(f"{folder}/metrics.jsonl")]


def saved():
    return sorted(os.listdir("run/checkpoints"))


@pytest.fixture
def unbroken():
    return walk("out=unbroken")


@pytest.mark.parametrize("runs", [(7,), (3, 4), (4, 1, 2)])
@pytest.mark.parametrize("step", [1, 2, 4, 5, 6])
@pytest.mark.parametrize("stop", [crash, kill])
def test_a_users_script_goes_on_as_if_nothing_had_happened(unbroken, runs, step, stop):
    with pytest.raises(ZeroDivisionError):
        walk(runs=runs, events={step: stop})
    assert walk(runs=runs) == unbroken and losses() == losses("unbroken")
    assert walk(runs=runs) == unbroken and losses() == losses("unbroken")


def test_lines_after_the_checkpoint_are_set_aside(unbroken):
    with pytest.raises(ZeroDivisionError):
        walk(events={4: kill})
    with open("run/metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    walk()
    whole, torn = Path("run/metrics.jsonl.abandoned").read_text().splitlines()
    assert json.loads(whole)["step"] == 3 and torn == '{"step": 4, "lo' and losses() == losses("unbroken")


@pytest.mark.parametrize(("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)])
def test_a_signal_ends_the_run_after_its_step_is_saved(unbroken, number, error):
    before = signal.getsignal(number)
    with pytest.raises(error):
        walk("checkpoint.every=null", events={3: lambda: signal.raise_signal(number)})
    assert saved() == ["iteration_3"] and losses() == losses("unbroken")[:3] and signal.getsignal(number) == before
    assert walk(events={3: crash}) == unbroken


def test_a_second_ctrl_c_does_not_wait():
    with pytest.raises(KeyboardInterrupt):
        walk(events={3: lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)]})
    assert saved() == ["iteration_2"] and len(losses()) == 2
    assert len(walk()) == 7


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("harm", [flip, Path.unlink, lambda file: file.write_bytes(b"")])
@pytest.mark.parametrize("name", ["state.json", "tensors.safetensors", "loop.json", "loop.bin", "SHA256SUMS"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(unbroken, harm, name, caplog):
    walk(runs=[5])
    harm(Path("run/checkpoints/final", name))
    assert walk() == unbroken and losses() == losses("unbroken")
    assert "checkpoints/final is damaged" in caplog.text and "Resuming after step 4" in caplog.text
    assert "final.damaged" in saved()


def test_with_no_whole_checkpoint_nothing_is_touched():
    with pytest.raises(ZeroDivisionError):
        walk("checkpoint.keep=1", events={6: kill})
    assert saved() == ["iteration_4"]
    flip(Path("run/checkpoints/iteration_4/loop.bin"))
    with pytest.raises(InputError, match="no whole checkpoint"):
        walk("checkpoint.keep=1")
    assert saved() == ["iteration_4"] and len(losses()) == 5


def test_a_kill_between_the_two_renames_of_a_save_loses_nothing(unbroken):
    walk("checkpoint.every=null", runs=[5])
    Path("run/checkpoints/final").rename("run/checkpoints/.final.old")
    Path("run/checkpoints/.final.partial").mkdir()
    assert walk("checkpoint.every=null", events={5: crash}) == unbroken and saved() == ["final"]


def test_a_run_that_a_middleware_ended_stays_ended():
    def limit():
        return [mw.termination_checker(max_train_iter=2)]

    assert len(walk(more=limit())) == 3 == len(walk(more=limit())) == len(losses())


def test_changes_of_config_are_refused_by_key(caplog):
    walk("train.steps=4", runs=[4])
    with pytest.raises(InputError, match=r"train\.lr from 5e-06 to 0\.5; seed from 0 to 1\..*=\[train\.lr,seed\]"):
        walk("train.lr=0.5", "seed=1")
    with pytest.raises(InputError, match=r"Did you mean 'train\.lr'"):
        walk("checkpoint.allow_changes=[train.lrr]")
    with pytest.raises(InputError, match="has made 4 steps"):
        walk("train.steps=3", runs=[3])
    assert load_config("run/config.yaml").train.steps == 4
    assert len(walk("train.steps=7", "train.lr=0.5", "checkpoint.allow_changes=[train.lr]")) == 7
    stored = load_config("run/config.yaml")
    assert (stored.train.lr, stored.resume) == (0.5, False) and "train.steps from 4 to 7" in caplog.text


def test_a_run_is_never_overwritten():
    walk()
    before = losses()
    with pytest.raises(InputError, match="resume=true"):
        walk("resume=false")
    with pytest.raises(InputError, match="Set out"):
        mw.ding_init({"resume": True})
    mw.ding_init({"out": "run", "resume": True})
    with pytest.raises(InputError, match="a chain that has a CkptSaver"), task.start(ctx=OnlineRLContext()):
        task.use(mw.jsonl_logger()).run(1)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(InputError, match="no checkpoint to resume from"):
        walk()
    assert losses() == before


def test_a_folder_is_locked_also_against_a_process_that_shares_nothing_else():
    code = "from pathlib import Path; from ding_llm.storage.run_folder import locked\nwith locked(Path('run')): pass"

    def intrude():
        results.append(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100))

    results = []
    walk(events={2: intrude})
    assert "Another run is using run" in results[0].stderr


def test_state_that_cannot_be_stored_is_named_and_the_policy_is_still_saved(caplog):
    def keeps_a_file(ctx):
        ctx.output = {"where": sys.stderr}
        ctx.keep("output")

    path = walk(more=[keeps_a_file])
    assert "cannot be resumed" in caplog.text and "context.output.where holds a" in caplog.text
    assert load_state("run/checkpoints/final") == {"path": path}
    with pytest.raises(InputError, match="holds the policy but not the loop"):
        walk()


def test_loop_state_keeps_its_types_and_values():
    moment, row = datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC), tiny.experiences()[0]
    plain = {
        (1, "a"): [None, True, 2**100, -0.0, float("inf"), "\ud800 é", b"\0", {3}, frozenset(), Path("x")],
        "rows": [moment, moment.date(), moment.time(), Decimal("1.10"), Counter("aab"), deque([1], 3)],
        "scalars": [np.float32(0.1), np.int8(3), np.bool_(True), np.str_("ab")],
        "arrays": [np.arange(6).reshape(2, 3).T, np.empty((0, 2)), np.array(1.5), np.array(["a", "bc"])],
        "tensors": [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.empty(0, 2)],
        "experience": row,
        "mappings": [defaultdict(list, a=[1]), EasyDict(a={"b": 1}), torch.arange(6.0)[::6]],
    }
    loop_format.Encoded(plain).write(Path())
    assert repr(loop_format.read(Path())) == repr(plain)


def test_generators_and_batches_come_back_and_what_would_not_is_refused():
    state = {"numpy": np.random.default_rng(3), "python": random.Random(3), "batch": collate(tiny.experiences())}
    loop_format.Encoded(state).write(Path())
    again = loop_format.read(Path())
    assert all(again[name].random() == state[name].random() for name in ("numpy", "python"))
    assert again["batch"].tokens.equal(state["batch"].tokens)
    (cycle := []).append(cycle)
    for value in (cycle, torch.eye(2).to_sparse(), namedtuple("Pair", "a b")(1, 2), defaultdict(lambda: 0)):
        with pytest.raises(codec.Unsavable):
            loop_format.Encoded({"value": value})


def test_loading_runs_no_code():
    trap = "!!python/object/apply:os.mkdir [ran]"
    Path("config.yaml").write_text(f"seed: {trap}\n")
    with pytest.raises(InputError, match="not valid YAML"):
        load_config("config.yaml")
    Path("loop.bin").write_bytes(bytes(8))
    Path("loop.json").write_text(json.dumps({"version": 1, "state": {"array": ["O", [1], [0, 8]]}}))
    with pytest.raises(TypeError):
        loop_format.read(Path())
    source = "".join(each.read_text() for each in Path(tiny.__file__).parents[1].glob("[dmp][io]*/**/*.py"))
    assert "def load_state(" in source and not Path("ran").exists()
    assert not [each for each in ("torch.load(", "allow_pickle", "trust_remote_code=True") if each in source]


@pytest.fixture
def command(model_dir):
    kills.write_inputs(Path.cwd())
    Path("here").mkdir()
    os.chdir("here")
    return kills.arguments("grpo_kl_replay_curriculum", model_dir())


def test_the_command_needs_only_the_folder_and_takes_a_finished_run_further(command, capsys):
    command = [*command, "train.schedule=constant", "eval.every=2", "train.groups_per_batch=2"]
    assert main([*command, "out=whole", "train.steps=4"]) == 0 == main([*command, "train.steps=2"])
    assert main(["train", "out=run", "resume=true", "train.steps=4"]) == 0
    assert kills.outcome(Path("run")) == kills.outcome(Path("whole"))
    tiny.write_jsonl("../problems.jsonl", tiny.read_jsonl("../problems.jsonl")[1:])
    assert main(["train", "out=run", "resume=true", "train.steps=5"]) == 2
    assert "Use the same data" in capsys.readouterr().err


def test_more_epochs_and_sigterm_through_the_command(command):
    with open("../mine.py", "a") as file:
        file.write(
            "\ndef stops(completions, trainer_state):\n    import signal\n"
            "    if trainer_state.global_step == 1:\n        signal.raise_signal(signal.SIGTERM)\n"
            "    return mixed(completions)\n"
        )
    command = [*command, "train.schedule=constant", "train.steps=null", "reward=../mine.py:stops", "eval.every=null"]
    assert main([*command, "data.epochs=1"]) == 143 and len(losses()) == 3
    assert main([*command, "data.epochs=1"]) == 0 == main([*command, "data.epochs=1"]) and len(losses()) == 4
    assert main([*command, "data.epochs=2"]) == 0 and tiny.read_jsonl("run/metrics.jsonl")[-1]["epoch"] == 2


def test_only_the_runs_own_later_groups_leave_a_shared_table(make_cfg):
    cfg = make_cfg("buffer.storage_type=sql", "buffer.path=sqlite:///shared.db")
    ours, theirs, group = mw.experience_buffer(cfg), mw.experience_buffer(cfg), tiny.experiences()[:3]
    ours.push(group)
    state = ours.state_dict()
    for store in (ours, theirs, ours):
        store.push(group)
    (resumed := mw.experience_buffer(cfg)).load_state_dict(state)
    assert resumed.count() == 2
    for store in (ours, theirs, resumed):
        store.disconnect()


def test_state_of_a_loss_a_reward_and_a_buffer_without_a_fetcher_is_saved(make_cfg):
    class Counts(Feeder):
        def __call__(self, completions):
            self.count += 1
            return [0.0] * len(completions)

    class Loss(Feeder):
        def __call__(self, logprob):
            return logprob.mean(), {}

    def run(steps):
        cfg, reward, loss = make_cfg("resume=true"), Counts({}), Loss({})
        policy, buffer = LLMPolicy(cfg, loss), mw.experience_buffer(cfg)
        loss.count = 5 * (steps == 1)
        with task.start(ctx=OnlineRLContext()):
            task.use(mw.problem_fetcher(cfg, tiny.rows())).use(mw.rollout_collector(cfg, policy))
            task.use(mw.reward_mapper(cfg, reward)).use(mw.data_pusher(cfg, buffer))
            task.use(lambda ctx: None).use(mw.trainer(cfg, policy)).use(mw.CkptSaver(policy, "run")).run(steps)
        return reward.count, loss.count, buffer.count()

    assert [run(1), run(3)] == [(1, 5, 2), (3, 5, 6)]


def test_hooks_and_settings_that_change_in_the_run_come_back(caplog):
    class Late(Middleware, Feeder):
        def __call__(self, ctx):
            task.forward(inner)
            seen.append(Path(f"run/checkpoints/iteration_{ctx.train_iter}").exists())
            cfg.rollout.temperature /= 2

        def on_step_end(self, ctx):
            self.count += 1

    for steps in (2, 3):
        cfg, late, inner, seen = mw.ding_init({"out": "run", "resume": True}), Late({}), Feeder({}), []
        with task.start(ctx=OnlineRLContext()):
            task.use(Feeder({})).use(mw.trainer(cfg, policy := Walker()))
            task.use(mw.CkptSaver(policy, "run", train_freq=1, save_finish=False)).use(late).run(steps)
    assert (late.count, cfg.rollout.temperature, seen) == (3, 1 / 8, [True])
    assert "Feeder is run by another middleware" in caplog.text


def test_savers_that_disagree_are_refused():
    def run(*frequencies, tasks=1):
        savers = [mw.CkptSaver(Walker(), f"{each}", each, save_finish=False, resume=True) for each in frequencies]
        for _ in range(tasks):
            with task.start(ctx=OnlineRLContext()):
                for step in (Feeder({}), mw.trainer(None, Walker()), *savers):
                    task.use(step)
                task.run(4 + _)

    run(2, 3)
    with pytest.raises(InputError, match="different steps"):
        run(2, 3)
    run(1, tasks=2)
    with pytest.raises(InputError, match=r"later task\.start"):
        run(1, tasks=2)


def test_no_trained_model_is_overwritten_by_an_earlier_one(make_cfg):
    def script(*settings, fails=None):
        def reward(completions, trainer_state):
            return [trainer_state.global_step] * len(completions)

        def train(ctx):
            ctx.train_data = collate(tiny.experiences()) if ctx.total_step != fails else kill()

        cfg = mw.ding_init(make_cfg("resume=true", "eval.every=1", "train.lr=1e-2", *settings))
        policy = LLMPolicy(cfg)
        with task.start(ctx=OnlineRLContext()):
            task.use(evaluator := mw.interaction_evaluator(cfg, policy, tiny.rows(1), reward=reward)).use(train)
            task.use(mw.trainer(cfg, policy)).use(mw.CkptSaver(policy, cfg.out, save_finish=False)).use(
                mw.jsonl_logger()
            )
            evaluator(task.ctx)  # A baseline.
            task.run(2)
            policy.save_model(f"{cfg.out}/stage")
            task.run(2)

    def weights(folder):
        return Path(folder, "model.safetensors").read_bytes()

    with pytest.raises(ZeroDivisionError):
        script(fails=3)
    best = weights("run/checkpoints/eval")
    with pytest.raises(ZeroDivisionError):
        script(fails=1)
    assert weights("run/checkpoints/eval.abandoned") == best != weights("run/checkpoints/eval")
    script("out=staged", "checkpoint.every=1")
    before = weights("staged/stage"), tiny.read_jsonl("staged/evals.jsonl")
    script("out=staged", "checkpoint.every=1")
    assert (weights("staged/stage"), tiny.read_jsonl("staged/evals.jsonl")) == before


def test_a_step_whose_rewards_all_fail_and_a_file_beside_the_model_stop_no_resumed_run(command, capsys):
    with open("../mine.py", "a") as file:
        file.write("\ndef flaky(completions, trainer_state):\n    return [1 / (1 - trainer_state.global_step)] * 6\n")
    command = [*command, "reward=../mine.py:flaky", "eval.path=null", "buffer.input_save_path=in.jsonl"]
    assert main([*command, "train.steps=2"]) == 0
    Path("run/model/README.md").write_text("mine")
    assert main([*command, "train.steps=3"]) == 0 and Path("run/model.earlier/README.md").exists()
    shutil.copytree("run", "branch")
    assert main([*command, "out=branch"]) == 2 and "the original may still need" in capsys.readouterr().err


def test_a_checkpoint_neither_holds_a_key_nor_names_a_reward_for_a_problem(make_cfg):
    from ding_llm.distributed.collect_ahead import restore_settings

    fetcher = mw.problem_fetcher(make_cfg(), tiny.rows())
    (problem,) = fetcher.scheduler.draw(1)
    settings = {"repeat_times": 2, "reward_fn": "other.py:reward", "env_args": {"api_key": "sk-0123456789abcdef"}}
    loop_format.Encoded([replace(problem, settings=settings)]).write(Path())
    assert "sk-0123456789abcdef" not in Path("loop.json").read_text()
    restore_settings(stored := loop_format.read(Path()), fetcher)
    assert stored[0].settings == {"repeat_times": 2}
