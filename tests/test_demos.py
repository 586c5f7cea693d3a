"""Each demo runs to its report, on a tiny model."""

import runpy
import sys
from pathlib import Path

import pytest

DEMOS = Path(__file__).parents[1] / "demos"


@pytest.fixture
def run_demo(model_dir, monkeypatch, capsys):
    def run(name, *settings):
        monkeypatch.syspath_prepend(DEMOS)
        common = [f"model.path={model_dir()}", "model.device=cpu", "train.steps=2", "eval.max_problems=8", "out=run"]
        monkeypatch.setattr(sys, "argv", [name, *common, *settings])
        runpy.run_path(str(DEMOS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_arithmetic(run_demo):
    output = run_demo("arithmetic.py", "rollout.prompts_per_step=2")
    assert "Held-out accuracy" in output and "(the same)" in output
    assert Path("run/reward.png").read_bytes().startswith(b"\x89PNG")
