"""Training on the GPU's path gives the reference path's log-probs and gradients."""

import numpy as np
import pytest
import tiny
import torch
from gpu_path import ANY_DEVICE, DEVICE, reference_policy, triton_policy
from tiny import assert_close, gradient_of
from torch import nn

from ding_llm import InputError
from ding_llm.data import collate
from ding_llm.model.gpu import row_head
from ding_llm.model.head import logprobs_of_logits
from ding_llm.model.rows import Row

pytestmark = ANY_DEVICE
# Between them: windows, shared keys, heads of two sizes, sinks, experts, narrow values and recurrent layers.
FAMILIES = tiny.extended_but(tiny.DISTINCT_FAMILIES, ["gemma4_text", "gpt_oss", "glm4_moe_lite", "qwen3_5_text"])


def logprobs_of(policy, batch):
    with torch.no_grad():
        return policy.models.policy.logprobs([Row(row.tokens, np.flatnonzero(row.action_mask), 0.7) for row in batch])[
            0
        ].cpu()


@pytest.mark.parametrize("architecture", FAMILIES)
def test_every_kind_of_family_matches_the_reference(architecture, model_dir):
    path, batch = model_dir(architecture), tiny.experiences()
    policy, reference = triton_policy(path), reference_policy(path)
    torch.testing.assert_close(logprobs_of(policy, batch), logprobs_of(reference, batch), rtol=0, atol=1e-4)
    assert_close(gradient_of(policy, batch)[0], gradient_of(reference, batch)[0])
    assert policy.gpu_parts == {"tree attention": "on", "row head": "on"}
    assert policy.models.policy.kernels.name == "triton" and isinstance(policy.models.policy.head, row_head.RowHead)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    ["train.tokens_per_microbatch=24 train.activation_checkpointing=true", "lora.rank=2 algorithm.kl_coef=0.1"],
)
def test_held_prefixes_checkpointing_and_lora_match_the_reference(settings, model_dir):
    path, batch = model_dir("qwen3"), tiny.experiences((3, 9, 8, 6))
    expected = gradient_of(reference_policy(path, *settings.split()), batch)[0]
    assert_close(gradient_of(triton_policy(path, *settings.split()), batch)[0], expected)


def test_the_critic_takes_the_same_path(model_dir):
    critic = triton_policy(model_dir(), "algorithm.name=ppo").models.critic._model
    assert critic.kernels.name == "triton" and critic.head is None


def test_a_model_on_the_plain_path_says_why_and_keeps_the_row_head(model_dir):
    path, batch = model_dir("cohere"), tiny.experiences()
    policy = triton_policy(path)
    assert_close(gradient_of(policy, batch)[0], gradient_of(reference_policy(path), batch)[0])
    assert policy.gpu_parts == {"tree attention": "off: this model takes the plain path", "row head": "on"}


@pytest.mark.parametrize(("bias", "scale", "cap"), [(False, 1.0, None), (True, 0.5, 2.0)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_row_head_in_chunks(bias, scale, cap, dtype, tolerance, monkeypatch):
    monkeypatch.setitem(row_head.LOGITS_PER_CHUNK, "eager", 120)
    torch.manual_seed(0)
    linear = nn.Linear(16, 50, bias, DEVICE)
    linear.weight.data = (20 * linear.weight.data).to(dtype).float()
    hidden = torch.randn(7, 16, device=DEVICE).to(dtype).requires_grad_()
    targets, temperature = torch.randint(50, (7,), device=DEVICE), torch.rand(7, 1, device=DEVICE) + 0.5
    logits = scale * linear(hidden.float())
    expected = logprobs_of_logits(cap * (logits / cap).tanh() if cap else logits, targets, temperature)
    actual = row_head.RowHead(linear, scale, cap).logprobs(hidden, targets, temperature)
    assert_close(torch.stack(actual), torch.stack(expected), 1e-5)  # The logits are not rounded, whatever the dtype.
    inputs, directions = [hidden, *linear.parameters()], list(torch.randn(2, 7, device=DEVICE))
    gradients = [torch.autograd.grad(outputs, inputs, directions) for outputs in (actual, expected)]
    for own, reference in zip(*gradients, strict=True):
        assert_close(own.float(), reference.float(), tolerance)


def test_triton_on_a_cpu_needs_the_interpreter(model_dir, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(InputError, match="TRITON_INTERPRET=1"):
        triton_policy(model_dir(), "model.device=cpu").forward(collate(tiny.experiences()))
