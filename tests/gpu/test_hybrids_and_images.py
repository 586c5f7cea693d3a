"""Recurrent states and images in the graph engine, and images in the Triton learner."""

import pytest
import tiny
import tiny_vision
from gpu_path import ANY_DEVICE, DEVICE, assert_same_replies, reference_policy, scored_by, triton_policy
from recorded_graphs import record_graphs

from ding_llm import InputError
from ding_llm.data import Experience
from ding_llm.model.image_processor import image_processor
from ding_llm.rollout import Request, generate
from ding_llm.rollout.graph import decoder
from ding_llm.rollout.graph.engine import GraphEngine
from ding_llm.rollout.stop_strings import StopStrings

pytestmark = ANY_DEVICE
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}
PROMPT = tiny.ids("abcabc1+2=")


@pytest.mark.parametrize("ending", ["stop token", "stop string"])
def test_a_session_goes_on_from_its_state(ending, model_dir, monkeypatch):
    path = model_dir("qwen3_5_text", **SMALL)
    policy, reference = triton_policy(path), reference_policy(path)
    (whole,) = generate(reference.engine, [Request(PROMPT, 4, seed=1)])
    second = whole.tokens[1]
    stop = {"stop_ids": frozenset([second])}
    if ending == "stop string":
        stop = {"stop": StopStrings(policy.tokenizer, (tiny.VOCAB[second],))}
    graph_engine = GraphEngine(decoder.Decoder(policy.models.policy, 2), 512)
    (first,) = generate(graph_engine, [Request(PROMPT, 4, seed=1, session=1, **stop)])
    assert first.tokens == whole.tokens[:2]

    read, attend_to_cache = [], decoder.attend_to_cache
    monkeypatch.setattr(
        decoder,
        "attend_to_cache",
        lambda plan, query, *rest: read.append(len(query)) or attend_to_cache(plan, query, *rest),
    )
    request = Request(PROMPT + first.tokens + tiny.ids("3+4"), 2, session=1)
    (reply,) = generate(graph_engine, [request])
    assert reply.logprobs == pytest.approx(scored_by(policy.model, request, reply), abs=1e-4)
    # The device has gone on past a stop string, so that reply is read again.
    assert read == [3 if ending == "stop token" else 5]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["qwen3_5", "gemma4"])
def test_images_are_sampled_from_and_trained_on_as_in_the_reference(architecture, monkeypatch):
    if DEVICE.type == "cpu":
        record_graphs(monkeypatch)
    monkeypatch.setattr(decoder, "PREFILL_TOKENS", 6)
    path = tiny_vision.save_model("model", architecture)
    policy, reference = triton_policy(path), reference_policy(path)
    processor = image_processor(policy.models.source, policy.cfg)
    requests = []
    for seed in range(2):
        prompt, spans = tiny_vision.tokens_and_spans(policy.tokenizer, processor, "abc", tiny_vision.image(seed), "1=")
        requests.append(Request(prompt, 3, seed=seed, images=spans))
    replies = generate(policy.engine, requests)
    assert_same_replies(replies, generate(reference.engine, requests))
    assert isinstance(policy.engine, GraphEngine) and set(policy.gpu_parts.values()) == {"on"}

    rows = []
    for request, reply in zip(requests, replies, strict=True):
        mask = [0] * len(request.prompt) + [1] * len(reply.tokens)
        rows.append(Experience(request.prompt + reply.tokens, mask, advantages=mask, images=request.images))
    tiny.assert_close(tiny.gradient_of(policy, rows)[0], tiny.gradient_of(reference, rows)[0])
    with pytest.raises(InputError, match="ends on an image"):
        policy.engine.submit(Request(prompt[: spans[0].stop], 1, images=spans))
