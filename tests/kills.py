"""Kills runs at seeded random moments, resumes them, and compares them with a run that was left alone."""

import multiprocessing
import os
import random
import sys
import time
from collections import Counter

import tiny
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ding_llm.cli import main
from ding_llm.storage import load_state

REWARD = "def mixed(completions, **kwargs):\n    return [sum(each.encode()) % 3 / 2 for each in completions]\n"
_ONLINE = "data.path=../problems.jsonl reward=../mine.py:mixed eval.path=../problems.jsonl eval.samples_per_prompt=1"
SCENARIOS = {
    "grpo_kl_replay_curriculum": f"""{_ONLINE} algorithm.kl_coef=0.05 train.schedule=cosine train.groups_per_batch=3
        buffer.replay.enable=true buffer.replay.priority_fn=decay_limit_randomization
        buffer.replay.priority_fn_args={{"sigma":1.0}}
        data.selector=difficulty_based data.feature_keys=[weak,strong]""",
    "ppo": f"""{_ONLINE} algorithm.name=ppo train.minibatches=2
        algorithm.kl_penalty_coef=0.1 algorithm.kl_penalty_target=0.01""",
    "lora": f"""{_ONLINE} lora.rank=2 algorithm.kl_coef=0.05 buffer.storage_type=sql buffer.replay.enable=true
        train.groups_per_batch=3 buffer.input_save_path=run/input.jsonl""",
    "sft": "algorithm.name=sft data.path=../examples.jsonl eval.path=../examples.jsonl train.rows_per_batch=3",
    "dpo": "algorithm.name=dpo data.path=../pairs.jsonl eval.path=../pairs.jsonl train.rows_per_batch=3",
    "multi_turn": "env=../mine.py:Dice eval.seeds=2 eval.samples_per_prompt=1 rollout.repeatable=true",
}
ENV = """
import gymnasium

class Dice(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.turns = 0
        return str(self.np_random.integers(6)), {}

    def step(self, action):
        self.turns += 1
        return str(self.np_random.integers(6)), sum(action.encode()) % 3, self.turns == 3, False, {}
"""
_COMMON = """model.device=cpu out=run resume=true train.steps=8 train.lr=3e-3 eval.every=3 eval.max_problems=2
    checkpoint.every=2 checkpoint.keep=1"""
_SAMPLING = "rollout.prompts_per_step=2 rollout.samples_per_prompt=3 rollout.max_new_tokens=4"
# Each run is a fork of a process that has imported everything, which saves seconds. A process has only one such
# server, so all tests share this list. The server does not get `sys.path`, so it cannot import the tests' own modules.
forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    [
        "ding_llm.cli.training",
        "ding_llm.recipes",
        "pytest",
        "peft",
        "peft.tuners.lora.bnb",
        "ditk.logging",
        "transformers.trainer_callback",
        "torch.utils.tensorboard",
        "tensorboard.backend.event_processing.event_accumulator",
        "transformers.models.llama.modeling_llama",
    ]
)


def write_inputs(folder):
    rows = [each | {"weak": at % 3 / 4, "strong": 0.9} for at, each in enumerate(tiny.rows(7))]
    tiny.write_jsonl(folder / "problems.jsonl", rows)
    texts = [
        {"prompt": each["prompt"], "good": "ab" * (1 + at % 3), "bad": "h" * (1 + at)} for at, each in enumerate(rows)
    ]
    tiny.write_jsonl(
        folder / "examples.jsonl", [{"prompt": each["prompt"], "completion": each["good"]} for each in texts]
    )
    pairs = [{"prompt": each["prompt"], "chosen": each["good"], "rejected": each["bad"]} for each in texts]
    tiny.write_jsonl(folder / "pairs.jsonl", pairs)
    (folder / "mine.py").write_text(REWARD + ENV)


def arguments(scenario, model):
    sampling = "" if scenario in ("sft", "dpo") else _SAMPLING
    return f"train model.path={model} {_COMMON} {sampling} {SCENARIOS[scenario]}".split()


def _train(folder, words, began):
    os.chdir(folder)
    torch.set_num_threads(1)
    with open("log", "a") as log:
        os.dup2(log.fileno(), 2)
    began.set()
    sys.exit(main(words))


def start(folder, words):
    folder.mkdir(exist_ok=True)
    process = forks.Process(target=_train, args=(folder, words, began := forks.Event()))
    process.start()
    assert began.wait(300)
    return process


def finish(process, folder, status=0):
    process.join(300)
    process.kill()
    assert process.exitcode == status, (folder / "log").read_text()


def outcome(run):
    """All that a run leaves, timings aside."""
    logs = {each.name: tiny.read_jsonl(each) for each in run.glob("*.jsonl")}
    logs["metrics.jsonl"] = [{k: v for k, v in each.items() if "time" not in k} for each in logs["metrics.jsonl"]]
    events = EventAccumulator(str(run / "tensorboard"), purge_orphaned_data=False).Reload()
    curves = {
        tag: [(each.step, each.value) for each in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
        if "time" not in tag
    }
    weights = {
        str(each.relative_to(run)): load_file(each)
        for each in [*run.glob("model/*.safetensors"), *run.glob("checkpoints/eval/*.safetensors")]
    }
    return logs | {"curves": curves, "weights": _exact(weights), "final": _exact(load_state(run / "checkpoints/final"))}


def _exact(state):
    if isinstance(state, dict):
        return {key: _exact(each) for key, each in state.items()}
    return state.numpy().tobytes() if torch.is_tensor(state) else state


def _is_saving(run):
    return any(run.glob("checkpoints/.[if]*.partial")) or any(run.glob(".model.partial"))


def check(scenario, model, folder, kills, seed=0):
    """Makes `kills` kills, at most 3 to a run, and every other one aimed at a save. Returns where they fell."""
    write_inputs(folder)
    words, rng, counts = arguments(scenario, model), random.Random(f"{scenario} {seed}"), Counter()
    process, began = start(folder / "unbroken", words), time.monotonic()
    finish(process, folder / "unbroken")
    seconds, expected = time.monotonic() - began, outcome(folder / "unbroken/run")
    assert len(expected["metrics.jsonl"]) == 8 and all(each["grad_norm"] for each in expected["metrics.jsonl"][1:3])
    while counts["kills"] < kills:
        counts["runs"] += 1
        here, left = folder / f"killed{counts['runs']}", 1.0
        for _ in range(min(3, kills - counts["kills"])):
            process, share = start(here, words), rng.uniform(0, left)
            process.join(share * seconds)
            left = max(left - share, 0.3)
            while not counts["kills"] % 2 and process.is_alive() and not _is_saving(here / "run"):
                time.sleep(0.0002)
            process.kill()
            process.join()
            if process.exitcode == 0:
                seconds *= 0.7  # The first run was a slow one.
                break
            finish(process, here, -9)
            counts.update(kills=1, mid_save=_is_saving(here / "run"))
        finish(start(here, words), here)
        for name, found in outcome(here / "run").items():
            assert found == expected[name], f"{name} differs in {here}:\n{(here / 'log').read_text()}"
    return counts
