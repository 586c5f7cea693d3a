"""These tests run the real kernels on a GPU, and Triton's interpreter without one."""

import pytest
import tiny
import torch

from ding_llm.data import Experience
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# `pytest -m cuda` picks them on a GPU. Without one they run too.
ANY_DEVICE = [pytest.mark.cuda] if DEVICE.type == "cuda" else []


def triton_policy(path, *overrides):
    settings = f"model.device={DEVICE.type}", "model.kernels=triton", "model.compile=false", "model.autocast=false"
    return LLMPolicy(tiny.config(path, *settings, "rollout.max_concurrent_samples=4", *overrides))


def reference_policy(path, *overrides):
    return LLMPolicy(tiny.config(path, "model.fast_path=false", *overrides))


def requests(count=4, new_tokens=3, **fields):
    """Prompts that begin alike, of which one is a single token, and replies of unequal limits."""
    prompts = [tiny.ids(text) for text in ("abcabc1+2", "abcabc3+4+5", "7", "abcabc")]
    return [Request(prompts[n % 4], new_tokens + n % 3, 0.7, n, **fields) for n in range(count)]


def assert_same_replies(actual, expected):
    assert [(reply.tokens, reply.versions, reply.finish_reason) for reply in actual] == [
        (reply.tokens, reply.versions, reply.finish_reason) for reply in expected
    ]
    for own, reference in zip(actual, expected, strict=True):
        assert own.logprobs == pytest.approx(reference.logprobs, abs=1e-4)


def scored_by(model, request, reply):
    mask = [0] * len(request.prompt) + [1] * len(reply.tokens)
    with torch.no_grad():
        experience = Experience([*request.prompt, *reply.tokens], mask)
        return tiny.own_logprobs(model, experience, request.temperature or 1.0).tolist()
