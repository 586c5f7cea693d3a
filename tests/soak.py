"""The long checks: many kills of each kind of run, and that memory and step time stay flat. Run by `make soak`."""

import argparse
import tempfile
from collections import Counter
from contextlib import chdir, redirect_stderr
from pathlib import Path
from statistics import median

import kills
import psutil
import tiny
import torch

from ding_llm import recipes
from ding_llm.config import load_config
from ding_llm.framework import task


def kill_many(model, folder, count, seed):
    total, names = Counter(), list(kills.SCENARIOS)
    for at, name in enumerate(names):
        (folder / name).mkdir()
        counts = kills.check(name, model, folder / name, len(range(at, count, len(names))), seed)
        total += counts
        print(
            f"{name:<28}{counts['kills']:3} kills, {counts['mid_save']:3} mid-save, {counts['runs']:3} runs", flush=True
        )
    print(f"{total['kills']} kills, {total['mid_save']} of them mid-save. All {total['runs']} runs are bit-identical.")


def stay_flat(model, folder, steps):
    """With replay, a curriculum, evaluations and checkpoints. The learning rate is so low that the work stays alike."""
    kills.write_inputs(folder)
    (folder / "flat").mkdir()
    more = f"train.steps={steps} train.lr=1e-7 buffer.capacity_groups=100 eval.every=50 checkpoint.every=50"
    cfg, memory, renew = (
        load_config(None, kills.arguments("grpo_kl_replay_curriculum", model)[1:] + more.split()),
        [],
        task.renew,
    )
    task.renew = lambda: (memory.append(psutil.Process().memory_info().rss / 1e6), renew())
    with chdir(folder / "flat"), open("log", "w") as log, redirect_stderr(log):
        recipes.train(cfg)
        times = [1000 * each["step_time"] for each in tiny.read_jsonl("run/metrics.jsonl")]
    tenth, growth = steps // 10, []
    for name, series in (("step time (ms)", times), ("memory (MB)", memory)):
        tenths = [median(series[at : at + tenth]) for at in range(0, steps, tenth)]
        print(f"{name:<16}{' '.join(f'{each:.1f}' for each in tenths)}; last / first: {tenths[-1] / tenths[0]:.3f}")
        growth.append(tenths[-1] / tenths[0])
    assert max(growth) <= 1.1, "The run grew by over 10%."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        model = tiny.save_model(Path(scratch, "model"))
        if args.kills:
            kill_many(model, Path(scratch), args.kills, args.seed)
        if args.steps:
            stay_flat(model, Path(scratch), args.steps)
