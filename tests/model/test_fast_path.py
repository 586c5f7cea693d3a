"""Each fast path gives the numbers of its reference implementation, and of transformers' own forward."""

import gc

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import assert_close, gradient_of
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.data import Experience, Problem, collate
from ding_llm.model import head, recurrent, tree_attention
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.rows import Row
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.packing import pack_padded, pack_shared
from ding_llm.rollout import Request, generate
from ding_llm.rollout.eager import row_blocks, shared_decoder

OTHERS = ["gpt_neox", "opt", "bloom", "cohere", "mamba", "bert"]
ALL = tiny.FAMILIES + OTHERS
sequence_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=7).map(np.array), min_size=1)


@pytest.fixture
def small_chunks(monkeypatch):
    """So that short inputs cross every kind of boundary."""
    monkeypatch.setitem(tree_attention._BLOCK, "cpu", 7)
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 5 * len(tiny.VOCAB))
    monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 11)
    monkeypatch.setattr(row_blocks, "_TOKENS", 3)
    monkeypatch.setattr(row_blocks, "_MAX_BYTES", 16_000)
    monkeypatch.setattr(head, "_MIN_CHUNK_WIDTH", 1)


def tokens_seen(policy):
    """A list that grows by the number of tokens in each pass through the model."""
    seen = []
    policy.model.get_input_embeddings().register_forward_hook(lambda layer, args, output: seen.append(args[0].numel()))
    return seen


def as_rows(experiences, temperature=1.0):
    return [Row(row.tokens, np.flatnonzero(row.action_mask), temperature) for row in experiences]


@pytest.mark.parametrize("architecture", ALL)
def test_learner_matches_transformers(architecture, model_dir, small_chunks, caplog):
    path, batch = model_dir(architecture), tiny.experiences()
    model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()
    logprobs = [tiny.own_logprobs(model, row, 0.7) for row in batch]
    total = sum(row.advantages[-1] * values.sum() for row, values in zip(batch, logprobs, strict=True))
    gradients = torch.autograd.grad(-total / sum(map(len, logprobs)), model.parameters(), materialize_grads=True)
    for fast in (True, False):
        settings = f"model.fast_path={fast}", "rollout.temperature=0.7", "train.balance_coef=0"
        policy = LLMPolicy(tiny.config(path, *settings))
        assert policy.models.policy.shares_prefixes == (fast and architecture not in OTHERS)
        assert (policy.models.policy.head is not None) == (fast and architecture != "bert")
        torch.testing.assert_close(
            policy.models.policy.logprobs(as_rows(batch, 0.7))[0], torch.cat(logprobs), rtol=1e-4, atol=0
        )
        assert_close(gradient_of(policy, batch)[0], torch.cat([tensor.flatten() for tensor in gradients]))
    assert ("takes the plain path" in caplog.text) == (architecture in OTHERS)


@pytest.mark.parametrize("architecture", ALL)
def test_engine_matches_transformers(architecture, model_dir, small_chunks, caplog):
    path = model_dir(architecture)
    model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()
    prompts = [tiny.ids(text) for text in ("abcabcabc1+2", "abcabcabc3+4+5", "abcabcabc", "7")]
    requests = [Request(prompts[n // 3], 4 + n, 0.7, n, frozenset(tiny.ids("0"))) for n in range(12)]
    replies = []
    for fast in (True, False):
        policy = LLMPolicy(tiny.config(path, f"model.fast_path={fast}", "rollout.max_concurrent_samples=7"))
        completions = generate(policy.engine, requests)
        replies.append([reply.tokens for reply in completions])
        for request, reply in zip(requests, completions, strict=True):
            mask = [0] * len(request.prompt) + [1] * len(reply.tokens)
            expected = tiny.own_logprobs(model, Experience(request.prompt + reply.tokens, mask), 0.7)
            torch.testing.assert_close(torch.tensor(reply.logprobs), expected, rtol=1e-4, atol=1e-5)
    assert replies[0] == replies[1]
    assert "no usable cache" not in caplog.text


@pytest.mark.slow
def test_real_model_takes_the_fast_path_with_the_same_numbers():
    cfg = tiny.config("HuggingFaceTB/SmolLM2-135M-Instruct", "rollout.samples_per_prompt=2")
    policy = LLMPolicy(cfg)
    replies = policy.rollout([Problem("What is 14 * 4?"), Problem("What is 14 + 4?", index=1)])
    assert policy.models.policy.shares_prefixes
    with torch.no_grad():
        expected = torch.cat([tiny.own_logprobs(policy.model, reply) for reply in replies])
        assert_close(policy.models.policy.logprobs(as_rows(replies))[0], expected)
    assert_close(torch.cat([torch.tensor(reply.logprobs[reply.action_mask]) for reply in replies]), expected)


@pytest.mark.parametrize(
    ("architecture", "config", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "length"),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2}, "sliding window"),
    ],
)
def test_listed_type_falls_back_for_a_setting_that_sharing_cannot_serve(
    architecture, config, reason, model_dir, caplog
):
    assert not LLMPolicy(tiny.config(model_dir(architecture, **config))).models.policy.shares_prefixes
    assert reason in caplog.text


def test_trial_catches_a_model_that_mixes_tokens_outside_attention(model_dir, monkeypatch, caplog):
    monkeypatch.setattr(recurrent, "mixers", lambda body: [])
    policy = LLMPolicy(tiny.config(model_dir("lfm2")))
    assert tiny.run_loop(policy.cfg, policy)[0]["logprob_gap"] < 1e-5
    assert "plain path" in caplog.text and "a trial" in caplog.text


def test_model_that_sees_the_future_is_refused(model_dir):
    with pytest.raises(InputError, match="see later ones"):
        LLMPolicy(tiny.config(model_dir("bert", is_decoder=False))).rollout([Problem("a")])


def test_model_without_a_cache_still_samples(model_dir, caplog):
    policy = LLMPolicy(tiny.config(model_dir("openai-gpt")))
    assert tiny.run_loop(policy.cfg, policy)[0]["logprob_gap"] < 1e-5
    assert "no usable cache" in caplog.text


def test_model_stays_an_ordinary_transformers_model(make_cfg):
    cfg = make_cfg()
    inputs = {"input_ids": torch.tensor([[0, 0, 9, 8], [7, 8, 9, 10]]), "max_new_tokens": 5, "do_sample": False}
    inputs["attention_mask"] = inputs["input_ids"] > 0
    expected = AutoModelForCausalLM.from_pretrained(cfg.model.path).generate(**inputs)
    assert torch.equal(LLMPolicy(cfg).model.generate(**inputs), expected)


@pytest.mark.parametrize("architecture", tiny.FAMILIES)
def test_a_group_of_8_computes_its_prompt_once(architecture, model_dir):
    policy = LLMPolicy(tiny.config(model_dir(architecture), "rollout.samples_per_prompt=8", "rollout.max_new_tokens=2"))
    assert policy.engine.pending() == 0
    seen = tokens_seen(policy)
    replies = policy.rollout([Problem("abcdefgh" * 5)])
    prompt = len(replies[0].tokens) - len(replies[0].completion_ids)
    assert len(replies) == 8 and prompt <= sum(seen) <= prompt + 8
    seen.clear()
    for reply in replies:
        reply.advantages = reply.action_mask * 1.0
    policy.forward(collate(replies))
    assert prompt <= sum(seen) <= prompt + 8


def test_each_distinct_token_is_computed_once(make_cfg):
    policy = LLMPolicy(make_cfg("rollout.max_new_tokens=12", "rollout.samples_per_prompt=6"))
    assert policy.engine.pending() == 0
    seen = tokens_seen(policy)
    replies = policy.rollout([Problem("abcabcabc1"), Problem("abcabcabc22", index=1)])
    lengths = [len(reply.completion_ids) for reply in replies]
    assert len(set(lengths)) > 1
    # <s><user> and the preamble, then each prompt's own text with </s><assistant>, then the rows still running.
    assert seen == [11 + 3 + 4] + [sum(size > step for size in lengths) for step in range(1, max(lengths))]
    seen.clear()
    for reply in replies:
        reply.advantages = reply.action_mask * 1.0
    policy.forward(collate(replies))
    assert seen == [len({tuple(reply.tokens[:end]) for reply in replies for end in range(1, len(reply.tokens))})]


def test_late_request_reuses_the_cached_prompt(make_cfg):
    policy = LLMPolicy(make_cfg())
    policy.engine.submit(Request(tiny.ids("abcabcabc1"), 40))
    policy.engine.step()
    seen = tokens_seen(policy)
    policy.engine.submit(Request(tiny.ids("abcabcabc23"), 1))
    policy.engine.step()
    assert seen == [1 + 2]


@pytest.mark.parametrize("fast", [True, False])
def test_gradient_and_loss_do_not_depend_on_the_microbatch_size(fast, make_cfg):
    batch = tiny.experiences((2, 200, 17, 90, 3, 150))
    results = [
        gradient_of(LLMPolicy(make_cfg(f"model.fast_path={fast}", f"train.tokens_per_microbatch={budget}")), batch)
        for budget in (10_000, 220, 1)
    ]
    counts = [metrics["microbatches"] for _, metrics in results]
    assert counts[0] == 1 < counts[1] < counts[2] == 6
    for gradient, metrics in results[1:]:
        assert_close(gradient, results[0][0])
        assert metrics["total_loss"] == pytest.approx(results[0][1]["total_loss"], rel=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_activation_checkpointing_recomputes_and_changes_nothing(fast, model_dir):
    results = []
    for on in (False, True):
        path = model_dir(attention_dropout=0.1)
        policy = LLMPolicy(tiny.config(path, f"model.fast_path={fast}", f"train.activation_checkpointing={on}"))
        calls = []
        policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *args, calls=calls: calls.append(1))
        results.append(gradient_of(policy, tiny.experiences())[0])
        assert len(calls) == 1 + on
    assert_close(*results)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.size = max(self.size, tensor.numel())
        return result


def test_full_logits_and_a_square_mask_are_never_held(model_dir):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    path = model_dir(vocab_size=150_000, max_position_embeddings=8192, **sizes)
    policy = LLMPolicy(tiny.config(path))
    mask = np.arange(8000) >= 7400
    batch = collate([Experience(np.arange(8000) * 17, mask, advantages=mask * 1.0)])
    with LargestTensor() as largest:
        metrics = policy.forward(batch)
    assert metrics["entropy"] == pytest.approx(np.log(150_000), abs=0.1)
    assert largest.size <= 2**23 < min(600 * 150_000, 8000 * 8000) / 7


def tensor_bytes():
    gc.collect()
    storages = [
        tensor.untyped_storage() for tensor in gc.get_objects() if type(tensor) is torch.Tensor and not tensor.is_sparse
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_memory_kept_for_backward_is_linear_in_tokens(model_dir):
    model = LLMPolicy(tiny.config(model_dir(max_position_embeddings=4096))).models.policy

    def kept(length):
        before = tensor_bytes()
        outputs = model.logprobs([Row(np.arange(length) % 29, np.arange(1, length))])
        assert outputs[0].requires_grad
        return tensor_bytes() - before

    assert 0 < kept(4000) <= 10 * kept(400)


@pytest.mark.parametrize(("scale", "cap"), [(1.0, None), (0.5, 1.5)])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_chunked_head_matches_autograd(scale, cap, used, small_chunks):
    torch.manual_seed(0)
    layer = torch.nn.Linear(6, len(tiny.VOCAB))
    hidden, targets, weights = (torch.randn(13, 6) * 3).requires_grad_(), torch.randint(30, (13,)), torch.randn(2, 13)
    logits, temperature = layer(hidden) * scale, torch.rand(13, 1) + 0.5
    plain = head.logprobs_of_logits(cap * (logits / cap).tanh() if cap else logits, targets, temperature)
    chunked = head.Head(layer, scale, cap).logprobs(hidden, targets, temperature)
    torch.testing.assert_close(chunked, plain)
    gradients = [
        torch.autograd.grad(sum(outputs[index] @ weights[index] for index in used), [hidden, *layer.parameters()])
        for outputs in (chunked, plain)
    ]
    torch.testing.assert_close(*gradients)


def test_bf16_autocast_stays_close_to_fp32(make_cfg):
    """The code of the GPU's precision, run on the CPU."""
    exact, rough = LLMPolicy(make_cfg()), LLMPolicy(make_cfg())
    rough.models.policy.compute_dtype = torch.bfloat16
    assert_close(gradient_of(rough, tiny.experiences())[0], gradient_of(exact, tiny.experiences())[0], 0.05)
    rows = as_rows(tiny.experiences())
    assert 1e-4 < (rough.models.policy.logprobs(rows)[0] - exact.models.policy.logprobs(rows)[0]).abs().mean() < 0.03
    assert tiny.run_loop(rough.cfg, rough)[0]["logprob_gap"] < 0.03


@given(sequence_lists)
def test_tree_holds_each_prefix_once_and_sees_only_ancestors(sequences):
    tree = PrefixTree(sequences)
    assert len(tree) == len({tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))})
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert tree.tokens[path].tolist() == sequence.tolist()
        assert tree.parents[path].tolist() == [-1, *path[:-1]]
        for depth, node in enumerate(path):
            assert tree.positions[node] == depth
            assert np.flatnonzero(tree.end[: node + 1] > node).tolist() == path[: depth + 1].tolist()


@given(sequence_lists, st.integers(1, 20))
def test_packing_keeps_every_row_and_the_budget(sequences, budget):
    costs = {
        pack_shared: lambda rows: len(PrefixTree(rows)),
        pack_padded: lambda rows: len(rows) * max(map(len, rows)),
    }
    for pack, cost in costs.items():
        parts = list(pack([[sequence] for sequence in sequences], budget))
        assert sorted(place for places, _ in parts for place in places) == list(range(len(sequences)))
        for places, tokens in parts:
            assert tokens == cost([sequences[place] for place in places])
            assert tokens <= budget or len(places) == 1


def test_packing_cuts_between_groups():
    rows = [[np.array([prompt] * 10 + [reply] * 3)] for prompt in (1, 2) for reply in (3, 4, 5)]
    assert sorted(sorted(places) for places, _ in pack_shared(rows, 33)) == [[0, 1, 2], [3, 4, 5]]
