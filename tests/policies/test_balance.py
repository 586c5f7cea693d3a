"""A mixture of experts' balancing loss is transformers' own for each row, however the batch is computed."""

import numpy as np
import pytest
import tiny
import tiny_vision
import torch
import transformers
from tiny import assert_close, gradient_of

from ding_llm import InputError
from ding_llm.data import Experience, collate
from ding_llm.policies import LLMPolicy


def rows_without_advantage():
    """Two prompts under one preamble, with replies of several lengths."""
    rng = np.random.default_rng(0)
    preamble, rows = rng.integers(3, 29, 20).tolist(), []
    for group in range(2):
        prompt = [*preamble, 3 + group, *rng.integers(3, 29, 11).tolist()]
        for length in (1, 6, 9, 12):
            mask = np.arange(len(prompt) + length) >= len(prompt)
            tokens = [*prompt, *rng.integers(3, 29, length).tolist()]
            rows.append(Experience(tokens, mask, group=group, reward=0.0, advantages=0.0 * mask))
    return rows


def own_balance(path, rows):
    """The mean of transformers' `aux_loss` over the action tokens, and its gradient."""
    (class_name,) = transformers.AutoConfig.from_pretrained(path).architectures
    model = getattr(transformers, class_name).from_pretrained(path)
    losses = [
        model(input_ids=torch.tensor(row.tokens[None, :-1]).long(), output_router_logits=True).aux_loss for row in rows
    ]
    counts = torch.tensor([row.action_mask.sum() for row in rows])
    loss = (torch.stack(losses) * counts).sum() / counts.sum()
    weights = [weight for name, weight in model.named_parameters() if "visual" not in name]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("mixtral", ""),
        ("mixtral", "model.fast_path=false train.tokens_per_microbatch=100"),
        ("qwen3_moe", "train.tokens_per_microbatch=22 train.activation_checkpointing=true"),
        ("qwen3_5_moe", "train.tokens_per_microbatch=22"),
        ("gpt_oss", ""),
        ("granitemoe", ""),
    ],
)
def test_loss_and_gradient_are_the_models_own(architecture, settings):
    save_model = (tiny_vision if architecture in tiny_vision.ARCHITECTURES else tiny).save_model
    path, rows = save_model("model", architecture, router_aux_loss_coef=0.5), rows_without_advantage()
    loss, expected = own_balance(path, rows)
    policy = LLMPolicy(tiny.config(path, *settings.split()))
    gradient, metrics = gradient_of(policy, rows)
    assert_close(gradient, 0.5 * expected)
    assert (metrics["balance_loss"], metrics["total_loss"]) == pytest.approx((loss, 0.5 * loss), rel=1e-5)


def test_it_adds_to_a_loss_that_couples_rows_with_the_weight_that_is_set(model_dir):
    def loss(logprob, action_mask):
        return (logprob * action_mask).sum(1).std(), {}

    loss.couples_rows = True
    path, rows = model_dir("mixtral"), rows_without_advantage()
    on, off = (
        gradient_of(
            LLMPolicy(tiny.config(path, f"train.balance_coef={coef}", "train.tokens_per_microbatch=22"), loss), rows
        )
        for coef in (30, 0)
    )
    assert_close(on[0] - off[0], 30 * own_balance(path, rows)[1])
    assert "balance_loss" not in off[1]


def test_it_applies_only_where_a_router_trains(model_dir):
    def metrics(*settings):
        return LLMPolicy(tiny.config(model_dir("qwen3_moe"), *settings)).forward(collate(rows_without_advantage()))

    frozen = metrics("lora.rank=2")
    assert "balance_loss" not in frozen and frozen["skipped_rows"] == 8
    adapted = metrics("lora.rank=2", "lora.target_modules=q_proj,gate")
    assert adapted["balance_loss"] > 1 and adapted["grad_norm"] > 0
    with pytest.raises(InputError, match=r"train\.balance_coef has no effect"):
        metrics("lora.rank=2", "train.balance_coef=0.1")


def test_the_critic_has_its_own_and_no_hook_stays_to_slow_down_sampling(model_dir):
    path, rows = model_dir("mixtral"), rows_without_advantage()
    for row in rows:
        row.advantages = None
    policy = LLMPolicy(tiny.config(path, "algorithm.name=ppo"))
    metrics = policy.forward(collate(rows))
    assert metrics["critic/balance_loss"] == pytest.approx(own_balance(path, rows)[0], rel=1e-5)
    assert metrics["critic/grad_norm"] > 0
    assert not policy.model.model.layers[0].mlp.gate._forward_hooks


@pytest.mark.slow
def test_compiled_layers_give_the_same_under_checkpointing_and_compile_once(monkeypatch):
    from torch._dynamo.utils import counters

    monkeypatch.setattr("ding_llm.model.gpu.compiled.BACKEND", "aot_eager")
    path, rows = tiny.save_model("model", "mixtral", router_aux_loss_coef=1.0), rows_without_advantage()
    policy = LLMPolicy(tiny.config(path, "model.compile=true", "train.activation_checkpointing=true"))
    expected, frames = own_balance(path, rows)[1], []
    for _ in range(2):
        assert_close(gradient_of(policy, rows)[0], expected)
        frames.append(counters["frames"]["total"])
    assert policy.gpu_parts["compilation"] == "on" and frames[0] == frames[1]
