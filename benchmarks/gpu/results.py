"""What is to be run, what came of it, and whether a side's steps can be compared."""

import math
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from .children import Outcome
from .workloads import WORKLOADS, Workload, workload_for

OURS = "ding_llm"
# Each peer, with TRL's sampler.
PEERS = {"TRL, vLLM": "vllm", "TRL, generate": "generate", "TRL, continuous batching": "continuous"}
# Below this, 1.5B leaves no room beside its fp32 weights, gradients and moments.
_BYTES_FOR_DEFAULT_SHAPE = 38e9


@dataclass(frozen=True)
class Plan:
    peer_python: str
    vllm_python: str
    workloads: tuple[str, ...] = tuple(WORKLOADS)
    sides: tuple[str, ...] = (OURS, *PEERS)
    warmup_steps: int = 2
    timed_steps: int = 3
    device: str | None = None
    """Unset: CUDA where there is one."""
    shape: str | None = None
    """Unset: by the device."""
    peer_rows_per_pass: int | None = None
    overrides: tuple[str, ...] = ()
    """Config keys for our side."""

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps


@dataclass
class Results:
    plan: Plan
    probe: Outcome = field(default_factory=Outcome)
    model: Outcome = field(default_factory=Outcome)
    tests: Outcome = field(default_factory=Outcome)
    runs: dict[tuple[str, str], Outcome] = field(default_factory=dict)
    """By workload and side."""

    @property
    def device(self) -> dict[str, Any]:
        """Empty unless the probe succeeded."""
        return self.probe.last("device")

    @property
    def shape(self) -> str:
        if self.plan.shape:
            return self.plan.shape
        if self.device.get("device") != "cuda":
            return "tiny"
        return "1.5B" if self.device["free_bytes"] >= _BYTES_FOR_DEFAULT_SHAPE else "0.5B"

    @property
    def failed(self) -> bool:
        """Whether anything of ours failed. A peer's failure does not count."""
        ours = [name for name in self.plan.workloads if (name, OURS) in self.runs]
        outcomes = [self.probe, self.model, self.tests, *(self.runs[name, OURS] for name in ours)]
        return (
            any(outcome.status == "failed" for outcome in outcomes)
            or any(test["result"] == "failed" for test in self.tests.all("test"))
            or any(self.wrong_work(name, OURS) for name in ours)
        )

    def workload(self, name: str) -> Workload:
        return workload_for(name, self.shape)

    def run(self, name: str, side: str) -> Outcome:
        return self.runs.get((name, side), Outcome())

    def wrong_work(self, name: str, side: str) -> str:
        """How the side's steps differ from the workload. It is empty if they do not."""
        for index, step in enumerate(self.run(name, side).all("step")):
            for count, expected in self.workload(name).work(index).items():
                if step[count] != expected:
                    return f"step {index + 1} has {count}={step[count]}, not {expected}"
            if not 0 < step["grad_norm"] < math.inf:
                return f"step {index + 1} has grad_norm={step['grad_norm']}"
        return ""

    def timed_steps(self, name: str, side: str) -> list[dict[str, Any]]:
        """The steps after the warm-up. There are none if the side failed in a step, or did other work."""
        run = self.run(name, side)
        steps = run.all("step")
        if (run.status == "failed" and len(steps) < self.plan.steps) or self.wrong_work(name, side):
            return []
        return steps[self.plan.warmup_steps :]

    def ratio(self, name: str, side: str) -> float | None:
        """The side's median step time over ours, on the steps that both finished."""
        pairs = list(zip(self.timed_steps(name, side), self.timed_steps(name, OURS), strict=False))
        if not pairs:
            return None
        return median(theirs["step_s"] for theirs, _ in pairs) / median(ours["step_s"] for _, ours in pairs)
