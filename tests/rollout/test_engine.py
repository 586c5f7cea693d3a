"""The contract of an engine. `make test` holds the built-in one to it, and `make test-vllm` vLLM."""

import asyncio
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from forked_vllm import forked_vllm  # noqa: F401
from playing import Countdown, play
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ding_llm import InputError
from ding_llm.data import Experience, Problem, collate
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, generate
from ding_llm.rollout.stop_strings import StopStrings
from ding_llm.rollout.thinking import ReasoningMarks, ThinkingBudget

PROMPT = tiny.ids("abc1+2=")
(EXTRA_STOP,) = tiny.ids("h")
VLLM = "rollout.engine=vllm", "model.device=auto", "model.autocast=false", "vllm.kv_cache_gb=0.05"
GENERATION = {"top_k": 1, "repetition_penalty": 1.1, "temperature": 0.1, "eos_token_id": [EXTRA_STOP]}


@pytest.fixture
def model_dir(model_dir):
    return partial(model_dir, head_dim=32)  # The least that vLLM's attention takes.


@pytest.fixture(scope="module")
def started():
    """vLLM takes long to start, so there is one for each model."""
    engines = {}
    yield engines
    for engine in engines.values():
        engine.close()


@pytest.fixture(params=["fast", "plain", pytest.param("vllm", marks=pytest.mark.vllm)])
def make_policy(request, started, model_dir):
    def make(*overrides, path=None):
        path = path or model_dir()
        if request.param != "vllm":
            return LLMPolicy(tiny.config(path, f"model.fast_path={request.param == 'fast'}", *overrides))
        policy = LLMPolicy(tiny.config(path, *VLLM, *overrides))
        policy.engine = started[path] = started.get(path) or policy.engine
        assert not policy.engine.pending()
        policy.engine.update_weights(0, load(path).state_dict())
        return policy

    return make


@pytest.fixture
def policy(make_policy):
    return make_policy()


def load(path):
    return AutoModelForCausalLM.from_pretrained(path)


def assert_sampled_by(model, prompt, reply, temperature=1.0, version=None, tolerance=1e-4):
    """The reply's log-probs, or those of the tokens of one version, are the model's."""
    chosen = [version in (None, sampled_by) for sampled_by in reply.versions]
    expected = tiny.own_logprobs(model, Experience(prompt + reply.tokens, [0] * len(prompt) + chosen), temperature)
    tiny.assert_close(torch.tensor(reply.logprobs)[chosen], expected, tolerance)


@torch.no_grad()
def assert_sampled_within_sets(model, request, reply):
    """The reply's sets and log-probs are those of transformers' own warpers."""
    logits = model(torch.tensor([[*request.prompt, *reply.tokens[:-1]]])).logits[0, -len(reply.tokens) :]
    logits = MinPLogitsWarper(request.min_p)(None, logits / request.temperature)
    logits = TopPLogitsWarper(request.top_p)(None, TopKLogitsWarper(request.top_k or 256)(None, logits))
    sets = np.split(reply.kept_ids, np.cumsum(reply.kept_counts)[:-1])
    assert [sorted(ids) for ids in sets] == [row.isfinite().nonzero()[:, 0].tolist() for row in logits]
    expected = logits.log_softmax(-1)[range(len(logits)), reply.tokens]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def budget(tokens, opened_by_prompt=True):
    """For the tiny vocabulary, in which <system> opens the reasoning and <user> closes it."""
    tokenizer = tiny.make_tokenizer()
    backend = tokenizer.backend_tokenizer
    renamed = backend.to_str().replace("<system>", "<think>").replace("<user>", "</think>")
    marks = ReasoningMarks(type(tokenizer)(tokenizer_object=backend.from_str(renamed)))
    return ThinkingBudget(tokens, marks, opened_by_prompt)


def drain(engine):
    done = []
    while engine.pending():
        done += engine.step()
    return done


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(value, temperature, make_cfg):
    policy = LLMPolicy(make_cfg())
    engine = policy.engine
    policy.model.lm_head.register_forward_hook(lambda *args: args[2].index_fill(-1, torch.tensor(4), value))
    with pytest.raises(FloatingPointError, match="not finite"):
        generate(engine, [Request(PROMPT, 3, temperature)])


def test_greedy_matches_transformers_beside_a_sampled_request(policy):
    model = load(policy.cfg.model.path)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)[0, len(PROMPT) :]
    greedy, _ = generate(policy.engine, [Request(PROMPT, 8, 0, stop_ids=frozenset([tiny.EOS])), Request(PROMPT, 8)])
    assert greedy.tokens == expected.tolist()
    assert_sampled_by(model, PROMPT, greedy)


def test_each_request_has_its_own_temperature_in_its_log_probs(policy):
    requests = [Request(PROMPT, 12, temperature) for temperature in (0.3, 1.0, 2.0)]
    for request, reply in zip(requests, generate(policy.engine, requests), strict=True):
        assert_sampled_by(load(policy.cfg.model.path), PROMPT, reply, request.temperature)


def test_tokens_are_drawn_as_often_as_the_model_says(policy):
    replies = generate(policy.engine, [Request(PROMPT, 1, 0.3, seed) for seed in range(600)])
    expected = (load(policy.cfg.model.path)(torch.tensor([PROMPT])).logits[0, -1] / 0.3).softmax(-1)
    shares = np.bincount([reply.tokens[0] for reply in replies], minlength=len(expected)) / len(replies)
    assert shares == pytest.approx(expected.tolist(), abs=0.06)


def test_each_request_keeps_its_own_sets_beside_whole_and_greedy_ones(policy):
    cuts = [{"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.5}, {"top_k": 20, "top_p": 0.9, "min_p": 0.1}]
    requests = [Request(PROMPT, 20, 0.7, seed, **cut) for seed, cut in enumerate(cuts)]
    others = [Request(PROMPT, 20), Request(PROMPT, 20, top_k=10**6), Request(PROMPT, 20, 0, top_k=2, top_p=0.5)]
    *replies, unrecorded = generate(policy.engine, [*requests, *others, replace(requests[0], needs_kept=False)])
    model = load(policy.cfg.model.path)
    for request, reply in zip(requests, replies, strict=False):
        assert_sampled_within_sets(model, request, reply)
    for reply in replies[len(requests) :]:
        assert_sampled_by(model, PROMPT, reply)
        assert not reply.kept_counts and not reply.kept_ids
    assert unrecorded.tokens == replies[0].tokens and not unrecorded.kept_counts


def test_the_learner_scores_what_the_sampler_kept(make_policy):
    policy = make_policy("rollout.top_p=0.9", "rollout.top_k=20", "rollout.max_new_tokens=20", "train.lr=0")
    rows = policy.rollout([Problem("1+1=")]) + play(policy, 1, env=Countdown)
    for row in rows:
        row.advantages = row.action_mask * 1.0
        assert ((row.kept_counts > 0) == row.action_mask).all() and row.kept_counts.max() <= 20
    assert policy.forward(collate(rows))["logprob_gap"] < 1e-5
    bare = [replace(row, kept_counts=None, kept_ids=None, versions=None) for row in rows]
    assert policy.forward(collate(bare))["logprob_gap"] > 0.05


def test_the_engine_itself_ends_a_reply_at_a_stop_string(policy):
    request = Request(PROMPT, 60, seed=1, top_k=10)
    (whole,) = generate(policy.engine, [request])
    text = policy.tokenizer.decode(whole.tokens[17:20])
    length = next(end for end in range(60) if text in policy.tokenizer.decode(whole.tokens[:end]))
    policy.engine.submit(replace(request, stop=StopStrings(policy.tokenizer, ["never", text])))
    (reply,) = drain(policy.engine)
    assert (reply.tokens, reply.finish_reason) == (whole.tokens[:length], "stop")
    assert_sampled_within_sets(load(policy.cfg.model.path), request, reply)


def test_a_reply_goes_on_after_its_reasoning_is_closed(policy):
    opener, closer = (tiny.VOCAB.index(token) for token in ("<system>", "<user>"))
    requests = [Request(PROMPT, 30, seed=seed, thinking=budget(5)) for seed in range(6)]
    wholes = generate(policy.engine, [replace(request, thinking=None) for request in requests])
    replies, model = generate(policy.engine, requests), load(policy.cfg.model.path)
    for whole, reply in zip(wholes, replies, strict=True):
        is_open, expected = True, []
        for index, token in enumerate(reply.tokens[:-1]):
            expected += [index] if is_open and index >= 5 else []
            is_open = token == opener or (is_open and token != closer)
        assert reply.forced == expected and all(reply.tokens[index] == closer for index in expected)
        assert [index for index, version in enumerate(reply.versions) if version < 0] == expected
        assert reply.tokens[:5] == whole.tokens[:5] and len(reply.tokens) >= 29 and reply.finish_reason == "length"
        assert_sampled_by(model, PROMPT, reply, version=0)
    assert any(5 in reply.forced for reply in replies) and any(len(reply.forced) > 1 for reply in replies)


def test_samples_depend_on_their_seeds_alone(make_policy):
    problems = [Problem(f"{n}+1=", index=n, draw=n) for n in range(4)]

    def replies(problems, *overrides):
        return [reply.completion_ids for reply in make_policy(*overrides).rollout(problems)]

    together = replies(problems)
    assert len({tuple(tokens) for tokens in together}) == 16
    assert replies(problems, "rollout.max_concurrent_samples=3") == together
    assert replies(problems[2:3]) == together[8:12]
    assert replies(problems, "seed=1") != together
    assert replies([Problem("0+1=", draw=9)]) != together[:4]


def test_more_prompt_tokens_than_one_pass_takes_change_no_sample(policy):
    rng = np.random.default_rng(0)
    requests = [Request(rng.integers(3, len(tiny.VOCAB), 390).tolist(), 4, seed=seed) for seed in range(44)]
    together = generate(policy.engine, requests)
    assert [reply.tokens for reply in together] == [
        generate(policy.engine, [request])[0].tokens for request in requests
    ]


def test_short_request_overtakes_a_long_one(policy):
    engine = policy.engine
    slow = engine.submit(Request(PROMPT, 100))
    assert engine.step() == []
    quick = engine.submit(Request(PROMPT[:3], 2))
    assert [reply.request_id for reply in drain(engine)] == [quick, slow]


def test_abort_returns_what_was_sampled_and_spares_the_rest(policy):
    engine = policy.engine
    alone = generate(engine, [Request(PROMPT, 40, seed=2)])[0]
    first, _ = (engine.submit(Request(PROMPT, 40, seed=seed)) for seed in (1, 2))
    engine.step()
    waiting = engine.submit(Request(PROMPT, 40))
    cut = engine.abort(first)
    assert cut.finish_reason == "abort" and 0 < len(cut.tokens) == len(cut.logprobs) == len(cut.versions) < 40
    assert engine.abort(waiting).tokens == [] and engine.abort(first) is None
    assert [reply.tokens for reply in drain(engine)] == [alone.tokens]


def test_sleep_changes_no_reply(policy):
    expected = generate(policy.engine, [Request(PROMPT, 5)])[0].tokens
    policy.engine.sleep()
    assert generate(policy.engine, [Request(PROMPT, 5)])[0].tokens == expected


def test_weights_can_change_in_flight(policy, model_dir):
    engine, other = policy.engine, load(model_dir(seed=1))
    engine.submit(Request(PROMPT, 30))
    engine.step()
    engine.update_weights(7, other.state_dict())
    engine.submit(Request(PROMPT, 30, seed=1))
    old, new = sorted(drain(engine), key=lambda reply: reply.request_id)
    before = old.versions.count(0)
    assert 0 < before <= 16 and old.versions[before:] == [7] * (30 - before) and new.versions == [7] * 30
    assert_sampled_by(load(model_dir()), PROMPT, old, version=0)
    for reply in (old, new):
        assert_sampled_by(other, PROMPT, reply, version=7)


def test_nothing_cached_outlives_the_weights(policy, model_dir):
    engine, other = policy.engine, load(model_dir(seed=1))
    shared = tiny.ids("abc 12+34=?\n" * 25)  # Over two blocks of vLLM's cache, even of its largest.
    generate(engine, [Request([*shared, 7], 2, session=1)])
    engine.submit(Request([*shared, 8], 30))
    engine.step()
    engine.update_weights(1, other.state_dict())
    engine.submit(Request([*shared, 9], 30, session=1))
    for last, reply in zip((8, 9), sorted(drain(engine), key=lambda reply: reply.request_id), strict=True):
        assert_sampled_by(other, [*shared, last], reply, version=1)


def test_episodes_of_several_turns_have_their_true_context(policy):
    rows, model = play(policy, 2, env=lambda: Countdown(8)), load(policy.cfg.model.path)
    assert [len(row.turns) for row in rows] == [8] * 8 and not policy.engine.pending()
    for row in rows:
        tiny.assert_close(torch.tensor(row.logprobs[row.action_mask]), tiny.own_logprobs(model, row))


def test_cache_is_reclaimed_while_the_engine_stays_busy(make_cfg):
    engine = LLMPolicy(make_cfg("rollout.max_concurrent_samples=4")).engine
    requests = [Request(tiny.ids(f"abc{n:03}+++"), 3 + n % 5, seed=n) for n in range(80)]
    for request in requests:
        engine.submit(request)
    capacity, done = 0, []
    while engine.pending():
        done += engine.step()
        capacity = max(capacity, engine._decoder._pool.capacity)
    assert capacity <= 2 * 4 * 16 and engine._decoder._pool.capacity == 0
    done.sort(key=lambda reply: reply.request_id)
    assert [reply.tokens for reply in done] == [generate(engine, [request])[0].tokens for request in requests]


@pytest.mark.parametrize("make_policy", ["fast", "plain"], indirect=True)
def test_interrupted_sampling_leaves_the_engine_usable(policy):
    expected = generate(policy.engine, [Request(PROMPT, 5)])[0].tokens

    def interrupt(*args):
        raise KeyboardInterrupt

    with policy.model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        generate(policy.engine, [Request(PROMPT, 5)])
    assert generate(policy.engine, [Request(PROMPT, 5)])[0].tokens == expected


def test_works_inside_a_running_event_loop(policy):
    async def cell():
        return policy.rollout([Problem("1+1=")])

    assert len(asyncio.run(cell())) == 4


def test_context_cuts_a_reply_and_refuses_a_prompt_that_fills_it(make_policy, model_dir):
    path = model_dir("gpt2", max_position_embeddings=16, num_attention_heads=1, scale_attn_by_inverse_layer_idx=False)
    engine = make_policy(path=path).engine
    reply = generate(engine, [Request(PROMPT, 50)])[0]
    assert (len(reply.tokens), reply.finish_reason) == (16 - len(PROMPT), "length")
    assert_sampled_by(load(path), PROMPT, reply)
    assert len(generate(engine, [Request([5] * 15, 5)])[0].tokens) == 1
    with pytest.raises(InputError, match="context of 16"):
        generate(engine, [Request(PROMPT, 5), Request([5] * 16, 5)])
    with pytest.raises(InputError, match="own tokenizer"):
        engine.submit(Request([500], 5))
    assert engine.pending() == 0


def test_every_declared_stop_token_ends_a_reply(make_policy, model_dir):
    policy = make_policy("rollout.max_new_tokens=400", path=model_dir(generation=GENERATION))
    replies = policy.rollout([Problem("1+1=")], 24)
    assert {reply.tokens[-1] for reply in replies} == {tiny.EOS, EXTRA_STOP}
    for reply in replies:
        assert reply.finish_reason == "stop" and "h" not in reply.completion
        assert not {tiny.EOS, EXTRA_STOP} & set(reply.completion_ids[:-1])


def test_generation_config_is_not_inherited_but_is_saved_again(make_policy, model_dir):
    policies = [make_policy(path=path) for path in (model_dir(), model_dir(generation=GENERATION))]
    requests = [Request(PROMPT, 40, seed=seed) for seed in range(8)]
    plain, configured = ([reply.tokens for reply in generate(policy.engine, requests)] for policy in policies)
    assert configured == plain and len({tuple(tokens) for tokens in plain}) == 8
    assert {tiny.EOS, EXTRA_STOP} <= {token for tokens in configured for token in tokens[:-1]}
    policies[1].save_model("saved")
    assert load("saved").generation_config.top_k == 1
