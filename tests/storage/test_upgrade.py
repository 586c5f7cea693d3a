"""Runs that release 0.1.0 stored resume as the runs that they were.

Each fixture is a run of three steps, with all its metrics and only the first step's checkpoint. Both have `seed=3`,
and a column of file names that the model never saw. `wrapper` is PPO on a whole Gemma 3. `mixture` is LoRA with the
default targets, on a model with a large balancing loss and a template that shows the date.
"""

import shutil
from datetime import date
from pathlib import Path

import pytest
import tiny
import tiny_vision
import torch

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.data import collate
from ding_llm.policies import LLMPolicy, upgrade

SETTINGS = {
    "wrapper": ["model.path=gemma3", "algorithm.name=ppo", "critic.lr=0.01"],
    "mixture": ["model.path=qwen2_moe", "lora.rank=1"],
}
SAME = ["reward", "loss", "grad_norm", "critic/grad_norm"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/upgrade", tmp_path, dirs_exist_ok=True)
    set_day(monkeypatch, date(2026, 12, 31))  # On which they were made.


def set_day(monkeypatch, day):
    monkeypatch.setattr(upgrade, "date", type("Day", (), {"today": lambda: day}))


def results(run):
    steps = [line[key] for line in tiny.read_jsonl(f"{run}/metrics.jsonl") for key in SAME if key in line]
    evaluation = tiny.read_jsonl(f"{run}/evals.jsonl")[-1]
    return [*steps, evaluation["reward"], evaluation["reward_std"]]


@pytest.mark.parametrize("run", SETTINGS)
@pytest.mark.parametrize("own_file", [False, True], ids=["stored config", "own config"])
def test_it_resumes_twice_and_ends_as_it_did(run, own_file, monkeypatch, caplog):
    expected = results(run)
    command = ["train", *(["config.yaml", *SETTINGS[run]] if own_file else []), f"out={run}", "resume=true"]
    assert main([*command, "train.steps=2"]) == 0
    set_day(monkeypatch, date(2027, 2, 3))
    assert main([*command, "train.steps=3"]) == 0
    assert "Resuming after step 1" in caplog.text and "no effect" not in caplog.text
    assert results(run) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_the_checkpoint_alone_tells_the_former_values():
    """As for a script without `ding_init`, which reads its data before any of this can be known."""
    expected = results("mixture")
    Path("mixture/config.yaml").unlink()
    assert (
        main(["train", "config.yaml", *SETTINGS["mixture"], "data.image_key=none", "out=mixture", "resume=true"]) == 0
    )
    assert results("mixture") == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_a_new_default_has_to_be_asked_for(capsys):
    command = ["train", "out=mixture", "resume=true"]
    assert main([*command, "train.balance_coef=0.5"]) == 2
    assert "train.balance_coef from 0.0 to 0.5" in capsys.readouterr().err
    assert main([*command, "checkpoint.allow_changes=[train.balance_coef]"]) == 0
    assert tiny.read_jsonl("mixture/metrics.jsonl")[-1]["balance_loss"] > 0


def test_a_new_run_from_a_stored_config_has_the_new_defaults():
    cfg = mw.ding_init(load_config("mixture/config.yaml", ["out=new", "resume=true"]))
    assert (cfg.train.balance_coef, cfg.lora.target_modules, cfg.eval.seed, cfg.data.image_key) == (None, None, 0, None)


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4"])
def test_adapters_on_a_tower_that_had_no_gradient_are_dropped(architecture):
    cfg = tiny.config(tiny_vision.save_model("model", architecture), "lora.rank=2", "train.lr=1e-2")
    earlier, resumed = LLMPolicy(cfg.replace({"model.train_vision": True})), LLMPolicy(cfg)
    earlier.forward(collate(tiny.experiences()))
    state = earlier.state_dict()
    with pytest.raises(InputError, match=r"another model\.train_vision"):
        resumed.load_state_dict(state)
    del state["train_vision"], state["optimizer"]["shapes"]  # Such a checkpoint has neither.
    resumed.load_state_dict(state)
    for policy in (earlier, resumed):
        policy.forward(collate(tiny.experiences(seed=1)))
    weights = resumed.sampler_weights()
    assert len(weights) < len(state["model"])
    torch.testing.assert_close(weights, {name: earlier.sampler_weights()[name] for name in weights})
