"""Times sync and async training with a slow environment, the weight sync, and the learner's rate by collectors."""

import argparse
import os
import random
import tempfile
import time
from statistics import fmean, median

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from ding_llm import middleware as mw
from ding_llm.cluster.connection import ray_session
from ding_llm.config import load_config
from ding_llm.envs import RunningTotal
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

TURNS = 2


class Slow(RunningTotal):
    """Its rewards are noise, so that no row is skipped and each step trains for equally long."""

    def __init__(self, seconds):
        super().__init__(TURNS)
        self._seconds = seconds

    def step(self, action):
        time.sleep(self._seconds / TURNS)
        observation, _, *rest = super().step(action)
        return observation, random.Random().random(), *rest


def run(model, seconds, steps, warm_up, collectors=1, staleness=0, groups=8):
    """Each step's metrics. The last `staleness` steps are left out too, as nothing is collected during them."""
    rollout = {"prompts_per_step": groups, "samples_per_prompt": 4, "max_new_tokens": 4}
    roles = {"collectors": collectors, "max_staleness": staleness}
    cfg = load_config({"model.path": model, "rollout": rollout, "distributed": roles})
    policy, history = LLMPolicy(cfg), []
    buffer = mw.experience_buffer(cfg)

    def record(ctx):
        began = time.perf_counter()
        yield
        times = {"train_time": time.perf_counter() - began, "step_time": task.iteration_seconds}
        history.append(ctx.info_for_logging | times)

    with task.start(ctx=OnlineRLContext()):
        task.use(mw.problem_fetcher(cfg, range(10_000)))
        task.use(mw.rollout_collector(cfg, policy, lambda: Slow(seconds)))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(record)
        task.use(mw.trainer(cfg, policy))
        task.run(warm_up + steps + staleness)
    return {name: [step[name] for step in history[warm_up : warm_up + steps]] for name in history[0]}


def overlap(model, steps):
    os.environ["OMP_NUM_THREADS"] = "1"  # Each role has a core to itself, as it would have a GPU.
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    trial = run(model, 0, 3, 2)
    seconds = max(fmean(trial["train_time"]) - fmean(trial["rollout_time"]), 0)
    print(f"An episode sleeps for {seconds:.2f} s.\n{'seconds':<16}collect  train   step  weight sync")
    results = {"sync": run(model, seconds, steps, 2), "async": run(model, seconds, steps, 2, staleness=1)}
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(cores)
    results["sync, all cores"] = run(model, seconds, steps, 2)
    for name, series in results.items():
        collect, train, step = (fmean(series[f"{part}_time"]) for part in ("rollout", "train", "step"))
        print(f"{name:<16}{collect:7.2f}{train:7.2f}{step:7.2f}{median(series['collectors/weight_sync_time']):13.2f}")
    print(f"Async is {fmean(results['sync']['step_time']) / fmean(results['async']['step_time']):.2f}x as fast.\n")


def scaling(model, seconds):
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"num_hidden_layers": 2, "hidden_size": 36, "head_dim": 4, "intermediate_size": 64}
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, **sizes)).save_pretrained(folder)
        AutoTokenizer.from_pretrained(model).save_pretrained(folder)
        print(f"A 2-layer model, and episodes of {seconds:g} s.\ncollectors  episodes/s  learner waits")
        for count in (1, 2, 4, 8):
            series = run(folder, seconds, 4 * count, 3 * count, count, staleness=8, groups=2)
            total = sum(series["step_time"])
            print(
                f"{count:10}{sum(series['samples']) / total:12.1f}{sum(series['collectors/wait_time']) / total:15.0%}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6, help="timed steps of sync and async")
    parser.add_argument("--seconds", type=float, default=3, help="an episode's sleep, with several collectors")
    args = parser.parse_args()
    with ray_session():
        overlap(args.model, args.steps)
        scaling(args.model, args.seconds)


if __name__ == "__main__":
    main()
