"""A child process that describes the device, and measures its matmul peak and its memory bandwidth."""

import os
import platform
import subprocess
import time
from collections.abc import Callable
from typing import Any

import torch

from .events import Events, run_job, versions

_PACKAGES = ("ding-llm", "torch", "triton", "transformers", "peft", "bitsandbytes", "numpy")


def main(job: dict[str, Any], events: Events) -> None:
    software = {"Python": platform.python_version(), **versions(*_PACKAGES), "CUDA": torch.version.cuda or "none"}
    events.write("versions", **software, driver=_driver_version())
    device = job["device"] or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = "float32"
    name, memory_bytes = f"{platform.machine()} CPU", 0
    if device == "cuda":
        gpu = torch.cuda.get_device_properties(0)
        name, memory_bytes = f"{gpu.name} (sm_{gpu.major}{gpu.minor})", torch.cuda.mem_get_info()[0]
        if torch.cuda.is_bf16_supported(including_emulation=False):
            dtype = "bfloat16"
    events.write(
        "device",
        device=device,
        name=name,
        free_bytes=memory_bytes,
        cores=len(os.sched_getaffinity(0)),
        dtype=dtype,
        flops_per_s=_matmul_peak(device, getattr(torch, dtype)),
        bytes_per_s=_bandwidth(device),
    )


def _matmul_peak(device: str, dtype: torch.dtype) -> float:
    rates = []
    for size in (4096, 8192) if device == "cuda" else (512,):
        left, right, product = torch.randn(3, size, size, device=device, dtype=dtype)
        rates.append(2 * size**3 / _best_seconds(device, torch.mm, left, right.T, out=product))
    return max(rates)


def _bandwidth(device: str) -> float:
    """The better of a copy and a read, of far more than the caches hold."""
    source = torch.ones(2**28 if device == "cuda" else 2**24, device=device)
    copying = _best_seconds(device, torch.empty_like(source).copy_, source)
    reading = _best_seconds(device, source.sum)
    return max(2 * source.nbytes / copying, source.nbytes / reading)


def _best_seconds(device: str, operation: Callable[..., Any], *args: Any, **kwargs: Any) -> float:
    """The time of one call, in the best of several rounds."""
    synchronize = torch.get_device_module(device).synchronize
    calls = 10
    rounds = []
    for _ in range(5):
        synchronize()
        started = time.perf_counter()
        for _ in range(calls):
            operation(*args, **kwargs)
        synchronize()
        rounds.append((time.perf_counter() - started) / calls)
    return min(rounds)


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.split("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "none"


if __name__ == "__main__":
    run_job(main)
