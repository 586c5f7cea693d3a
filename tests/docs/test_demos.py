"""Each demo runs to its report, on a tiny model."""

import runpy
import shlex
import sys
from pathlib import Path

import pytest
import sweeping
import tiny
import tiny_vision

from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.runs import Run

DEMOS = Path(__file__).parents[2] / "demos"


@pytest.fixture
def run_demo(model_dir, monkeypatch, capsys):
    def run(name, *settings):
        monkeypatch.syspath_prepend(DEMOS)
        common = [f"model.path={model_dir()}", "model.device=cpu", "train.steps=2", "eval.max_problems=8", "out=run"]
        monkeypatch.setattr(sys, "argv", [name, *common, *settings])
        runpy.run_path(str(DEMOS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", ["arithmetic", "ppo", "chord", "lora", "own_loss", "dpo", "replay"])
def test_arithmetic_demo(name, run_demo):
    # Replay keeps only groups whose rewards differ. This varies those of a step, and leaves evaluations at 0.
    Path("varied.py").write_text(
        "def reward(completions):\n    return [n % 2 * (len(completions) == 16) for n in range(len(completions))]\n"
    )
    varied = ["reward=varied.py:reward", "rollout.on_truncation=score"] if name == "replay" else []
    output = run_demo(f"{name}.py", "rollout.prompts_per_step=2", *varied)
    assert "Held-out accuracy" in output and "(the same)" in output and (name != "own_loss" or "no faults" in output)
    assert Path("run/reward.png").read_bytes().startswith(b"\x89PNG")


def test_finished_demo_reports_again_when_resumed(run_demo):
    assert run_demo("arithmetic.py", "rollout.prompts_per_step=1") == run_demo(
        "arithmetic.py", "rollout.prompts_per_step=1", "resume=true"
    )


def test_sft_demo(run_demo):
    tiny.write_jsonl("rows.jsonl", [{"question": row["prompt"], "answer": "abc"} for row in tiny.rows(12)])
    assert "Held-out loss per token" in run_demo("sft.py", "data.path=rows.jsonl")


def test_curriculum_demo(run_demo):
    output = run_demo("curriculum.py", "rollout.prompts_per_step=2")
    assert "groups with signal" in output and "random" in output and "difficulty_based" in output


@pytest.mark.slow
def test_sweep_demo(run_demo, monkeypatch):
    started = sweeping.in_this_process(monkeypatch)
    output = run_demo("sweep.py", "rollout.prompts_per_step=1", "rollout.max_new_tokens=2")
    assert len(started) == 9 and "train.lr=0" in output and "3 comparisons" in output
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG") and not any(Path("run").rglob("*.safetensors"))


def test_images_demo(run_demo, tmp_path):
    model = tiny_vision.save_model(tmp_path / "model")
    tile = "data.image_processor_kwargs.max_image_size.longest_edge=16"
    output = run_demo("images.py", f"model.path={model}", tile, "rollout.prompts_per_step=2")
    assert "Held-out return" in output and "With blank pictures" in output
    pictures = {row["images"][0]["image"] for step in (1, 2) for row in Run("run").rollouts(step)}
    assert len(pictures) == 4 and all(picture.is_file() for picture in pictures)


@pytest.mark.parametrize("name", ["multi_turn", "tools", "agent", "sentiment"])
@pytest.mark.slow
def test_demos_of_episodes_and_reward_models(name, run_demo, text_model):
    sizes = ["rollout.prompts_per_step=2", "rollout.max_new_tokens=4"]
    if name == "agent":  # Each episode connects to its server.
        sizes += ["rollout.samples_per_prompt=2", "eval.max_problems=2"]
    assert "Held-out return" in run_demo(f"{name}.py", f"model.path={text_model()}", *sizes)


@pytest.fixture
def command(text_model):
    sizes = "rollout.prompts_per_step=2", "train.steps=2", "eval.max_problems=4"
    return ["demo", f"model.path={text_model()}", "model.device=cpu", *sizes, "out=my run"]


def test_command_is_the_run_of_the_script(command, run_demo, capsys):
    settings = [*command[1:-1], "algorithm.entropy_coef=0.1"]  # A random model earns no reward to learn from.
    script = run_demo("arithmetic.py", *settings)
    assert main(["demo", *settings, "out=other"]) == 0
    output = capsys.readouterr().out
    assert "on 4 held-out problems" in output and script in output.replace("other/", "run/")
    for name in ("rollouts.jsonl", "model/model.safetensors"):
        assert Path("other", name).read_bytes() == Path("run", name).read_bytes()
    assert all(line["grad_norm"] > 0 for line in tiny.read_jsonl("other/metrics.jsonl"))


def test_command_leaves_a_config_that_its_next_steps_take(command, capsys, monkeypatch):
    assert main(command) == 0
    lines = capsys.readouterr().out.partition("Try next")[2].splitlines()
    studio, train, doctor = (shlex.split(line)[1:] for line in lines if line.startswith("    ding-llm"))
    assert (studio, doctor) == (["studio", "my run/config.yaml", "my run"], ["doctor", "my run/config.yaml"])
    assert main(train) == 0 and len(tiny.read_jsonl("my run-gspo/metrics.jsonl")) == 2
    assert main(command) == 2 and "already holds a run" in capsys.readouterr().err
    assert main(["demo", "out=my run", "resume=true", "train.steps=3"]) == 0
    assert len(tiny.read_jsonl("my run/metrics.jsonl")) == 3
    monkeypatch.chdir("my run-gspo")
    assert Path(load_config("../my run/config.yaml").data.path).is_file()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.stpes=1", "Did you mean 'train.steps'?"),
        ("config.yaml", "is not key=value"),
        ("data.path=mine.jsonl", "takes no data.path"),
        ("eval.greedy=false", "takes no eval.greedy"),
        ("eval.samples_per_prompt=0", "above 0"),
        ("algorithm.name=dpo", "trains on examples"),
        ("model.path=./gone", "does not exist"),
        ("out=.", "problems.jsonl is not the demo's"),
        ("out=problems.jsonl/run", "not a writable folder"),
    ],
)
def test_command_refuses_bad_input_and_leaves_nothing(setting, message, command, capsys):
    Path("problems.jsonl").write_text("mine")
    assert main([*command, setting]) == 2 and message in capsys.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_command_takes_a_model_without_its_chat_template(command, capsys):
    assert main([*command, "data.use_chat_template=false"]) == 0 and "(the same)" in capsys.readouterr().out
