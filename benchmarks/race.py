"""Lets programs take turns at the steps of one job, so that a drift in the machine's speed reaches them all."""

import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from ding_llm.model.linear import users_environment
from ding_llm.rollout.vllm_settings import environment

OURS = "ding_llm"
_HERE = Path(__file__).parent


def race(
    job: dict, args: Namespace, peer: str | None, between: Callable[[str, Path], dict] | None = None
) -> dict[str, list[dict]]:
    """Each program's reports, one per step. `between(program, folder)` adds to each, while no program works."""
    job = {"model": args.model, "device": args.device, "engine": args.engine, "seed": 0, "lr": 1e-6} | job
    rows = job["per_step"] * job.get("samples", 1)
    job["peer_microbatch"] = min(args.peer_microbatch or job["peer_microbatch"], rows)
    if rows % job["peer_microbatch"]:
        sys.exit(f"--peer-microbatch must divide a step's {rows} rows, or TRL would train on fewer.")
    with_vllm = args.engine == "vllm"
    commands = {
        OURS: [args.vllm_python if with_vllm else sys.executable, _HERE / "side_ours.py"],
        "TRL": [args.vllm_python if with_vllm else args.peer_python, _HERE / "side_trl.py"],
        "vLLM": [args.vllm_python, _HERE / "side_vllm.py"],
    }
    reports: dict[str, list[dict]] = {name: [] for name in [OURS, *([peer] if peer and not args.alone else [])]}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "job.json").write_text(json.dumps(job))
        programs: dict[str, subprocess.Popen] = {}
        for step in range(job["steps"]):
            for name in reports:
                if name in programs:
                    print(file=programs[name].stdin, flush=True)
                else:
                    command = [*commands[name], folder / "job.json", str(time.time())]
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                    programs[name] = stack.enter_context(
                        subprocess.Popen(command, env=_environment(name, args), **pipes)
                    )
                    stack.callback(programs[name].kill)
                line = next((line for line in programs[name].stdout if line.startswith('{"seconds"')), None)
                if line is None:
                    sys.exit(f"{name} ended early.")
                reports[name].append(json.loads(line) | (between(name, folder) if between else {}))
                shown = ", ".join(f"{key} {value:.4g}" for key, value in reports[name][-1].items())
                print(f"  {name}, step {step + 1}: {shown}", file=sys.stderr, flush=True)
    return reports


def _environment(program: str, args: Namespace) -> dict[str, str]:
    # vLLM would post usage statistics, and look its own address up.
    uses_vllm = program == "vLLM" or args.engine == "vllm"
    env = environment([torch.device(args.device, 0)]) if uses_vllm else users_environment()
    if program == "vLLM":
        env.pop("TORCH_COMPILE_DISABLE", None)  # Compiled, it starts a minute later and samples a little faster.
    if program == "TRL":  # What ding_llm tells glibc by itself.
        env |= {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}
    return env


def markdown(header: str, rows: list[list[object]]) -> str:
    names = header.split("; ")
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [names, ["---"] * len(names), *rows])
