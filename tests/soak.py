"""The long checks: many kills of each kind of run, and that memory and step time stay flat. Run by `make soak`."""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import chdir, redirect_stderr
from pathlib import Path
from statistics import median

import kills
import psutil
import tiny
import torch
from transformers import AutoModelForCausalLM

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
    cfg = load_config(None, kills.arguments("grpo_kl_replay_curriculum", model)[1:] + more.split())
    memory, yardsticks, renew = [], [], task.renew
    twin, tokens = AutoModelForCausalLM.from_pretrained(model), torch.arange(30).view(2, 15)

    def between_steps():
        """A shared machine's speed drifts by more than 10%, so fixed work of the same kind is timed too."""
        began = time.perf_counter()
        for _ in range(2):
            twin(tokens, labels=tokens).loss.backward()
        yardsticks.append(time.perf_counter() - began)
        memory.append(psutil.Process().memory_info().rss / 1e6)
        return renew()

    task.renew = between_steps
    with chdir(folder / "flat"), open("log", "w") as log, redirect_stderr(log):
        recipes.train(cfg)
        times = [each["step_time"] for each in tiny.read_jsonl("run/metrics.jsonl")]
    series = {
        "step time (ms)": [1000 * each for each in times],
        "step / yardstick": [step / fixed for step, fixed in zip(times, yardsticks, strict=False)],
        "memory (MB)": memory,
    }
    tenth, spreads = steps // 10, []
    for name, values in series.items():
        tenths = [median(values[at : at + tenth]) for at in range(0, steps, tenth)]
        spreads.append(max(abs(each / tenths[0] - 1) for each in tenths))
        print(f"{name:<18}{' '.join(f'{each:.4g}' for each in tenths)}; within {spreads[-1]:.1%} of the first")
    assert max(spreads[1:]) <= 0.1, "The run did not stay within 10%."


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
