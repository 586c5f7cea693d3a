"""Sweeps two losses and a control that cannot learn over 3 seeds, and says which is better. Takes key=value settings.

It takes about 10 minutes on 2 cores, and 8 GB of disk. After a stop, the same command goes on.
"""

import json
import shutil
import sys
from pathlib import Path

from ding_llm.config import load_config
from ding_llm.demo import SETTINGS, make_problems
from ding_llm.runs import compare
from ding_llm.sweep import sweep

CONFIG = SETTINGS | {"train": {"steps": 8, "lr": 1e-5}, "eval.every": 4, "eval.greedy": False, "out": "runs/sweep"}
VARIANTS = [{"algorithm.loss": ["ppo", "gspo"]}, {"algorithm.loss": "ppo", "train.lr": 0}]


def main(cfg):
    out = Path(cfg.out).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    files = {"data.path": out / "arithmetic_problems.jsonl", "eval.path": out / "arithmetic_held_out.jsonl"}
    for file, rows in zip(files.values(), make_problems(), strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))

    # One call could take all three seeds. Between calls, the weights can go, as a comparison needs only the logs.
    for seed in range(cfg.seed, cfg.seed + 3):
        result = sweep(cfg.replace(files), {"seed": seed}, variants=VARIANTS)
        if result.failed:
            sys.exit("A run has failed. The lines above name its log.")
        for run in result.finished:
            shutil.rmtree(run / "checkpoints", ignore_errors=True)
            shutil.rmtree(run / "model", ignore_errors=True)

    comparison = compare(out)
    print(comparison)
    comparison.save_plot(out / "curves.png")
    print(f"\nThe curves are in {out / 'curves.png'}.")


if __name__ == "__main__":
    main(load_config(CONFIG, sys.argv[1:]))
