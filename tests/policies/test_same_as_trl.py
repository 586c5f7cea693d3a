"""The benchmark's two sides run one algorithm: given the same samples, they end with the same weights."""

import os
from unittest.mock import patch

import tiny
import torch
import trl
from datasets import Dataset

from ding_llm import middleware as mw
from ding_llm.data import Experience, collate
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy

STEPS, PROMPTS, SAMPLES, LR = 6, 3, 4, 1e-3


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@patch.dict(os.environ, CI="1")  # TRL then reports no usage. The variables that it sets are undone.
def test_default_grpo_makes_the_updates_of_trl(model_dir, tmp_path):
    path, steps, tokenizer = model_dir(), [], tiny.make_tokenizer()

    def reward(prompts, completion_ids, **_):
        rewards = [float(tiny.VOCAB.index("a") in ids) for ids in completion_ids]
        heads = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        rows = enumerate(zip(heads, completion_ids, rewards, strict=True))
        steps.append(
            [
                Experience(head + ids, [0] * len(head) + [1] * len(ids), group=index // SAMPLES, reward=score)
                for index, (head, ids, score) in rows
            ]
        )
        return rewards

    args = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        num_generations=SAMPLES,
        max_completion_length=8,
        per_device_train_batch_size=SAMPLES,
        gradient_accumulation_steps=PROMPTS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        max_steps=STEPS,
        save_strategy="no",
        report_to="none",
    )
    rows = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.rows(STEPS * PROMPTS)]
    peer = trl.GRPOTrainer(path, reward, args, Dataset.from_list(rows))
    peer.train()

    policy = LLMPolicy(tiny.config(path, f"train.lr={LR}"))
    start, estimate = weights(policy.model), mw.advantage_estimator(policy.cfg)
    for step in steps:
        estimate(ctx := OnlineRLContext(trajectories=step))
        policy.forward(collate(ctx.trajectories))
    # Some groups are skipped here and not there, and some replies are cut off.
    assert {not row.advantages.any() for step in steps for row in step} == {False, True}
    assert {row.tokens[-1] == tiny.EOS for step in steps for row in step} == {False, True}
    tiny.assert_close(weights(policy.model) - start, weights(peer.model) - start, 1e-3)
