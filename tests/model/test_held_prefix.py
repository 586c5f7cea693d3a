"""A prefix that several micro-batches share is computed once, and changes no number."""

import gc
import weakref

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import assert_close, gradient_of

from ding_llm.data import Experience, collate
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.packing import Held, pack_holding


def fewshot(samples=4):
    """Three prompts under one preamble. No two replies to a prompt begin alike."""
    rng = np.random.default_rng(0)
    preamble, rows = rng.integers(3, 29, 30).tolist(), []
    for group in range(3):
        prompt = [*preamble, 3 + group, *rng.integers(3, 29, 11).tolist()]
        for sample in range(samples):
            mask = np.arange(len(prompt) + 7) >= len(prompt)
            tokens = [*prompt, 3 + sample, *rng.integers(3, 29, 6).tolist()]
            rows.append(Experience(tokens, mask, group=group, reward=rng.normal(), advantages=mask * rng.normal()))
    return rows


def held_and_plain(path, *settings):
    return [
        LLMPolicy(tiny.config(path, *settings, setting))
        for setting in ("train.tokens_per_microbatch=30", "model.fast_path=false")
    ]


@pytest.mark.parametrize("architecture", tiny.FAMILIES)
def test_gradient_matches_the_plain_path(architecture, model_dir):
    (held, metrics), (plain, _) = (gradient_of(side, fewshot()) for side in held_and_plain(model_dir(architecture)))
    assert_close(held, plain)
    # The last token of a prompt predicts a reply's first, so each of that prompt's two passes has it.
    assert (metrics["microbatches"], metrics["trained_tokens"]) == (6, 30 + 3 * (11 + 2 + 4 * 6))


@pytest.mark.parametrize("architecture", ["gemma4_text", "gpt_oss", "llama4_text"])
def test_shared_keys_sinks_and_positions_survive_activation_checkpointing(architecture, model_dir):
    held, _ = held_and_plain(model_dir(architecture), "train.activation_checkpointing=true")
    _, plain = held_and_plain(model_dir(architecture))
    assert_close(gradient_of(held, fewshot())[0], gradient_of(plain, fewshot())[0])


@pytest.mark.parametrize(
    "settings",
    [
        "train.activation_checkpointing=true",
        "lora.rank=2 lora.target_modules=v_proj,down_proj algorithm.kl_coef=0.1",
        "algorithm.kl_coef=0.1 train.epochs_per_batch=2",
        "algorithm.name=dpo",
        "algorithm.name=ppo",
    ],
)
def test_training_matches_the_plain_path(settings, model_dir):
    rows, moments = fewshot(), []
    if "ppo" in settings:
        for row in rows:
            row.advantages = None
    for policy in held_and_plain(model_dir(), "train.lr=1e-4", "critic.lr=1e-3", *settings.split()):
        for _ in range(2):
            policy.forward(collate(rows))
        state = policy.state_dict()
        optimizers = [state["optimizer"], *([state["critic"]["optimizer"]] if state["critic"] else [])]
        moments.append(
            [torch.cat([m["exp_avg"].flatten() for m in optimizer["moments"].values()]) for optimizer in optimizers]
        )
    for held, plain in zip(*moments, strict=True):
        assert_close(held, plain, 1e-3)


def test_tokens_that_reach_the_model_are_those_reported(model_dir):
    policy, seen = held_and_plain(model_dir())[0], []
    policy.model.get_input_embeddings().register_forward_hook(lambda layer, args, _: seen.append(args[0].numel()))
    rows = fewshot(samples=20)
    metrics = policy.forward(collate(rows))
    assert sum(seen) == metrics["trained_tokens"] <= len(PrefixTree([row.tokens[:-1] for row in rows])) + len(seen)
    assert seen[0] == 30 and max(seen[1:]) <= 15


@pytest.mark.parametrize(("architecture", "checkpointing"), [("llama", False), ("llama", True), ("gemma4_text", True)])
def test_failure_leaves_nothing_held(architecture, checkpointing, model_dir):
    setting, calls, states = f"train.activation_checkpointing={checkpointing}", [], []
    policy = held_and_plain(model_dir(architecture), setting)[0]
    expected, loss = gradient_of(policy, fewshot())[0], policy.loss
    attention = policy.model.model.layers[1].self_attn
    values = attention.v_proj or attention.v_norm
    values.register_forward_hook(lambda *args: states.append(weakref.ref(args[2])))

    def failing(logprob):
        calls.append(1)
        return logprob.sum() * (1 / (len(calls) < 2))

    policy.loss = failing
    with pytest.raises(ZeroDivisionError):
        policy.forward(collate(fewshot()))
    gc.collect()
    assert states and not any(reference() is not None for reference in states)
    policy.loss = loss
    assert_close(gradient_of(policy, fewshot())[0], expected)


runs = st.lists(st.tuples(st.sampled_from([0, 1]), st.integers(1, 6)), min_size=1, max_size=5)
sequences = runs.map(lambda pairs: np.repeat(*zip(*pairs, strict=True)))


@given(st.lists(st.tuples(st.lists(sequences, min_size=1, max_size=2), st.integers(0, 30))), st.integers(1, 40))
def test_plan_keeps_every_unit_its_limit_and_the_budget(drawn, budget):
    units, limits = [unit for unit, _ in drawn], [min(limit, min(map(len, unit)) - 1) for unit, limit in drawn]

    def places_of(plan, prefix):
        for item in plan:
            if isinstance(item, Held):
                assert item.tokens == len(item.prefix) - len(prefix) > 0
                assert item.prefix.tolist()[: len(prefix)] == prefix
                yield from places_of(item.plan, item.prefix.tolist())
                continue
            rows = [row for place in item.places for row in units[place]]
            assert all(row.tolist()[: len(prefix)] == prefix for row in rows)
            assert all(len(prefix) <= limits[place] for place in item.places)
            assert len(PrefixTree(rows)) - len(prefix) <= item.tokens
            assert item.tokens <= max(budget - len(prefix), (budget + 1) // 2) or len(item.places) == 1
            yield from item.places

    assert sorted(places_of(pack_holding(units, limits, budget), [])) == list(range(len(units)))


def test_memory_retries_go_on_until_each_reply_has_its_own_pass(model_dir):
    policy = LLMPolicy(tiny.config(model_dir(), "train.tokens_per_microbatch=100"))

    def limit(layer, args):
        held = policy.models.policy.held
        if args[0].numel() + (held.length if held else 0) > 50:
            raise torch.OutOfMemoryError

    expected = gradient_of(held_and_plain(model_dir())[1], fewshot())[0]
    policy.model.get_input_embeddings().register_forward_pre_hook(limit)
    assert_close(gradient_of(policy, fewshot())[0], expected)
