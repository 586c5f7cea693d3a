"""Middleware that run others."""

from dataclasses import dataclass

import pytest
import torch

from ding_llm.framework import Composite, Middleware, task


class Counter(Middleware):
    calls = finishes = closes = 0

    def __call__(self, ctx):
        self.calls += 1

    def on_finish(self, ctx):
        self.finishes += 1

    def close(self):
        self.closes += 1

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Twice(Middleware):
    def __init__(self, *children):
        self.children = children

    def __call__(self, ctx):
        for child in self.children * 2:
            task.forward(child, ctx)


class SavingTwice(Twice, Composite):
    pass


class Forgetful(Twice):
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    ("parent", "state", "warns"),
    [
        (Twice, {"Counter": {"calls": 2}}, False),
        (SavingTwice, {"SavingTwice": {"0": {"calls": 2}}}, False),
        (Forgetful, {"Forgetful": {}}, True),
    ],
)
def test_a_child_gets_each_hook_once_and_its_state_is_saved_or_missed(parent, state, warns, caplog):
    child = Counter()
    with task.start():
        task.use(parent(child)).run(1)
        assert task.state_dict()["middleware"] == state
    assert (child.finishes, child.closes) == (1, 1)
    assert ("Counter is run by another middleware" in caplog.text) == warns


def test_a_composite_closes_a_plain_child():
    class Sandbox:
        is_closed = False

        def __call__(self, ctx):
            pass

        def close(self):
            self.is_closed = True

    sandbox = Sandbox()
    with task.start():
        task.use(SavingTwice(sandbox)).run(1)
    assert sandbox.is_closed


def test_a_middleware_may_be_a_dataclass_or_a_torch_module():
    @dataclass
    class Gate(Middleware):
        policy: str
        threshold: float

        def __call__(self, ctx):
            ctx.threshold = self.threshold

    class Probe(Middleware, torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.policy = torch.nn.Linear(1, 1)

        def forward(self, ctx):
            ctx.is_training = self.policy.training

    with task.start():
        task.use(Gate("greedy", 0.5)).use(Probe().eval()).run(1)
        assert (task.ctx.threshold, task.ctx.is_training) == (0.5, False)


def test_a_step_that_runs_ahead_does_not_finish_the_task():
    with task.start():
        with task.looking_ahead() as ahead:
            task.finish = True
        assert ahead.finish and not task.finish
