"""Lets programs take turns at their steps, so that a drift in the machine's speed reaches them all."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch

from ding_llm.model.cpu.onednn_cache import users_environment
from ding_llm.rollout.vllm.settings import environment

OURS = "ding_llm"
_HERE = Path(__file__).parent


# (a runner's name, its folder) -> more for its report. It is called while no program works.
Between = Callable[[str, Path], dict]


def race(job: dict, args: Namespace, peer: str, between: Between | None = None) -> dict[str, list[dict]]:
    """Each program's reports, one per step."""
    programs = [OURS] if args.alone else [OURS, peer]
    return take_turns({program: (program, job) for program in programs}, args, between)


def take_turns(
    runners: dict[str, tuple[str, dict]], args: Namespace, between: Between | None = None
) -> dict[str, list[dict]]:
    """Runs one step of each runner in turn. A runner is a program and its job, and all jobs have as many steps."""
    (steps,) = {job["steps"] for _, job in runners.values()}
    reports: dict[str, list[dict]] = {name: [] for name in runners}
    with ExitStack() as stack:
        folders = {name: Path(stack.enter_context(tempfile.TemporaryDirectory())) for name in runners}
        processes: dict[str, subprocess.Popen] = {}
        for step, name in itertools.product(range(steps), runners):
            if name in processes:
                print(file=processes[name].stdin, flush=True)
            else:
                processes[name] = stack.enter_context(_launch(*runners[name], folders[name], args))
                stack.callback(processes[name].kill)
            line = next((line for line in processes[name].stdout if line.startswith('{"seconds"')), None)
            if line is None:
                sys.exit(f"{name} ended early.")
            reports[name].append(json.loads(line) | (between(name, folders[name]) if between else {}))
            shown = ", ".join(f"{key} {value:.4g}" for key, value in reports[name][-1].items())
            print(f"  {name}, step {step + 1}: {shown}", file=sys.stderr, flush=True)
    return reports


def _launch(program: str, job: dict, folder: Path, args: Namespace) -> subprocess.Popen:
    job = {"model": args.model, "device": args.device, "engine": args.engine, "seed": 0, "lr": 1e-6} | job
    rows = job["per_step"] * job.get("samples", 1)
    job["peer_microbatch"] = min(args.peer_microbatch or job["peer_microbatch"], rows)
    if rows % job["peer_microbatch"]:
        sys.exit(f"--peer-microbatch must divide a step's {rows} rows, or TRL would train on fewer.")
    (folder / "job.json").write_text(json.dumps(job))
    with_vllm = args.engine == "vllm"
    python, script = {
        OURS: (args.vllm_python if with_vllm else sys.executable, "side_ours.py"),
        "TRL": (args.vllm_python if with_vllm else args.peer_python, "side_trl.py"),
        "vLLM": (args.vllm_python, "side_vllm.py"),
    }[program]
    command = [python, _HERE / script, folder / "job.json", str(time.time())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=_environment(program, args), **pipes)


def _environment(program: str, args: Namespace) -> dict[str, str]:
    # vLLM would post usage statistics, and look its own address up.
    uses_vllm = program == "vLLM" or args.engine == "vllm"
    env = environment([torch.device(args.device, 0)]) if uses_vllm else users_environment()
    if program == "vLLM":
        env.pop("TORCH_COMPILE_DISABLE", None)  # Compiled, it starts a minute later and samples a little faster.
    if program != OURS:  # What ding_llm tells glibc by itself.
        env |= {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    return env


def overhead(steps: list[dict]) -> str:
    """A paragraph on our steps after the warm-up. It is empty on a GPU, where the model's time is not taken."""
    shares = [1 - (step["model"] + step["optimizer"]) / step["seconds"] for step in steps if "model" in step]
    return f"\n\nAll but the model and the optimizer is {median(shares):.1%} of our step." if shares else ""


def markdown(header: str, rows: list[list[object]]) -> str:
    names = header.split("; ")
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [names, ["---"] * len(names), *rows])
