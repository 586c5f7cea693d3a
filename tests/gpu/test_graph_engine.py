"""The graph engine gives the eager engine's samples, also when its steps are replayed from a record."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from gpu_path import ANY_DEVICE, DEVICE, assert_same_replies, reference_policy, requests, scored_by, triton_policy
from hypothesis import given
from hypothesis import strategies as st
from recorded_graphs import record_graphs

from ding_llm import InputError
from ding_llm.model.layers import expert_weights
from ding_llm.model.shapes import Shapes
from ding_llm.rollout import Request, generate
from ding_llm.rollout.graph import decoder, engine
from ding_llm.rollout.graph.cache import PagedCache
from ding_llm.rollout.graph.decoder import Decoder
from ding_llm.rollout.graph.engine import GraphEngine
from ding_llm.rollout.stop_strings import StopStrings

pytestmark = ANY_DEVICE
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # The interpreter's time goes by the key heads.
# Other tests sample from Qwen3, Qwen3.5 and Gemma 4.
FAMILIES = tiny.extended_but(tiny.DISTINCT_FAMILIES, ["gpt_oss", "glm4_moe_lite", "lfm2"])


@pytest.fixture(autouse=True)
def _short_bursts(monkeypatch):
    monkeypatch.setattr(engine, "BURST_STEPS", 2)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 11)


@pytest.fixture
def path(model_dir):
    return model_dir("qwen3", **SMALL)


def unchecked_engine(policy, rows=4, **options):
    return GraphEngine(Decoder(policy.models.policy, rows), 512, **options)


def tokens_prefilled(graph_engine, monkeypatch):
    counts, prefill = [], graph_engine._decoder.prefill

    def counted(request_ids, tree, slots, is_cached, caches):
        counts.append((~is_cached).sum())
        prefill(request_ids, tree, slots, is_cached, caches)

    monkeypatch.setattr(graph_engine._decoder, "prefill", counted)
    return counts


def finish(any_engine):
    done = []
    while any_engine.pending():
        done += any_engine.step()
    return sorted(done, key=lambda reply: reply.request_id)


@torch.no_grad()
def change_weights(policy):
    for weight in policy.model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.arange(weight.numel(), device=weight.device).view_as(weight).sin()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", FAMILIES)
def test_every_family_samples_as_the_reference(architecture, model_dir, monkeypatch):
    if DEVICE.type == "cpu":
        record_graphs(monkeypatch)
    path = model_dir(architecture)
    policy = triton_policy(path)
    assert_same_replies(generate(policy.engine, requests()), generate(reference_policy(path).engine, requests()))
    assert isinstance(policy.engine, GraphEngine)
    off = {name for name, state in policy.gpu_parts.items() if state != "on"}
    # On CUDA in fp32, torch's grouped product for experts waits for the host.
    assert off <= ({"CUDA graphs"} if DEVICE.type == "cuda" and expert_weights(policy.model) else set())


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["", "lora.rank=2 model.frozen_dtype=bfloat16"])
def test_a_record_serves_changing_rows_a_grown_and_a_freed_cache_and_new_weights(settings, path, monkeypatch):
    records = record_graphs(monkeypatch)
    policy, eager = triton_policy(path, *settings.split()), reference_policy(path, *settings.split())
    graph_engine, capacities = policy.engine, []
    assert policy.gpu_parts["CUDA graphs"] == "on"

    first, long_prompt = requests(5), Request(tiny.ids("abcdefgh" * 9), 3, 0.0)
    for request in first:
        graph_engine.submit(request)
    done = graph_engine.step()
    capacities.append(graph_engine._cache.capacity)
    graph_engine.submit(long_prompt)
    while graph_engine.pending():
        done += graph_engine.step()
        capacities += [graph_engine._cache.capacity] if graph_engine._cache else []
    done.sort(key=lambda reply: reply.request_id)
    assert_same_replies(done, generate(eager.engine, [*first, long_prompt]))
    assert max(capacities) > capacities[0] and graph_engine._cache is None
    captured = len(records)

    for side in (policy, eager):
        change_weights(side)
        side.engine.update_weights(1)
    changed = generate(graph_engine, first[:3])
    assert_same_replies(changed, generate(eager.engine, first[:3]))
    assert changed[0].logprobs != pytest.approx(done[0].logprobs, abs=1e-3)
    assert len(records) == captured == 2 and all(record.replays > 2 for record in records)


def test_a_step_that_reads_on_the_host_cannot_be_recorded(path, monkeypatch, caplog):
    record_graphs(monkeypatch)
    sample = decoder.sample
    monkeypatch.setattr(decoder, "sample", lambda logits, *rest: sample(logits - logits.max().item(), *rest))
    policy = triton_policy(path)
    replies = generate(policy.engine, requests(2))
    assert "host read" in policy.gpu_parts["CUDA graphs"] and "Turned off CUDA graphs" in caplog.text
    assert_same_replies(replies, generate(reference_policy(path).engine, requests(2)))


def test_replaced_tensors_and_new_hooks_reach_the_sampler(path, monkeypatch, caplog):
    record_graphs(monkeypatch)
    policy, (request,) = triton_policy(path), requests(1, 2)
    generate(policy.engine, [request])
    layer = policy.model.model.layers[0].mlp.down_proj
    for edit in (
        lambda: setattr(layer.weight, "data", layer.weight.data * -3),
        lambda: setattr(policy.model.model.layers[0].self_attn, "scaling", 3.0),
        lambda: policy.model(torch.tensor([[5, 6]], device=DEVICE), output_hidden_states=True),
        lambda: layer.register_forward_hook(lambda layer, inputs, output: output.flip(-1)),
    ):
        assert "forward hooks" not in caplog.text
        edit()
        (reply,) = generate(policy.engine, [request])
        assert reply.logprobs == pytest.approx(scored_by(policy.model, request, reply), abs=1e-4)
    assert "forward hooks" in caplog.text


def test_weights_change_in_flight(path):
    policy, (request,) = triton_policy(path), requests(1, 5)
    graph_engine, old = unchecked_engine(policy), reference_policy(path).model
    graph_engine.submit(request)
    graph_engine.step()
    change_weights(policy)
    graph_engine.update_weights(1)
    (reply,) = finish(graph_engine)
    assert reply.versions == [0, 0, 1, 1, 1]
    expected = scored_by(old, request, reply)[:2] + scored_by(policy.model, request, reply)[2:]
    assert reply.logprobs == pytest.approx(expected, abs=1e-4)


def test_stop_tokens_the_context_and_aborts(path):
    eager, graph_engine = reference_policy(path).engine, unchecked_engine(triton_policy(path), rows=2)
    whole = generate(eager, requests(2, 4))
    stopping = requests(2, 4, stop_ids=frozenset({whole[0].tokens[2], whole[1].tokens[0]}))
    assert_same_replies(generate(graph_engine, stopping), generate(eager, stopping))

    running, other, waiting = (graph_engine.submit(request) for request in requests(3, 4))
    graph_engine.step()
    aborted = [graph_engine.abort(request_id) for request_id in (running, waiting)]
    assert [(reply.tokens, reply.finish_reason) for reply in aborted] == [(whole[0].tokens[:2], "abort"), ([], "abort")]
    assert graph_engine.abort(running) is None
    assert [(reply.request_id, reply.tokens) for reply in finish(graph_engine)] == [(other, whole[1].tokens)]

    short = GraphEngine(graph_engine._decoder, 10)
    assert [(len(reply.tokens), reply.finish_reason) for reply in generate(short, requests(1))] == [(1, "length")]
    with pytest.raises(InputError, match="fills the model's context"):
        short.submit(requests(2)[1])


def test_a_row_stops_on_the_device_at_a_stop_token(path, monkeypatch):
    monkeypatch.setattr(engine, "BURST_STEPS", 3)
    graph_engine, (request,) = unchecked_engine(triton_policy(path)), requests(1, 3)
    (whole,) = generate(reference_policy(path).engine, [request])
    lengths, attend = [], decoder.paged_attention

    def noting(addresses, row_lengths, layer, *rest):
        lengths.extend(row_lengths[:1].tolist() if layer == 0 else [])
        return attend(addresses, row_lengths, layer, *rest)

    monkeypatch.setattr(decoder, "paged_attention", noting)
    generate(graph_engine, [replace(request, stop_ids=frozenset(whole.tokens[:1]))])
    assert lengths == [len(request.prompt) - 1, -1, -1]


def test_records_keep_the_eager_engines_sets_and_end_at_its_stop_strings(path, monkeypatch):
    records = record_graphs(monkeypatch)
    policy, eager = triton_policy(path), reference_policy(path).engine
    cuts = [{"top_k": 3}, {"top_p": 0.7, "min_p": 0.1}, {}, {"top_k": 2, "needs_kept": False}]
    asked = [replace(request, **cut) for request, cut in zip(requests(4, 4), cuts, strict=True)]
    stop = StopStrings(policy.tokenizer, [policy.tokenizer.decode(generate(eager, asked)[1].tokens[1:3])])
    asked[1] = replace(asked[1], stop=stop)
    for request in asked:
        policy.engine.submit(request)
    policy.engine.step()
    policy.engine.sleep()  # The rows leave, and come back with what they have.
    replies, expected = finish(policy.engine), generate(eager, asked)
    assert_same_replies(replies, expected)
    for reply, reference in zip(replies, expected, strict=True):
        assert (reply.kept_counts, reply.kept_ids) == (reference.kept_counts, reference.kept_ids)
    assert [len(reply.kept_counts) for reply in replies] == [4, 3, 0, 0]
    assert policy.gpu_parts["CUDA graphs"] == "on" and records[-1].replays


def test_shared_prompts_and_sessions_are_read_once(path, monkeypatch):
    graph_engine, eager = unchecked_engine(triton_policy(path)), reference_policy(path).engine
    prefilled, prompt = tokens_prefilled(graph_engine, monkeypatch), tiny.ids("abcabc1+2")
    replies = generate(graph_engine, [Request(prompt, 2, seed=n, session=n) for n in range(2)])
    turns = [Request([*prompt, *reply.tokens, 8, 9], 2, session=n) for n, reply in enumerate(replies)]
    assert replies[0].tokens != replies[1].tokens
    assert_same_replies(generate(graph_engine, turns), generate(eager, turns))
    assert prefilled == [len(prompt) - 1, 2 * 2]
    graph_engine.release(0)
    assert graph_engine._cache is not None
    graph_engine.release(1)
    assert graph_engine._cache is None


def test_a_full_cache_makes_requests_wait_or_be_read_again(path, monkeypatch):
    graph_engine = unchecked_engine(triton_policy(path), cache_tokens=21)
    prefilled, capacities, done = tokens_prefilled(graph_engine, monkeypatch), [], []
    asked = [Request(request.prompt, 7, seed=n, session=n) for n, request in enumerate(requests(3))]
    for request in asked:
        graph_engine.submit(request)
    while graph_engine.pending():
        done += graph_engine.step()
        capacities.append(graph_engine._cache.capacity)
    assert max(capacities) == 21 and len(prefilled) > 1
    assert_same_replies(
        sorted(done, key=lambda reply: reply.request_id), generate(reference_policy(path).engine, asked)
    )
    with pytest.raises(InputError, match="30 tokens does not fit"):
        generate(graph_engine, [Request([7] * 30, 1)])
    assert not graph_engine.pending()


def test_out_of_memory_shrinks_the_cache_and_loses_nothing(path, monkeypatch, caplog):
    grow = PagedCache._grow

    def grow_to_40(cache, capacity):
        if capacity > 40:
            raise torch.OutOfMemoryError
        grow(cache, capacity)

    monkeypatch.setattr(PagedCache, "_grow", grow_to_40)
    asked = [Request(tiny.ids(text), 4, seed=1) for text in ("abcdefgh1234", "1+2=3+4=5+6=", "hgfedcba9876")]
    replies = generate(unchecked_engine(triton_policy(path)), asked)
    assert_same_replies(replies, generate(reference_policy(path).engine, asked))
    assert "Out of memory in sampling" in caplog.text


def test_logits_that_are_not_finite_raise(path):
    policy = triton_policy(path)
    policy.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(unchecked_engine(policy), requests(1))


def test_the_sampler_copies_only_fp32_matrices_and_refreshes_them_in_place(path):
    policy = triton_policy(path, "lora.rank=2", "model.frozen_dtype=bfloat16")
    policy.models.policy.compute_dtype = torch.bfloat16
    sampler, own = Decoder(policy.models.policy, 2)._sampler, dict(policy.model.named_parameters())
    copies = {name: weight for name, weight in sampler.model.module.named_parameters() if weight is not own[name]}
    assert copies.keys() == policy.sampler_weights().keys()
    assert all(weight is own[name] for name, weight in policy.model.named_parameters())
    assert not set(sampler.model.module.modules()) & set(policy.model.modules())
    addresses = [weight.data_ptr() for weight in copies.values()]
    change_weights(policy)
    sampler.refresh()
    assert all(torch.equal(weight, own[name].bfloat16()) for name, weight in copies.items())
    assert sampler.is_current() and [weight.data_ptr() for weight in copies.values()] == addresses


token_lists = st.lists(st.lists(st.sampled_from([0, 1, 256]), max_size=5).map(np.array), max_size=5)


@given(token_lists, token_lists)
def test_lookup_finds_the_longest_remembered_beginning(remembered, wanted):
    cache = PagedCache(Shapes.of(tiny.model_config("llama")), torch.float32, DEVICE, 0)
    for owner, tokens in enumerate(remembered):
        cache.remember(owner, tokens, tokens)
    for tokens, found in zip(wanted, cache.lookup(wanted), strict=True):
        known = {tuple(other[:end]) for other in remembered for end in range(len(other) + 1)} | {()}
        assert tuple(found) == max((tuple(tokens[:end]) for end in range(6) if tuple(tokens[:end]) in known), key=len)
