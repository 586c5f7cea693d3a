"""Measures how far each rank's memory rises at load, save and resume, against its shard and two layers. Linux, CPU.

A rise is the peak of a process's resident memory in a phase, mapped files included, above what it held before the
phase. The shard is the rank's share of the weights, and on resuming also of AdamW's moments. The embedding counts as
any other weight: the bound has its share, and no room for the whole of it. Yet it is whole while the fast paths are
tried and while rank 0 saves it, so a model whose embedding is over half a shard misses the bound. A tiny model goes
through all phases first, so that imports do not count. At the end, one process makes the same steps.

It takes about 12 GB, most of that for the training steps, or 9 GB with --no-training.
"""

import argparse
import gc
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ding_llm.config import load_config
from ding_llm.data import Experience, collate
from ding_llm.model.architecture import skeleton
from ding_llm.model.layers import decoder_layers
from ding_llm.model.tensor_files import TensorFiles
from ding_llm.policies import LLMPolicy
from ding_llm.storage import load_state, save_state

MB = 1e6
COMPARED = ("entropy", "grad_norm")


class Phase(NamedTuple):
    rises: list[int]
    """In bytes, with rank 0 first."""
    bound: float


def status_bytes(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


@contextmanager
def rises_of_ranks(running: LLMPolicy) -> Iterator[list[int]]:
    """Gives the list that gets each rank's rise in the block. `running` is any policy on those ranks."""
    # Garbage, and what the allocator has kept, would hide a rise.
    gc.collect()
    running.models.free_memory()
    own = psutil.Process()
    pids = [own.pid, *(child.pid for child in own.children(recursive=True) if child.name().startswith("ray::Rank"))]
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    before = [status_bytes(pid, "VmRSS") for pid in pids]
    rises: list[int] = []
    yield rises
    rises += [status_bytes(pid, "VmHWM") - start for pid, start in zip(pids, before, strict=True)]


def make_policy(model: str, ranks: int, folder: Path) -> LLMPolicy:
    settings = {"model.path": model, "model.device": "cpu", "distributed.learners": ranks, "out": str(folder)}
    return LLMPolicy(load_config(settings | {"train.lr": 1e-5, "train.tokens_per_microbatch": 8}))


def train(policy: LLMPolicy, step: int) -> dict:
    """One step on four short rows."""
    rng, mask = np.random.default_rng(step), np.arange(8) >= 4
    rows = [
        Experience(rng.integers(3, 30, 8), mask, group=group, reward=0.0, advantages=mask * rng.normal())
        for group in range(4)
    ]
    return policy.forward(collate(rows))


def bound(model: str, ranks: int, bytes_per_parameter: int) -> float:
    """A rank's shard, and two layers in fp32."""
    module = skeleton(AutoConfig.from_pretrained(model))
    layer = max(sum(weight.numel() for weight in layer.parameters()) for layer in decoder_layers(module))
    return bytes_per_parameter * module.num_parameters() / ranks + 2 * 4 * layer


def measure_run(model: str, running: LLMPolicy, folder: Path, trains: bool = True) -> dict[str, Phase]:
    """The phases of a run of one step on the ranks of `running`."""
    ranks = running.cfg.distributed.learners
    phases = {}

    @contextmanager
    def phase(name: str) -> Iterator[None]:
        with rises_of_ranks(running) as rises:
            yield
        phases[name] = Phase(rises, bound(model, ranks, 4))

    policy = make_policy(model, ranks, folder)
    policy.models.check()  # Reads the tokenizer.
    with phase("load"):
        policy.state_dict()
    if trains:
        train(policy, 0)
    else:
        policy.models.optimizer.step(0.0)
    with phase("save a checkpoint"):
        save_state(policy.state_dict(), folder / "checkpoint")
    with phase("save the model"):
        policy.save_model(folder / "model")
    with phase("close"):
        policy.close()
    return phases


def measure_resume(model: str, running: LLMPolicy, folder: Path) -> tuple[Phase, LLMPolicy]:
    """Loading and resuming from the checkpoint of `measure_run`, and the policy that has done so."""
    ranks = running.cfg.distributed.learners
    policy = make_policy(model, ranks, folder)
    policy.models.check()
    with rises_of_ranks(running) as rises:
        policy.load_state_dict(load_state(folder / "checkpoint", lazy=True))
    return Phase(rises, bound(model, ranks, 12)), policy


def start_ranks(tiny: str, ranks: int, folder: Path) -> LLMPolicy:
    """New ranks, which have been through all phases with a tiny model. They stay while this policy is open."""
    running = make_policy(tiny, ranks, folder)
    running.state_dict()
    measure_run(tiny, running, folder)
    measure_resume(tiny, running, folder)[1].close()
    return running


def save_tiny_model(like: str, folder: Path) -> str:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.from_pretrained(like, num_hidden_layers=1, head_dim=16, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(like).save_pretrained(folder)
    return str(folder)


def largest_difference(first: Path, second: Path) -> float:
    ours, theirs = TensorFiles(first), TensorFiles(second)
    assert ours.shapes == theirs.shapes
    return max((ours.read(name) - theirs.read(name)).abs().max().item() for name in ours.shapes)


def compare_with_one_process(model: str, resumed: LLMPolicy, folder: Path) -> bool:
    """Prints the results of both, and returns whether they are equal to rounding."""
    sharded = train(resumed, 1)
    resumed.close()
    alone = make_policy(model, 1, folder)
    train(alone, 0)
    alone.save_model(folder / "alone")
    single = train(alone, 1)
    for name in COMPARED:
        print(f"{name} of step 2: {sharded[name]:.6f} on resumed ranks, {single[name]:.6f} in one process")
    difference = largest_difference(folder / "ranks/model", folder / "alone")
    print(f"The models of step 1 differ by at most {difference:.1e}. A step moves a weight by up to 1e-05.")
    return all(math.isclose(sharded[name], single[name], rel_tol=1e-3) for name in COMPARED)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--no-training", action="store_true", help="make the moments from a gradient of zero")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tiny = save_tiny_model(args.model, folder / "tiny")
        running = start_ranks(tiny, args.ranks, folder / "warm-up")
        phases = measure_run(args.model, running, folder / "ranks", trains=not args.no_training)
        running.close()
        running = start_ranks(tiny, args.ranks, folder / "warm-up")  # What the old ones free late would hide a rise.
        phases["load and resume"], resumed = measure_resume(args.model, running, folder / "ranks")

        print("| phase | bound, MB |", *(f"rank {rank} |" for rank in range(args.ranks)))
        print("|---" * (args.ranks + 2) + "|")
        for name, (rises, most) in phases.items():
            print(f"| {name} | {most / MB:.0f} |", *(f"{rise / MB:.0f} |" for rise in rises), flush=True)
        agrees = args.no_training or compare_with_one_process(args.model, resumed, folder)
    return int(not agrees or any(max(rises) > most for rises, most in phases.values()))


if __name__ == "__main__":
    sys.exit(main())
