"""How much the loggers write, and what they make of odd names."""

import re
from pathlib import Path

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.framework import OnlineRLContext, task
from ding_llm.runs import Run


def log(steps, *settings, planned=None, metrics=()):
    def make_step(ctx):
        ctx.rollouts, ctx.train_output = tiny.experiences(), dict(metrics)
        ctx.train_iter += 1

    mw.ding_init(load_config({"out": "run"}, settings))
    with task.start(ctx=OnlineRLContext()):
        task.use(make_step).use(mw.jsonl_logger(steps=planned)).use(mw.online_logger(train_show_freq=1))
        task.use(mw.progress_bar()).run(steps)
    return Run("run")


@pytest.mark.parametrize(("every", "steps"), [(1, [1, 2, 3, 4, 5]), (2, [2, 4]), (0, [])])
def test_rollouts_are_thinned_and_metrics_are_not(every, steps, caplog):
    run = log(5, f"log.rollouts_every={every}")
    assert run.steps == steps and len(run.metrics) == 5 and len(run.rollouts()) == bool(steps) * len(tiny.experiences())
    assert "GB" not in caplog.text


def test_a_large_log_is_announced_once_with_its_size(caplog):
    log(2, "log.rollouts_every=2", planned=10**8)
    (gigabytes,) = re.findall(r"rollouts.jsonl takes ([\d.]+) GB .* log.rollouts_every=", caplog.text)
    assert float(gigabytes) == pytest.approx(Path("run/rollouts.jsonl").stat().st_size * 10**8 / 2 / 1e9, rel=0.2)


def test_a_metric_may_have_any_name():
    run = log(1, metrics={"a\ud800": 1.0, "[histogram]b\udfff": tiny.experiences()[0].tokens, 3: 2.0})
    assert run.metrics[0]["a\ud800"] == 1
    tags = EventAccumulator("run/tensorboard").Reload().Tags()
    assert (tags["scalars"], tags["histograms"]) == (["basic/train_a\\ud800", "basic/train_3"], ["b\\udfff"])
