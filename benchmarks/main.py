"""Times ding_llm beside TRL and vLLM, and prints the tables of docs/reference/benchmarks.md."""

import argparse
import os
import sys
from pathlib import Path

import learning
import tables
import torch
from gpu import bench as gpu_bench
from gpu import workloads as gpu_workloads

WORKLOADS = {
    "chat": tables.grpo,
    "fewshot": tables.grpo,
    "sampling": tables.sampling,
    "sft": tables.offline,
    "dpo": tables.offline,
    "scaling": tables.scaling,
    "hybrid": tables.hybrid,
    "learning": learning.compare,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python of an environment with TRL")
    parser.add_argument("--vllm-python", required=True, help="the Python of an environment with vLLM, TRL and ding_llm")
    parser.add_argument(
        "--workload",
        choices=[*WORKLOADS, *gpu_workloads.WORKLOADS],
        action="append",
        help="may be repeated; by default the GPU's if there is one and --device is not given, else all the others",
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default cpu, but any GPU for its workloads")
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch", help="vllm: on both sides")
    parser.add_argument("--data", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after the warm-up")
    parser.add_argument("--peer-microbatch", type=int, help="TRL's rows in a pass; by default, the workload's own")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for `learning`")
    parser.add_argument("--learning-steps", type=int, default=20)
    parser.add_argument(
        "--plot", type=Path, default=Path("runs/learning.png"), help="where `learning` draws its curves"
    )
    parser.add_argument("--alone", action="store_true", help="leave TRL and vLLM out")
    on_gpu = parser.add_argument_group("for the GPU workloads")
    on_gpu.add_argument("--shape", choices=gpu_workloads.SHAPES, help="the model's; by default, by the device")
    on_gpu.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a config key for our side")
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use otherwise.
    default = gpu_workloads.WORKLOADS if args.device is None and torch.cuda.is_available() else WORKLOADS
    names = args.workload or list(default)
    gpu_names = [name for name in gpu_workloads.WORKLOADS if name in names]
    ran_well = gpu_bench.compare(gpu_names, args) if gpu_names else True
    args.device = args.device or "cpu"
    for name in names:
        if name in WORKLOADS:
            print(f"\n## {name}\n\n{WORKLOADS[name](name, args)}", flush=True)
    if not ran_well:
        sys.exit("Our side of a GPU workload failed.")


if __name__ == "__main__":
    main()
