"""Each demo runs to its report, on a tiny model."""

import runpy
import sys
from pathlib import Path

import pytest
import tiny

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


@pytest.mark.parametrize("name", ["arithmetic", "ppo", "chord", "lora", "own_loss", "dpo", "replay"])
def test_arithmetic_demo(name, run_demo):
    output = run_demo(f"{name}.py", "rollout.prompts_per_step=2")
    assert "Held-out accuracy" in output and "(the same)" in output and (name != "own_loss" or "no faults" in output)
    assert Path("run/reward.png").read_bytes().startswith(b"\x89PNG")


def test_finished_demo_reports_again_when_resumed(run_demo):
    assert run_demo("arithmetic.py", "rollout.prompts_per_step=1") == run_demo(
        "arithmetic.py", "rollout.prompts_per_step=1", "resume=true"
    )


def test_sft_demo(run_demo):
    tiny.write_jsonl("rows.jsonl", [{"question": each["prompt"], "answer": "abc"} for each in tiny.rows(12)])
    assert "Held-out loss per token" in run_demo("sft.py", "data.path=rows.jsonl")


def test_curriculum_demo(run_demo):
    output = run_demo("curriculum.py", "rollout.prompts_per_step=2")
    assert "groups with signal" in output and "random" in output and "difficulty_based" in output


@pytest.mark.parametrize("name", ["multi_turn", "tools", "sentiment"])
def test_demos_of_episodes_and_reward_models(name, run_demo, text_model):
    sizes = ["rollout.prompts_per_step=2", "rollout.max_new_tokens=4"]
    assert "Held-out return" in run_demo(f"{name}.py", f"model.path={text_model()}", *sizes)
