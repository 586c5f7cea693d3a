"""Inside the decoding and micro-batch loops, the host never waits for the device."""

import warnings
from contextlib import contextmanager

import pytest
import tiny
import torch
from torch.overrides import TorchFunctionMode

from ding_llm.data import collate
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, generate
from ding_llm.rollout.eager import engine as torch_engine

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Reads(TorchFunctionMode):
    """On a CPU, stands for the calls that would wait on a GPU."""

    NAMES = frozenset("item tolist numpy cpu nonzero unique __bool__ __int__ __float__ __index__".split())  # noqa: SIM905

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in self.NAMES:
            self.seen.append(func)
        return func(*args, **kwargs or {})


@contextmanager
def waits(device):
    seen = []
    if device == "cpu":
        with Reads(seen):
            yield seen
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode("default")
    seen += [warning for warning in caught if "synchroniz" in str(warning.message)]


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setitem(torch_engine._BURST_TOKENS, "cpu", torch_engine._BURST_TOKENS["cuda"])


@pytest.mark.parametrize("device", DEVICES)
def test_decoding_waits_as_often_for_16_tokens_as_for_2(device, make_cfg, as_on_a_gpu):
    engine, counts = LLMPolicy(make_cfg(f"model.device={device}")).engine, []
    for length in (2, 2, 16):
        with waits(device) as seen:
            replies = generate(engine, [Request(tiny.ids("abc1"), length, temperature) for temperature in (0, 1, 1)])
        assert [len(reply.tokens) for reply in replies] == [length] * 3
        counts.append(len(seen))
    assert counts[1] == counts[2] > 0


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text"])
def test_tokens_decoded_past_a_stop_change_no_reply(architecture, model_dir, request):
    def two_turns():
        settings = "rollout.max_concurrent_samples=6", "model.device=cpu"
        engine, stops = LLMPolicy(tiny.config(model_dir(architecture), *settings)).engine, frozenset(tiny.ids("0a"))
        first = [Request(tiny.ids("abcabc" + "12"[n % 2]), 5 + 4 * n, 0.9, n, stops, session=n) for n in range(10)]
        replies = generate(engine, first)
        prompts = [[*asked.prompt, *reply.tokens, 7] for asked, reply in zip(first, replies, strict=True)]
        return replies + generate(engine, [Request(ids, 20, 0.9, n, stops, session=n) for n, ids in enumerate(prompts)])

    expected = two_turns()
    request.getfixturevalue("as_on_a_gpu")
    assert {reply.finish_reason for reply in expected} == {"stop", "length"}
    for actual, wanted in zip(two_turns(), expected, strict=True):
        assert (actual.tokens, actual.finish_reason) == (wanted.tokens, wanted.finish_reason)
        assert actual.logprobs == pytest.approx(wanted.logprobs, abs=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["grpo", "gspo", "ppo", "dpo", "sft"])
def test_training_waits_as_often_for_many_microbatches_as_for_few(name, device, make_cfg):
    rows, results = tiny.experiences((9,) * 12, group_size=6), []
    if name == "ppo":
        for index, row in enumerate(rows):
            row.advantages, row.reward = None, float(index)
    for budget in (70, 1):
        settings = f"model.device={device}", f"algorithm.name={name}", f"train.tokens_per_microbatch={budget}"
        policy = LLMPolicy(make_cfg(*settings, "algorithm.kl_coef=0.1", "algorithm.entropy_coef=0.1"))
        policy.forward(collate(rows))
        with waits(device) as seen:
            count = policy.forward(collate(rows))["microbatches"]
        results.append((count, len(seen)))
    (few, few_waits), (many, many_waits) = results
    assert 1 < few < many and few_waits == many_waits > 0


def test_users_loss_that_wraps_one_of_ours_always_gets_its_metrics(make_cfg):
    inner, seen = LLMPolicy(make_cfg()).loss, []

    def loss(logprob, old_logprob, action_mask, advantages):
        value, metrics = inner(logprob, old_logprob, action_mask, advantages)
        seen.append(metrics["pg_loss"] == value.item())
        return value

    LLMPolicy(make_cfg("train.tokens_per_microbatch=20"), loss).forward(collate(tiny.experiences()))
    assert len(seen) > 2 and all(seen)
