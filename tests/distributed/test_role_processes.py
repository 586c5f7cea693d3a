"""However a run on its own Ray ends, it says why and leaves no process."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import clusters
import kills
import psutil
import pytest
import tiny

pytestmark = pytest.mark.ray

REWARD = """
import os

def count(completions, **kwargs):
    if os.path.exists("break"):
        raise KeyError("my mistake")
    return [text.count("a") for text in completions]
"""
KILLER = """
import pathlib, time

def pause(given):
    if given["trainer_state"].global_step == 4 and not pathlib.Path("paused").exists():
        pathlib.Path("paused").touch()
        time.sleep(100)
"""


@pytest.mark.parametrize(
    "ending", ["ctrl-c", *(pytest.param(how, marks=pytest.mark.extended) for how in ("kill", "error"))]
)
def test_no_process_outlives_the_run(model_dir, ending):
    Path("mine.py").write_text(REWARD)
    data = f"data.path={tiny.write_jsonl('data.jsonl', tiny.rows())}", "reward=mine.py:count", "reward_workers=1"
    sizes = "rollout.prompts_per_step=2", "rollout.samples_per_prompt=2", "rollout.max_new_tokens=3", "train.steps=9999"
    roles = "distributed.collectors=1", "distributed.max_staleness=1"
    command = [sys.executable, "-m", "ding_llm", "train", f"model.path={model_dir()}", "model.device=cpu", "out=run"]
    with open("log", "w") as log:
        run = psutil.Popen([*command, *data, *sizes, *roles], stdout=log, stderr=subprocess.STDOUT, process_group=0)
    family = []
    try:
        assert clusters.until(lambda: Path("run/metrics.jsonl").exists() or run.poll() is not None)
        assert run.poll() is None, Path("log").read_text()
        family = run.children(recursive=True)
        sockets = [connection for member in [run, *clusters.living(family)] for connection in member.net_connections()]
        hosts = {
            end.ip.removeprefix("::ffff:")
            for connection in sockets
            for end in (connection.laddr, connection.raddr)
            if end
        }
        assert hosts == {"127.0.0.1"}
        if ending == "ctrl-c":
            os.killpg(run.pid, signal.SIGINT)
        elif ending == "kill":
            run.kill()
        else:
            Path("break").touch()
        status, words = {"ctrl-c": (130, "interrupted"), "kill": (-9, ""), "error": (1, "my mistake")}[ending]
        assert run.wait(60) == status and words in Path("log").read_text()
        # After a kill, Ray's two agents try for a minute to tell its dead server.
        ours = [
            process for process in clusters.living(family) if ending != "kill" or not process.name().endswith("Agent")
        ]
        assert any(Path("run/checkpoints").glob("iteration_*")) == (ending != "kill")
        assert clusters.until(lambda: not clusters.living(ours), 30), clusters.living(ours)
    finally:
        for process in clusters.living([run, *family]):
            process.kill()


def test_an_async_run_that_is_killed_and_resumed_trains_on_every_problem_once(model_dir):
    """At the checkpoint, two steps are with the collector. Groups wait in the buffer after every other step."""
    kills.write_inputs(Path.cwd())
    tiny.write_jsonl("problems.jsonl", tiny.rows(40))
    roles = "distributed.collectors=1 distributed.max_staleness=2 train.groups_per_batch=4 checkpoint.every=3"
    words = f"model.path={model_dir()} model.device=cpu data.path=../problems.jsonl reward=../mine.py:mixed {roles}"
    sizes = "rollout.prompts_per_step=2 rollout.samples_per_prompt=2 rollout.max_new_tokens=3 train.lr=1e-3"
    command, here = f"train {words} {sizes} out=run resume=true".split(), Path("here")
    Path("mine.py").write_text(KILLER + kills.REWARD.replace("    return", "    pause(kwargs)\n    return"))
    process = kills.start(here, command)
    assert clusters.until(lambda: (here / "paused").exists() or not process.is_alive())
    family = psutil.Process(process.pid).children(recursive=True)
    ours = [member for member in clusters.living(family) if not member.name().endswith("Agent")]
    process.kill()
    kills.finish(process, here, -9)
    kills.finish(kills.start(here, command), here)
    metrics, rollouts = (tiny.read_jsonl(here / f"run/{name}.jsonl") for name in ("metrics", "rollouts"))
    assert ours and not clusters.living(ours)
    assert "Resuming after step 6" in (here / "log").read_text()
    assert [step["step"] for step in metrics] == [*range(1, 21)] and metrics[-1]["train_iter"] == 10
    assert sorted(row["prompt"] for row in rollouts) == sorted(row["prompt"] for row in tiny.rows(40) * 2)
    assert max(step.get("staleness", 0) for step in metrics) <= 2


def test_ray_outlives_the_thread_that_first_needed_it():
    """As in `task.parallel`, whose threads end with each step."""
    code = """
import contextlib, threading, time
from ding_llm.cluster.connection import ray_session

with contextlib.ExitStack() as stack:
    thread = threading.Thread(target=stack.enter_context, args=[ray_session("local")])
    thread.start()
    thread.join()
    time.sleep(1)
    with ray_session() as ray:
        print(ray.get(ray.remote(ray.util.get_node_ip_address).remote(), timeout=60))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert result.stdout.split() == ["127.0.0.1"], result.stderr
