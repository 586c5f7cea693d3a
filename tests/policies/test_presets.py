"""Every preset runs from the command line and improves its objective."""

from pathlib import Path
from statistics import fmean

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.policies import LLMPolicy
from ding_llm.policies.presets import PRESETS, build_loss

DISTILLING = ["on_policy_distill", "jsd"]
OFFLINE = ["sft", "cpt", "dpo"]
ONLINE = [preset for preset in PRESETS if preset not in DISTILLING + OFFLINE]
# The others differ from these only in formulas, which test_algorithms.py compares with reference values.
DISTINCT = ["grpo", "dr_grpo", "dapo", "gspo", "raft", "mix", "mix_chord", "gigpo", "ppo", "remax", "clipv"]


@pytest.fixture
def train(model_dir):
    def run(name, *settings, rows=None):
        tiny.write_jsonl("data.jsonl", rows or [{"prompt": record["prompt"]} for record in tiny.rows()])
        sizes = ["rollout.prompts_per_step=2", "rollout.max_new_tokens=6", "train.steps=12", "train.lr=1e-2"]
        common = [f"model.path={model_dir()}", "model.device=cpu", "data.path=data.jsonl", "out=run", *sizes]
        assert main(["train", f"algorithm.name={name}", *common, *settings]) == 0
        return tiny.read_jsonl("run/metrics.jsonl")

    return run


def assert_reward_rises(history):
    rewards = [metrics.get("raw_reward", metrics["reward"]) for metrics in history]
    assert rewards[0] < 0.1 and fmean(rewards[-3:]) > 0.4


@pytest.mark.parametrize("name", tiny.extended_but(ONLINE, DISTINCT))
def test_reward_rises(name, train):
    # The expert writes no "a", so the reward can only come from the rollouts.
    expert = tiny.write_jsonl("expert.jsonl", [{"prompt": "hh", "response": "bc"}])
    extra = [f"data.expert_path={expert}"] if "mix" in name else []
    if name == "dapo":  # Its full length penalty would outweigh a reward that needs long replies.
        extra = ["algorithm.overlong_penalty=0.1"]
    history = train(name, "reward=tiny:share_of_a", "train.steps=16", *extra)
    assert_reward_rises(history)
    assert not any(
        metrics.get("nonfinite_steps") or (metrics["logprob_gap"] or 0) > 1e-4 or "kl" in metrics for metrics in history
    )
    if "mix" in name:
        (loss,) = (key for key in history[0] if key.startswith("expert/"))
        assert history[0]["expert_rows"] == 16 and history[0][loss] > 0
        assert name == "mix_chord" or history[-1][loss] < history[0][loss] / 2


@pytest.mark.parametrize("name", DISTILLING)
def test_student_nears_the_teacher_without_any_reward(name, train, model_dir):
    teacher = model_dir(seed=1, initializer_range=0.3, num_hidden_layers=1)
    history = train(name, f"algorithm.teacher_path={teacher}", "train.steps=40", "train.lr=5e-3")
    tokens = torch.tensor([[1, 4, *tiny.ids(record["prompt"]), 2, 5] for record in tiny.rows()])
    target, before, after = (
        AutoModelForCausalLM.from_pretrained(path)(tokens).logits[:, -1].log_softmax(-1)
        for path in (teacher, model_dir(), "run/model")
    )
    before, after = ((logprobs.exp() * (logprobs - target)).sum(-1).mean() for logprobs in (before, after))
    assert after < before / 2 and history[0]["reward"] is None and history[0]["kl/mean"] > 0


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("sft", lambda prompt: {"prompt": prompt, "completion": "abc"}),
        ("cpt", lambda prompt: {"text": f"{prompt}abcabc"}),
        ("dpo", lambda prompt: {"prompt": prompt, "chosen": "abc", "rejected": "hg"}),
    ],
)
def test_held_out_loss_falls(name, row, train):
    rows = [row(record["prompt"]) for record in tiny.rows(12)]
    tiny.write_jsonl("held.jsonl", rows[8:])
    history = train(name, "eval.path=held.jsonl", "train.rows_per_batch=4", rows=rows[:8])
    before, after = tiny.read_jsonl("run/evals.jsonl")
    assert after["loss"] < before["loss"] / 2 and len(history) == 12 and history[-1]["epoch"] == 6
    assert name != "dpo" or (before["loss"] == pytest.approx(0.693147), after["accuracy_mean"]) == (True, 1)
    assert Path("run/model/model.safetensors").exists()


def test_several_updates_per_rollout_clip_and_count(train):
    history = train("grpo", "reward=tiny:share_of_a", "train.epochs_per_batch=2", "train.minibatches=2")
    assert_reward_rises(history)
    assert [metrics["train_iter"] for metrics in history[:2]] == [4, 8]
    assert max(metrics["pg_clipfrac"] for metrics in history) > 0
    assert max(metrics["logprob_gap"] for metrics in history) < 1e-4


def test_own_loss_and_advantage_from_a_file(train):
    Path("mine.py").write_text(
        "from ding_llm.policies.losses import masked_mean\n"
        "def loss(logprob, advantages, action_mask, scale: float):\n"
        "    return -masked_mean(advantages * logprob, action_mask), {'scale': scale}\n"
        "def centred(experiences):\n"
        "    mean = sum(row.reward for row in experiences) / len(experiences)\n"
        "    for row in experiences:\n"
        "        row.advantages = row.action_mask * (row.reward - mean)\n"
        "    return experiences, {}\n"
    )
    own = ["algorithm.loss=mine.py:loss", "algorithm.loss_args.scale=2", "algorithm.advantage=mine.py:centred"]
    history = train("sapo", "reward=tiny:share_of_a", "train.steps=16", *own)
    assert_reward_rises(history)
    assert history[0]["scale"] == 2


def test_arguments_merge_over_the_presets():
    def loss(*settings):
        return build_loss(load_config(None, settings))

    dapo = loss("algorithm.name=dapo", "algorithm.loss_args.clip_range_low=0.1")
    assert (dapo.clip_range_low, dapo.clip_range_high, dapo.loss_agg_mode) == (0.1, 0.28, "token-mean")
    gspo = loss("algorithm.name=gspo", "algorithm.loss_args.clip_range=0.1")
    assert (gspo.clip_range_low, gspo.clip_range_high, gspo.loss_agg_mode) == (0.1, 0.1, "seq-mean-token-mean")
    assert loss("algorithm.name=sapo").paper_gradient and loss("algorithm.loss=sapo").paper_gradient
    assert LLMPolicy({"algorithm.name": "dr_grpo"}).loss.normalizer == 8 * 8 * 256
