"""A run whose terminal closes."""

import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

REWARD = """
import pathlib, time
def reward(completions, trainer_state):
    if trainer_state.global_step == 2:
        pathlib.Path("waiting").touch()
        print("waiting", flush=True)
        time.sleep(100)
    return list(range(len(completions)))
"""


@pytest.mark.faults
def test_a_closed_terminal_saves_the_last_finished_step(model_dir):
    Path("slow.py").write_text(REWARD)
    settings = f"model.path={model_dir()}", f"data.path={tiny.write_jsonl('rows.jsonl', tiny.rows())}", "out=run"
    command = [sys.executable, "-m", "ding_llm", "train", *settings, "reward=slow.py:reward", "train.steps=5"]
    terminal, program_side = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", *command, "rollout.max_new_tokens=4"],
        stdin=program_side,
        stdout=program_side,
        stderr=program_side,
    ) as run:
        os.close(program_side)
        while not Path("waiting").exists():
            os.read(terminal, 4096)
        os.close(terminal)
        assert run.wait(60) == 143
    assert Path("run/checkpoints/iteration_2/loop.json").exists()
