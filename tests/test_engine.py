import asyncio

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.data import Experience, Problem
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request, generate
from ding_llm.rollout.sampler import sample

PROMPT = tiny.ids("abc1+2=")


@pytest.fixture(params=[True, False], ids=["fast", "plain"])
def policy(request, make_cfg):
    return LLMPolicy(make_cfg(f"model.fast_path={request.param}"))


def drain(engine):
    done = []
    while engine.pending():
        done += engine.step()
    return done


def test_sampler_follows_the_distribution_and_never_picks_a_forbidden_token():
    logits = torch.tensor([-torch.inf, 0.0, 1.0, -torch.inf, 2.0, -torch.inf])
    points = [*(np.arange(1000) / 1000).tolist(), float(np.nextafter(1, 0))]
    tokens, logprobs = sample(logits.expand(1001, -1), [0.5] * 1001, points)
    expected = (logits / 0.5).softmax(-1)
    assert set(tokens) == {1, 2, 4}
    assert np.bincount(tokens, minlength=6) / 1001 == pytest.approx(expected.numpy(), abs=0.002)
    assert logprobs == pytest.approx(expected.log()[tokens].tolist(), abs=1e-6)


def test_nan_logits_are_an_error():
    with pytest.raises(FloatingPointError, match="not finite"):
        sample(torch.full((1, 4), torch.nan), [1.0], [0.5])


def test_greedy_matches_transformers_beside_a_sampled_request(policy):
    model = AutoModelForCausalLM.from_pretrained(policy.cfg.model.path)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)[0, len(PROMPT) :]
    greedy, _ = generate(policy.engine, [Request(PROMPT, 8, 0, stop_ids=frozenset([tiny.EOS])), Request(PROMPT, 8)])
    assert greedy.tokens == expected.tolist()


def test_samples_depend_on_their_seeds_alone(make_cfg):
    problems = [Problem(f"{n}+1=", index=n, draw=n) for n in range(4)]

    def replies(problems, *overrides):
        return [each.completion_ids for each in LLMPolicy(make_cfg(*overrides)).rollout(problems)]

    together = replies(problems)
    assert len({tuple(each) for each in together}) == 16
    assert replies(problems, "rollout.max_concurrent_samples=3") == together
    assert replies(problems[2:3]) == together[8:12]
    assert replies(problems, "seed=1") != together
    assert replies([Problem("0+1=", draw=9)]) != together[:4]


def test_short_request_overtakes_a_long_one(policy):
    engine = policy.engine
    slow = engine.submit(Request(PROMPT, 100))
    assert engine.step() == []
    quick = engine.submit(Request(PROMPT[:3], 2))
    assert [each.request_id for each in drain(engine)] == [quick, slow]


def test_abort_returns_what_was_sampled_and_spares_the_rest(policy):
    engine = policy.engine
    alone = generate(engine, [Request(PROMPT, 40, seed=2)])[0]
    first, _ = (engine.submit(Request(PROMPT, 40, seed=seed)) for seed in (1, 2))
    engine.step()
    waiting = engine.submit(Request(PROMPT, 40))
    partial = engine.abort(first)
    assert partial.finish_reason == "abort" and 0 < len(partial.tokens) < 40
    assert engine.abort(waiting).tokens == [] and engine.abort(first) is None
    assert [each.tokens for each in drain(engine)] == [alone.tokens]


def test_weights_can_change_in_flight(policy, model_dir):
    engine, other = policy.engine, AutoModelForCausalLM.from_pretrained(model_dir(seed=1))
    engine.submit(Request(PROMPT, 30))
    engine.step()
    engine.update_weights(7, other.state_dict())
    engine.submit(Request(PROMPT, 30, seed=1))
    old, new = sorted(drain(engine), key=lambda each: each.request_id)
    assert old.versions == [0] * 16 + [7] * 14 and new.versions == [7] * 30
    for reply in (old, new):
        fresh = [version == 7 for version in reply.versions]
        expected = tiny.own_logprobs(other, Experience(PROMPT + reply.tokens, [0] * len(PROMPT) + fresh))
        tiny.assert_close(torch.tensor(reply.logprobs)[fresh], expected)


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
    done.sort(key=lambda each: each.request_id)
    assert [each.tokens for each in done] == [generate(engine, [request])[0].tokens for request in requests]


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


def test_context_cuts_a_reply_and_refuses_a_prompt_that_fills_it(model_dir):
    engine = LLMPolicy(tiny.config(model_dir("gpt2", max_position_embeddings=16))).engine
    reply = generate(engine, [Request(PROMPT, 50)])[0]
    assert (len(reply.tokens), reply.finish_reason) == (16 - len(PROMPT), "length")
    with pytest.raises(InputError, match="context of 16"):
        generate(engine, [Request(PROMPT, 5), Request([5] * 16, 5)])
    with pytest.raises(InputError, match="own tokenizer"):
        engine.submit(Request([500], 5))
    assert engine.pending() == 0


def test_p13_every_declared_stop_token_ends_a_reply(model_dir):
    (extra,) = tiny.ids("h")
    policy = LLMPolicy(tiny.config(model_dir(generation={"eos_token_id": [extra]}), "rollout.max_new_tokens=400"))
    replies = policy.rollout([Problem("1+1=")], 24)
    assert {each.tokens[-1] for each in replies} == {tiny.EOS, extra}
    for each in replies:
        assert each.finish_reason == "stop" and "h" not in each.completion
        assert not {tiny.EOS, extra} & set(each.completion_ids[:-1])


def test_p19_generation_config_is_not_inherited_but_is_saved_again(model_dir):
    inherited = {"top_k": 1, "repetition_penalty": 1.1, "temperature": 0.1, "eos_token_id": tiny.EOS}
    policies = [LLMPolicy(tiny.config(path)) for path in (model_dir(), model_dir(generation=inherited))]
    plain, configured = ([each.completion_ids for each in policy.rollout([Problem("1+1=")])] for policy in policies)
    assert configured == plain and len({tuple(each) for each in plain}) == 4
    policies[1].save_model("saved")
    assert AutoModelForCausalLM.from_pretrained("saved").generation_config.top_k == 1
