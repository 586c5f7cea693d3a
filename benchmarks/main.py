"""Times ding_llm beside TRL and vLLM, and prints the tables of docs/speed.md."""

import argparse
import os
from pathlib import Path

import learning
import tables

WORKLOADS = {
    "chat": tables.grpo,
    "fewshot": tables.grpo,
    "sampling": tables.sampling,
    "sft": tables.offline,
    "dpo": tables.offline,
    "scaling": tables.scaling,
    "learning": learning.compare,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", required=True, help="the Python of an environment with TRL")
    parser.add_argument("--vllm-python", required=True, help="the Python of an environment with vLLM, TRL and ding_llm")
    parser.add_argument("--workload", choices=WORKLOADS, action="append", help="may be repeated; by default, all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--engine", choices=["torch", "vllm"], default="torch", help="vllm: on both sides")
    parser.add_argument("--data", type=Path, help="GSM8K's test.jsonl")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--peer-microbatch", type=int, help="TRL's rows in a pass; by default, the best found on a CPU")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for `learning`")
    parser.add_argument("--learning-steps", type=int, default=20)
    parser.add_argument(
        "--plot", type=Path, default=Path("runs/learning.png"), help="where `learning` draws its curves"
    )
    parser.add_argument("--alone", action="store_true", help="leave TRL and vLLM out")
    args = parser.parse_args()

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports its use otherwise.
    for name in args.workload or WORKLOADS:
        print(f"\n## {name}\n\n{WORKLOADS[name](name, args)}", flush=True)


if __name__ == "__main__":
    main()
