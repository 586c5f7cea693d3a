"""Images and multimodal wrappers, against the forward of the class in which each model is published."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import tiny
import tiny_vision
import torch
from tiny import assert_close

from ding_llm import InputError
from ding_llm.data import Experience, collate
from ding_llm.data.images import ImageSpan
from ding_llm.model.image_processor import image_processor
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.microbatch import Splitter
from ding_llm.rollout import Request, generate
from ding_llm.rollout.eager import shared_decoder

FIRST, SECOND, TALL = tiny_vision.image(0), tiny_vision.image(1), tiny_vision.image(2, (16, 32))
# The first two differ only in their image.
PROMPTS = [("abc", FIRST, "1+2="), ("abc", SECOND, "1+2="), ("abc", FIRST, "1", TALL, "2", FIRST, "?"), ("abc1+2=",)]


@pytest.fixture(scope="module")
def vision_dir(tmp_path_factory):
    return functools.cache(lambda name="qwen3_vl": tiny_vision.save_model(tmp_path_factory.mktemp("vision"), name))


def prompts_of(policy):
    """The ids and spans of each of `PROMPTS` that the model takes."""
    source = policy.models.source
    if not source.takes_images:
        return [(tiny.ids(text), []) for text in ("abc1+2=", "abc3+4=")]
    processor = image_processor(source, policy.cfg)
    return [tiny_vision.tokens_and_spans(policy.tokenizer, processor, *pieces) for pieces in PROMPTS]


def experiences_of(policy, samples=2):
    rng, rows = np.random.default_rng(0), []
    for group, (prompt, spans) in enumerate(prompts_of(policy)):
        for _ in range(samples):
            mask = np.arange(len(prompt) + 5) >= len(prompt)
            tokens = [*prompt, *rng.integers(7, 29, 5)]
            rows.append(Experience(tokens, mask, group=group, advantages=mask * rng.normal(), images=spans))
    return rows


def sample(policy, samples=2):
    """Replies to the prompts as experiences, without any that hold a token which the wrapper would take for media."""
    media = frozenset(range(len(tiny.VOCAB), len(policy.tokenizer)))
    requests = [
        Request(prompt, 5, 0.7, seed, media, images=spans)
        for prompt, spans in prompts_of(policy)
        for seed in range(samples)
    ]
    rows = []
    for request, reply in zip(requests, generate(policy.engine, requests), strict=True):
        length = len(reply.tokens) - (reply.finish_reason == "stop")
        mask = [0] * len(request.prompt) + [1] * length
        logprobs = [0] * len(request.prompt) + reply.logprobs[:length]
        rows.append(Experience(request.prompt + reply.tokens[:length], mask, logprobs, images=list(request.images)))
    return rows


def assert_gradient_matches(policy, own_model):
    rows = experiences_of(policy)
    logprobs = [tiny_vision.own_logprobs(own_model, row) for row in rows]
    total = sum(row.advantages[-1] * values.sum() for row, values in zip(rows, logprobs, strict=True))
    trained = {name for name, weight in policy.model.named_parameters() if weight.requires_grad}
    weights = [weight for name, weight in own_model.named_parameters() if name in trained]
    gradients = torch.autograd.grad(-total / sum(map(len, logprobs)), weights, materialize_grads=True)
    batch = dict(collate(rows).items())
    batch["temperature"] = batch["temperature"].nan_to_num(1)
    torch.testing.assert_close(
        Splitter(batch).logprobs(policy.models.learner), torch.stack(logprobs), rtol=1e-4, atol=0
    )
    assert_close(tiny.gradient_of(policy, rows)[0], torch.cat([gradient.flatten() for gradient in gradients]))


def assert_sampler_matches(policy, own_model):
    rows = sample(policy)
    with torch.no_grad():
        expected = torch.cat([tiny_vision.own_logprobs(own_model, row, 0.7) for row in rows])
    assert_close(torch.cat([torch.tensor(row.logprobs[row.action_mask]) for row in rows]), expected)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("architecture", [*tiny_vision.ARCHITECTURES, *tiny_vision.TEXT_ONLY])
def test_learner_and_engine_match_transformers(architecture, fast, vision_dir, monkeypatch):
    monkeypatch.setattr(shared_decoder, "_PREFILL_TOKENS", 6)
    path = vision_dir(architecture)
    settings = f"model.fast_path={fast}", "rollout.max_concurrent_samples=5", "train.balance_coef=0"
    policy = LLMPolicy(tiny.config(path, *settings))
    assert policy.models.policy.shares_prefixes == fast
    own_model = tiny_vision.load_model(path, attn_implementation="eager")
    assert_gradient_matches(policy, own_model)
    assert_sampler_matches(policy, own_model)


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_vl", "gemma3"])
def test_a_trained_tower_gets_its_gradient_through_held_prefixes(architecture, vision_dir):
    settings = "model.train_vision=true", "train.tokens_per_microbatch=12", "train.activation_checkpointing=true"
    policy = LLMPolicy(tiny.config(vision_dir(architecture), *settings))
    assert all(weight.requires_grad for weight in policy.model.parameters())
    assert_gradient_matches(policy, tiny_vision.load_model(vision_dir(architecture), attn_implementation="eager"))


def test_an_image_is_encoded_once_for_sampling_and_training(vision_dir):
    policy = LLMPolicy(tiny.config(vision_dir(), "train.tokens_per_microbatch=12"))
    calls = []
    policy.model.model.visual.register_forward_hook(lambda *args: calls.append(1))
    sample(policy, samples=8)
    policy.forward(collate(experiences_of(policy, samples=8)))
    assert len(calls) == 3


def test_new_weights_of_the_tower_are_used(vision_dir):
    policy = LLMPolicy(tiny.config(vision_dir()))
    sample(policy)
    other = tiny_vision.load_model(tiny_vision.save_model("other", "qwen3_vl", seed=1))
    policy.engine.update_weights(1, other.state_dict())
    assert_sampler_matches(policy, other)


@pytest.mark.parametrize("architecture", ["qwen3_vl", "gemma4"])
def test_a_placeholder_that_the_model_sampled_is_no_image(architecture, vision_dir):
    results = []
    for fast in (True, False):
        policy = LLMPolicy(tiny.config(vision_dir(architecture), f"model.fast_path={fast}"))
        rows = experiences_of(policy)
        for row in rows:
            row.tokens[-3] = tiny_vision.IMAGE
        results.append(tiny.gradient_of(policy, rows)[0])
    assert_close(*results)


@pytest.mark.parametrize("architecture", ["qwen3_vl", "idefics3"])
def test_placeholders_that_do_not_fit_their_image_are_an_error(architecture, vision_dir):
    policy = LLMPolicy(tiny.config(vision_dir(architecture)))
    row = experiences_of(policy)[0]
    ((image, start, stop),) = row.images
    with pytest.raises(InputError, match="placeholders for an image"):
        policy.forward(collate([replace(row, images=[ImageSpan(image, start, stop - 1)])]))


@pytest.mark.parametrize("fast", [True, False])
def test_a_text_model_refuses_images(fast, make_cfg):
    policy = LLMPolicy(make_cfg(f"model.fast_path={fast}"))
    row = tiny.experiences()[0]
    row.images = [ImageSpan(FIRST, 1, 2)]
    with pytest.raises(InputError, match="takes none"):
        policy.forward(collate([row]))
    with pytest.raises(InputError, match="takes none"):
        generate(policy.engine, [Request(tiny.ids("abc"), 2, images=row.images)])


def test_chunks_hold_their_images_whole():
    tree = PrefixTree([np.array([1, 2, -5, -5, 3, -5, 4, 5, 6, -7, -7, 8])])
    chunks = [tree.tokens[chunk].tolist() for chunk in tree.chunks(np.arange(len(tree)), 3)]
    assert chunks == [[1, 2, -5, -5, 3, -5], [4, 5, 6], [-7, -7, 8]]
