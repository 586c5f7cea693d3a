"""Runs the parts of a benchmark, one child process at a time, so that each has the whole GPU."""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import trl_sizes
from .children import Children, Outcome
from .results import OURS, PEERS, Plan, Results
from .workloads import SHAPES

_LEARNING_RATE = 1e-6
_ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
# There, vLLM would take most of the memory, pin its threads, and compile for minutes.
_VLLM_ON_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCH_COMPILE_DISABLE": "1"}


def run_order(plan: Plan) -> list[tuple[str, str]]:
    """Workloads and sides, the most useful first: one comparison, the rest of our own figures, then the other peers."""
    first = [(plan.workloads[0], side) for side in plan.sides[:3]]
    everything = [(name, side) for side in plan.sides for name in plan.workloads]
    return list(dict.fromkeys(first + everything))


class Suite:
    def __init__(self, plan: Plan, children: Children) -> None:
        self._plan, self._children = plan, children
        self.results = Results(plan)

    def run(self, test_paths: list[str]) -> Iterator[str]:
        """Fill in `results`, with the CUDA tests under these paths. It yields each part's name before running it."""
        results = self.results
        yield "the device and its ceilings"
        results.probe = self._run(sys.executable, "device", {"device": self._plan.device})
        if test_paths:
            yield "the CUDA tests"
            results.tests = self._run_tests(test_paths)
        if not results.device:
            return
        with tempfile.TemporaryDirectory() as model_folder:
            job = {"model": model_folder, "shape": results.shape, "steps": self._plan.steps, "lr": _LEARNING_RATE}
            job |= {"device": results.device["device"], "dtype": results.device["dtype"]}
            yield f"a random model, {results.shape}"
            results.model = self._run(sys.executable, "random_model", job)
            if results.model.status != "done":
                return
            for name, side in run_order(self._plan):
                yield f"{name}: {side}"
                results.runs[name, side] = self._run_side(side, job | {"workload": name})

    def _run_tests(self, paths: list[str]) -> Outcome:
        def command(folder: Path) -> list[str]:
            plugins = ["-p", "no:cacheprovider", "-p", "benchmarks.gpu.pytest_events", f"--events-folder={folder}"]
            options = ["-q", "--tb=short", "--continue-on-collection-errors", f"--basetemp={folder / 'tmp'}"]
            return [sys.executable, "-m", "pytest", "-m", "cuda and not ray", *plugins, *options, *paths]

        return self._children.run(command, {"PYTEST_ADDOPTS": ""})

    def _run_side(self, side: str, job: dict[str, Any]) -> Outcome:
        if side == OURS:
            return self._run(sys.executable, "side_ours", job | {"overrides": self._plan.overrides})
        python = self._plan.peer_python
        env = {}
        free_bytes = self.results.device["free_bytes"]
        if PEERS[side] == "vllm":
            python = self._plan.vllm_python
            env = _ONE_PROCESS | (_VLLM_ON_CPU if job["device"] == "cpu" else {})
            free_bytes *= 1 - trl_sizes.VLLM_MEMORY_SHARE
        workload = self.results.workload(job["workload"])
        attempts = trl_sizes.attempts(SHAPES[job["shape"]], workload, job["steps"], free_bytes)
        if self._plan.peer_rows_per_pass:
            attempts = [(min(self._plan.peer_rows_per_pass, workload.rows), False)]
        job = job | {"sampler": PEERS[side], "vllm_memory_share": trl_sizes.VLLM_MEMORY_SHARE}
        outcome = Outcome()
        for rows, checkpointing in attempts:
            attempt = self._run(python, "side_trl", job | {"rows_per_pass": rows, "checkpointing": checkpointing}, env)
            if attempt.status == "not run" and outcome.status == "failed":
                break  # The error of the last attempt says more.
            outcome = attempt
            if "out of memory" not in outcome.error:
                break
        return outcome

    def _run(self, python: str, module: str, job: dict[str, Any], env: dict[str, str] | None = None) -> Outcome:
        # With several GPUs in view, TRL would spread the model over them.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        visible = {"CUDA_VISIBLE_DEVICES": "" if job["device"] == "cpu" else first_gpu}
        return self._children.run_module(python, module, job, visible | (env or {}))
