"""What a run records about itself: which replies it has trained on, and how it ended."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.runs import Run
from ding_llm.runs.status import StatusWriter


def mixed_rewards(completions):
    """A group with an unscored reply, and one whose rewards are equal."""
    return [None, 0, 1, 1, 0.5, 0.5, 0.5, 0.5]


def rising_rewards(completions):
    return list(range(len(completions)))


def trained(step):
    return [line["trained"] for line in Run("run").rollouts(step)]


def train(cfg, reward, steps=1, extra=(), loss=None):
    cfg = mw.ding_init(cfg)
    policy = LLMPolicy(cfg)
    policy.loss = loss or policy.loss
    return tiny.run_loop(cfg, policy, reward, steps, extra=[*extra, mw.jsonl_logger()])


@pytest.mark.parametrize(("kl_coef", "without_advantage"), [(0, False), (0.1, True)])
def test_a_reply_is_trained_on_if_it_had_a_gradient(make_cfg, kl_coef, without_advantage):
    train(make_cfg(f"algorithm.kl_coef={kl_coef}"), mixed_rewards, steps=2)
    assert trained(2) == [False, True, True, True] + [without_advantage] * 4


def test_a_reply_that_waits_in_the_buffer_is_trained_on_later_or_never(make_cfg):
    seen = []

    def look(ctx):
        yield
        seen.append(trained(1))

    train(make_cfg("train.groups_per_batch=3"), rising_rewards, steps=2, extra=[look])
    assert seen == [[False] * 8, [True] * 8]
    assert trained(2) == [True] * 4 + [False] * 4


def test_an_update_that_is_skipped_trains_on_nothing(make_cfg):
    def broken(logprob, action_mask):
        return (logprob * action_mask).sum() * float("inf"), {}

    train(make_cfg(), rising_rewards, loss=broken)
    assert trained(1) == [False] * 8


def test_a_chain_that_trains_in_its_own_way_claims_nothing(make_cfg):
    mw.ding_init(make_cfg())
    with task.start(ctx=OnlineRLContext()):
        task.use(lambda ctx: setattr(ctx, "rollouts", tiny.experiences()))
        task.use(mw.jsonl_logger())
        task.run(1)
    assert set(trained(1)) == {None}


@pytest.mark.parametrize(
    ("error", "state", "progress"),
    [(None, "finished", "3 of 3"), (KeyboardInterrupt, "stopped", "2 of 3"), (InputError, "failed", "2 of 3")],
)
def test_a_run_says_how_it_ended(make_cfg, error, state, progress):
    seen = []

    def step(ctx):
        if ctx.total_step == 2:
            seen.append((Run("run").status.state, Run("run").progress))
            if error:
                raise error("Enough.")

    mw.ding_init(make_cfg())
    with task.start(ctx=OnlineRLContext()):
        task.use(step)
        task.use(mw.jsonl_logger())
        if error:
            with pytest.raises(error):
                task.run(3)
        else:
            task.run(3)
    assert seen == [("running", "2 of 3")]
    assert repr(Run("run")).endswith(f"state {state}, steps {progress}>")


def test_a_killed_run_is_told_from_one_on_another_machine():
    Path("run").mkdir()
    tiny.write_jsonl("run/metrics.jsonl", [{"step": 14}])
    script = (
        "import os, pathlib, ding_llm.runs.status as s;"
        "writer = s.StatusWriter(pathlib.Path('run')); writer.running(30); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    assert (Run("run").status.state, Run("run").progress) == ("killed", "14 of 30")

    refused = StatusWriter(Path("run"))
    refused.running(40)
    assert Run("run").status == ("running", 40)
    refused.restore()
    assert Run("run").status == ("killed", 30)

    file = Path("run/status.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"host": "elsewhere"}))
    assert Run("run").status == ("unknown", 30)
    file.write_text("[")
    assert Run("run").status == ("unknown", None)
