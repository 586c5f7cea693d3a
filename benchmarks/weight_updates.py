"""Counts the bytes that one weight update moves, and the memory that it adds: `python -m benchmarks.weight_updates`.

It runs on the CPUs of one Linux machine, and all figures are the kernel's. Engines are made to hold bf16, as on a GPU.
"""

import argparse
import ctypes
import os
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import psutil
import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from ding_llm.cluster.connection import ray_session
from ding_llm.config import load_config
from ding_llm.distributed.pool import WorkerPool
from ding_llm.framework import Role
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import engines

from .gpu.random_model import make_config, make_tokenizer
from .gpu.workloads import Shape

MB = 1e6
M_MMAP_THRESHOLD, MMAP_FROM = -3, 65536
ROLES = ("learner", "rank", "collector", "vLLM")
HEADER = (
    *("model", "layer", "engine", "ranks"),
    *("to each collector", "on to its vLLM", "to rank 0"),
    *(f"peak: {role}" for role in ROLES),
    "object store",
)


class Idle:
    """The collectors get no jobs."""

    def load_reward_models(self):
        pass

    def close(self):
        pass


def processes_by_role():
    found = defaultdict(list, learner=[os.getpid()])
    for process in psutil.Process().children(recursive=True):
        title = " ".join(process.cmdline())
        if title.startswith("ray::Rank"):
            found["rank"].append(process.pid)
        elif title.startswith("ray::Worker"):
            found["collector"].append(process.pid)
            found["vLLM"] += [child.pid for child in process.children() if child.exe() == process.exe()]
    return found


def tcp_bytes():
    """What each process has received and sent, over the sockets that it has open."""
    received, sent = defaultdict(int), defaultdict(int)
    for line in subprocess.check_output(["ss", "-tinpHO"], text=True).splitlines():
        fields = {name: int(value) for name, value in re.findall(r"(pid|bytes_received|bytes_sent)[=:](\d+)", line)}
        received[fields.get("pid")] += fields.get("bytes_received", 0)
        sent[fields.get("pid")] += fields.get("bytes_sent", 0)
    return received, sent


def status(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def counters(pids):
    """For each process, the bytes that it has received by TCP, and those that it has written to files."""
    received, sent = tcp_bytes()
    return {pid: (received[pid], psutil.Process(pid).io_counters().write_chars - sent[pid]) for pid in pids}


def measure(pool, policy):
    """The figures of one update in bytes, each that of the role's process with the most."""
    pool.publish_weights(policy)  # The first connects the processes, and checks vLLM.
    roles = processes_by_role()
    pids = [pid for group in roles.values() for pid in group]
    before = counters(pids)
    resident = {}
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak begins anew.
        resident[pid] = status(pid, "VmRSS")
    pool.publish_weights(policy)
    peaks = {pid: max(status(pid, "VmHWM") - resident[pid], 0) for pid in pids}
    after = counters(pids)

    def moved(role, kind):
        return max(max(after[pid][kind] - before[pid][kind], 0) for pid in roles[role])

    return [
        moved("collector", 0),
        moved("collector", 1) if roles["vLLM"] else None,
        moved("learner", 0),
        *(max((peaks[pid] for pid in roles[role]), default=None) for role in ROLES),
        # A page of the store stays mapped in a process that has ever used it.
        max(status(pid, "RssShmem") for pid in pids if pid not in roles["vLLM"]),
    ]


def rows_for(shape, folder, args):
    AutoModelForCausalLM.from_config(make_config(shape), dtype=torch.bfloat16).save_pretrained(folder)
    make_tokenizer(shape).save_pretrained(folder)
    sizes = [2 * shape.parameters, 2 * shape.layer_weights / shape.layers]
    base = {"model.path": folder, "model.device": "cpu", "distributed.collectors": args.collectors}
    learners = {ranks: LLMPolicy({**base, "distributed.learners": ranks}) for ranks in (1, args.ranks)}
    for engine in args.engines:
        vllm = {"vllm.args": {"dtype": "bfloat16"}, "vllm.kv_cache_gb": 0.05, "vllm.max_context_tokens": 256}
        cfg = load_config({**base, "rollout.engine": engine, **(vllm if engine == "vllm" else {})})
        with mock.patch.object(engines, "pick_compute_dtype", return_value=torch.bfloat16):
            pool = WorkerPool(cfg, LLMPolicy(cfg), Role.COLLECTOR, args.collectors, Idle())
        try:
            for ranks, policy in learners.items():
                figures = measure(pool, policy)
                if ranks == 1:
                    figures[HEADER.index("peak: rank") - 4] = None  # They are another policy's.
                yield [*map(in_mb, sizes), engine, ranks, *map(in_mb, figures)]
        finally:
            pool.close()
    for policy in learners.values():
        policy.close()


def in_mb(size):
    return "" if size is None else f"{size / MB:.1f}"


def print_row(cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32], help="of each model")
    parser.add_argument("--hidden", type=int, default=512)
    parser.add_argument("--engines", nargs="+", choices=["torch", "vllm"], default=["torch", "vllm"])
    parser.add_argument("--collectors", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    # All processes return what they free at once. Otherwise, the peaks would show the holes in their heaps.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(MMAP_FROM)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, MMAP_FROM)
    disable_progress_bar()
    print("All in MB. The model and its layer are in bf16.\n")
    print_row(HEADER)
    print_row(["---"] * len(HEADER))
    with ray_session():
        for layers in args.layers:
            heads = args.hidden // 64
            shape = Shape(args.hidden, 4 * args.hidden, layers, heads, heads, vocab=4096, tied=False)
            with tempfile.TemporaryDirectory() as folder:
                for row in rows_for(shape, folder, args):
                    print_row(row)


if __name__ == "__main__":
    main()
