"""Linear-attention and convolution layers: a state forks where sequences part, and outlasts a turn."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import assert_close, gradient_of
from transformers import AutoModelForCausalLM

from ding_llm.data import Experience
from ding_llm.model import recurrent
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.tree_recurrence import TreeRecurrence
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, generate
from ding_llm.rollout.eager import engine, shared_decoder

HYBRIDS = ["qwen3_5_text", "lfm2"]
PROMPT = np.random.default_rng(0).integers(7, 29, 70).tolist()


def mixer_tokens(policy):
    """A list that grows by the number of tokens in each call of the first recurrent layer's mixer."""
    seen = []
    output = recurrent.mixers(policy.model)[0].out_proj
    output.register_forward_hook(lambda layer, args, result: seen.append(result[..., 0].numel()))
    return seen


def assert_sampled_by(path, request, reply):
    mask = [0] * len(request.prompt) + [1] * len(reply.tokens)
    model = AutoModelForCausalLM.from_pretrained(path)
    assert_close(
        torch.tensor(reply.logprobs), tiny.own_logprobs(model, Experience([*request.prompt, *reply.tokens], mask))
    )


class Hasher:
    """A mixer whose output tells every token that has come before."""

    layer = 0

    def __init__(self):
        self.calls = 0

    def run(self, hidden, state):
        self.calls += 1
        value = state.get("hash", torch.zeros_like(hidden[:, 0]))
        outputs = []
        for tokens in hidden.unbind(1):
            value = (value * 31 + tokens + 1) % 1_000_003
            outputs.append(value)
        return torch.stack(outputs, 1), {"hash": value}


pieces = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 40)), min_size=1, max_size=4)
sequences = pieces.map(lambda runs: np.concatenate([[token] * count for token, count in runs]))


@settings(max_examples=30)
@given(st.lists(sequences, min_size=1, max_size=14), st.integers(1, 400), st.booleans())
def test_every_node_follows_its_own_ancestors(sequences, size, keeps_ends):
    tree = PrefixTree(sequences)
    expected = torch.empty(len(tree), 1, dtype=torch.int64)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        expected[path] = Hasher().run(torch.tensor(sequence)[None, :, None], {})[0][0]
    ends = {int(path[-1]) for path in tree.paths} if keeps_ends else set()
    known = {}
    for nodes in tree.chunks(np.arange(len(tree)), size):
        wanted = (ends | set(tree.parents[nodes[-1] + 1 :].tolist())) & set(nodes.tolist())
        recur = TreeRecurrence(tree, nodes, torch.device("cpu"), known, wanted)
        assert torch.equal(recur(Hasher(), torch.tensor(tree.tokens[nodes, None])), expected[nodes])
        known |= recur.snapshots
    assert all(torch.equal(known[node][0]["hash"], expected[node]) for node in ends)


def test_many_lengths_take_few_calls():
    tree = PrefixTree([np.full(length, length) for length in range(1, 100)])
    mixer = Hasher()
    ends = [int(path[-1]) for path in tree.paths]
    TreeRecurrence(tree, np.arange(len(tree)), torch.device("cpu"), {}, ends)(mixer, torch.tensor(tree.tokens[:, None]))
    assert mixer.calls <= 2 * 7


@pytest.mark.parametrize("architecture", HYBRIDS)
@pytest.mark.parametrize("overrides", ["", "train.tokens_per_microbatch=40 train.activation_checkpointing=true"])
def test_a_group_trains_on_its_prompt_once(architecture, overrides, model_dir):
    mask = np.arange(len(PROMPT) + 7) >= len(PROMPT)
    group = [
        Experience([*PROMPT, *range(7 + sample, 14 + sample)], mask, advantages=mask * (sample - 3.5))
        for sample in range(8)
    ]
    policy = LLMPolicy(tiny.config(model_dir(architecture), *overrides.split()))
    seen = mixer_tokens(policy)
    gradient, metrics = gradient_of(policy, group)
    plain = LLMPolicy(tiny.config(model_dir(architecture), "model.fast_path=false"))
    assert_close(gradient, gradient_of(plain, group)[0])
    assert (metrics["microbatches"] > 1) == bool(overrides)
    # With the overrides, each pass has the prompt's last token, and the backward pass repeats the forward.
    assert sum(seen) <= (2 * (len(PROMPT) + 8 * 7) if overrides else len(PROMPT) + 8 * 6)


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_group_samples_from_one_reading_of_its_prompt(architecture, model_dir, monkeypatch):
    monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 32)
    policy = LLMPolicy(tiny.config(model_dir(architecture), "rollout.max_concurrent_samples=6"))
    sampler = policy.engine
    seen = mixer_tokens(policy)
    requests = [Request(PROMPT, 2 + seed, seed=seed) for seed in range(8)]
    replies = generate(sampler, requests)
    # The two that had to wait read the prompt's last token again, for its logits.
    assert sum(seen) == len(PROMPT) + 2 + sum(len(reply.tokens) - 1 for reply in replies)
    assert_sampled_by(model_dir(architecture), requests[-1], replies[-1])


@pytest.mark.parametrize("architecture", HYBRIDS)
def test_a_session_keeps_its_state_between_turns(architecture, model_dir):
    policy = LLMPolicy(tiny.config(model_dir(architecture)))
    sampler = policy.engine
    seen = mixer_tokens(policy)
    tokens = PROMPT
    for turn in range(3):
        request = Request(tokens + tiny.ids("1+2="), 5, seed=turn, session=1)
        (reply,) = generate(sampler, [request])
        tokens = request.prompt + reply.tokens
    assert sum(seen) == len(tokens) - 1
    assert_sampled_by(model_dir(architecture), request, reply)


def test_a_history_whose_turns_are_rewritten_is_not_read_from_its_start(model_dir):
    path = model_dir("qwen3_5_text")
    policy = LLMPolicy(tiny.config(path))
    sampler = policy.engine
    seen = mixer_tokens(policy)
    history = PROMPT
    for turn in range(4):
        seen.clear()
        request = Request(history + tiny.ids("aaa"), 5, seed=turn, session=1)  # As a template opens the reasoning.
        (reply,) = generate(sampler, [request])
        history = history + tiny.ids("1234")  # And drops it from the past.
    assert sum(seen) == 2 * 4 + 3 + 4
    assert_sampled_by(path, request, reply)


def test_a_state_that_ran_past_the_reply_is_not_kept(model_dir, monkeypatch):
    monkeypatch.setitem(engine._BURST_TOKENS, "cpu", 16)  # As on a GPU.
    path = model_dir("qwen3_5_text")
    sampler = LLMPolicy(tiny.config(path)).engine
    (first,) = generate(sampler, [Request(PROMPT, 16, stop_ids=frozenset(range(0, 32, 2)), session=1)])
    assert len(first.tokens) < 14
    request = Request(PROMPT + first.tokens + PROMPT[:20], 4, session=1)
    assert_sampled_by(path, request, generate(sampler, [request])[0])
