"""The planner's figure beside the measured peak of real runs on the CPU: python benchmarks/plan_accuracy.py [RUN ...].

Each run is `ding-llm train` in a new process, with two steps and a save. The plan is made before it, from its config.
The measure is the peak of the resident memory, and for several processes that of the sum of their proportional shares.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ding_llm.config import load_config
from ding_llm.doctor import Machine, plan

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
RUNS = {
    "full": [f"model.path={SMALL}"],
    "lora": [f"model.path={LARGER}", "lora.rank=16"],
    "lora-kl": [f"model.path={SMALL}", "lora.rank=8", "algorithm.kl_coef=0.01"],
    "ppo": [f"model.path={SMALL}", "algorithm.name=ppo", "algorithm.kl_coef=0.01"],
    "ranks": [f"model.path={SMALL}", "distributed.learners=2"],
}
STEP = [
    *("rollout.prompts_per_step=4", "rollout.samples_per_prompt=4", "rollout.max_new_tokens=24"),
    *("data.max_prompt_tokens=64", "train.steps=2", "model.device=cpu"),
]
TOLERANCE = 0.15
# Rewards that differ, as a row without an advantage is not trained on.
REWARD = "def reward(completions):\n    return [float(index % 2) for index in range(len(completions))]\n"


def write_inputs(folder: Path) -> list[str]:
    """Prompts just within `data.max_prompt_tokens`, whose replies run to their limit."""
    story = "Write a long story about a ship that sails from a small harbour to an island, and about what it finds."
    rows = [json.dumps({"prompt": f"{index}. {story}"}) for index in range(8)]
    (folder / "problems.jsonl").write_text("\n".join(rows), encoding="utf-8")
    (folder / "reward.py").write_text(REWARD, encoding="utf-8")
    return [f"data.path={folder}/problems.jsonl", f"reward={folder}/reward.py:reward", f"out={folder}/run"]


def measured_peak(settings: list[str], log: Path, several_processes: bool) -> float:
    with log.open("w", encoding="utf-8") as output:
        child = psutil.Popen([sys.executable, "-m", "ding_llm", "train", *settings], stdout=output, stderr=output)
    peak = 0
    while several_processes and child.status() != psutil.STATUS_ZOMBIE:
        with suppress(psutil.Error):  # One has ended meanwhile.
            peak = max(
                peak, sum(process.memory_full_info().pss for process in [child, *child.children(recursive=True)])
            )
        time.sleep(0.5)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise subprocess.SubprocessError(f"The run failed:\n{log.read_text(encoding='utf-8')[-3000:]}")
    return peak or usage.ru_maxrss * 1024


def main(names: list[str]) -> int:
    print("| run | planned, GB | measured, GB | error |\n|---|---|---|---|")
    errors = []
    for name in names or RUNS:
        with tempfile.TemporaryDirectory(prefix="ding-llm-plan-") as folder:
            settings = [*RUNS[name], *STEP, *write_inputs(Path(folder))]
            cfg = load_config(None, settings)
            planned = plan(cfg, Machine()).layout.host.peak
            measured = measured_peak(settings, Path(folder, "log"), cfg.distributed.learners > 1)
        errors.append(planned / measured - 1)
        print(
            f"| `{' '.join(RUNS[name])}` | {planned / 1e9:.2f} | {measured / 1e9:.2f} | {errors[-1]:+.0%} |", flush=True
        )
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
