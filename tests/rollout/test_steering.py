"""Stop strings, thinking budgets and the other sampling options, from a caller down to the rows."""

from importlib.resources import files

import playing
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data import Problem, collate, split_reasoning
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request
from ding_llm.rollout.metrics import longest_reply, rollout_metrics
from ding_llm.rollout.stop_strings import StopStrings
from ding_llm.rollout.thinking import ReasoningMarks

HARMONY_CLOSE = "<|end|><|start|>assistant<|channel|>final<|message|>"
PIECES = ["a", "b", "▁", "▁a", "ab", "b▁a", "é"]


def sentence_pieces():
    """As Llama 2's: it strips the first space, and spells rare characters in bytes."""
    vocabulary = [*PIECES, *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


SPELLINGS = [[index] for index in range(len(PIECES))] + [[len(PIECES) + b for b in c.encode()] for c in "語😀\n"]


@given(
    st.lists(st.sampled_from(SPELLINGS), max_size=25),
    st.lists(st.text("ab é語😀\n", min_size=1, max_size=3), min_size=1, max_size=3),
    st.integers(1, 5),
)
def test_a_reply_ends_at_the_first_token_whose_text_has_a_stop_string(spellings, strings, burst):
    tokenizer, tokens = sentence_pieces(), [token for spelling in spellings for token in spelling]
    texts = [tokenizer.decode(tokens[:end]) for end in range(len(tokens) + 1)]
    expected = next((end for end, text in enumerate(texts) if any(string in text for string in strings)), None)
    stop = StopStrings(tokenizer, strings)
    ends = (stop.end(tokens[: checked + burst], checked) for checked in range(0, len(tokens), burst))
    assert next(filter(None, ends), None) == expected
    if expected:
        text = texts[expected]
        end = min(text.index(string) + len(string) for string in strings if string in text)
        assert stop.overshoot(tokens, expected) == text[end:]


@pytest.fixture
def scripted(tmp_path):
    def make(script, *overrides, template="qwen3", added=()):
        path = playing.save_text_model(tmp_path / template, template)
        policy = LLMPolicy(tiny.config(path, "rollout.max_new_tokens=99", "rollout.samples_per_prompt=1", *overrides))
        policy.tokenizer.add_tokens(list(added))
        policy.engine = playing.ScriptedEngine(policy.tokenizer, script)
        return policy

    return make


def test_rewards_see_up_to_the_stop_string_and_the_next_turn_continues_the_sampled_ids(scripted):
    policy = scripted(lambda prompt: "7</a>!?more", "rollout.stop=</a>", template="smollm2", added=[">!?"])
    (row,) = policy.rollout([Problem("Q")])
    assert (row.completion, row.finish_reason) == ("7</a>", "stop")
    assert playing.shown(policy.tokenizer, row).endswith("«7</a>!?»")

    async def twice(episode):
        assert (await episode.reply()).message["content"] == "7</a>"
        episode.messages.append({"role": "user", "content": "Again"})
        assert (await episode.reply(stop=[], top_p=1, top_k=-1, repetition_penalty=1)).text == "7</a>!?more"
        episode.messages.append({"role": "user", "content": "Last"})
        assert (await episode.reply(stop="7")).text == "7"

    (row,) = playing.play(policy, [Problem("Q")], workflow=twice)
    text = playing.shown(policy.tokenizer, row)
    assert "«7</a>!?»<|im_end|>\n<|im_start|>user\nAgain" in text and text.endswith("«7»")
    assert [turn["finish_reason"] for turn in row.turns] == ["stop"] * 3


@pytest.mark.parametrize(
    ("template", "opener", "closing"),
    [
        ("qwen3", "<think>", "\n</think>\n\n"),
        ("qwen3_5_think", "", "\n</think>\n\n"),
        ("deepseek_r1_distill", "", "</think>"),
        ("gptoss", "<|channel|>analysis<|message|>", HARMONY_CLOSE),
    ],
)
def test_the_models_own_closing_is_forced_and_is_no_action(template, opener, closing, scripted):
    policy = scripted(lambda prompt: "42" if prompt.endswith(closing) else f"{opener}abcdefgh", template=template)
    tokenizer = policy.tokenizer
    budget, forced = (len(tokenizer.encode(text, add_special_tokens=False)) for text in (f"{opener}abc", closing))

    async def once(episode):
        await episode.reply(thinking_tokens=budget)

    rows = policy.rollout([Problem("Q")], thinking_tokens=budget) + playing.play(policy, [Problem("Q")], workflow=once)
    for row in rows:
        assert playing.shown(tokenizer, row).endswith(f"«{opener}abc»{closing}«42<|im_end|>»")
        reasoning, answer = split_reasoning(row.completion)
        assert (reasoning, answer.strip(), row.finish_reason) == ("abc", "42", "stop")
        assert ((row.versions >= 0) == row.action_mask).all() and ((row.logprobs < 0) == row.action_mask).all()
        assert longest_reply(row) == budget + forced + 3
    metrics = rollout_metrics(rows, 0)
    assert (metrics["sampled_tokens"], metrics["forced_tokens"]) == (2 * (budget + 3), 2 * forced)


@pytest.mark.parametrize(
    ("template", "said", "options", "expected", "reason"),
    [
        ("qwen3", "<think>a</think>bcdefghi", {"thinking_tokens": 18}, "«<think>a</think>bcdefghi<|im_end|>»", "stop"),
        ("qwen3", "No thought", {"thinking_tokens": 2}, "«No thought<|im_end|>»", "stop"),
        ("qwen3", "<think>a", {"thinking_tokens": 0}, "«<think>»\n</think>\n\n«42<|im_end|>»", "stop"),
        ("qwen3_5_think", "abc", {"thinking_tokens": 0}, "\n</think>\n\n«42<|im_end|>»", "stop"),
        ("qwen3_5_think", "a\n</think>b", {"thinking_tokens": 5}, "«a\n</t»hink>\n\n«42<|im_end|>»", "stop"),
        ("qwen3_5_think", "abc", {"thinking_tokens": 2, "stop": ["\n", "4"]}, "«ab»\n</think>\n\n«4»", "stop"),
        ("qwen3_5_think", "abc", {"thinking_tokens": 2, "max_new_tokens": 14}, "«ab»\n</think>\n\n«4»", "length"),
        ("qwen3_5_think", "abc", {"thinking_tokens": 2, "max_new_tokens": 13}, "«ab»", "length"),
        ("qwen3_5_think", "abc", {"thinking_tokens": 0, "max_new_tokens": 2}, "«ab»", "length"),
    ],
)
def test_a_budget_closes_only_what_is_open_and_fits(template, said, options, expected, reason, scripted):
    policy = scripted(lambda prompt: "42" if prompt.endswith("</think>\n\n") else said, template=template)
    (row,) = policy.rollout([Problem("Q")], **options)
    assert playing.shown(policy.tokenizer, row).endswith(expected) and row.finish_reason == reason


@pytest.mark.slow
def test_every_template_that_names_reasoning_has_a_closing_that_rewards_understand(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(playing.save_text_model(tmp_path, None))
    tokenizer.add_tokens(["<|channel>", "<channel|>"])  # Some of Gemma 4's templates write no reasoning.
    found = {}
    for file in files("trl").joinpath("chat_templates").iterdir():
        source = tokenizer.chat_template = file.read_text(encoding="utf-8")
        if file.name.endswith(".jinja") and any(mark in source for mark in ("<think>", "<|channel", "[THINK]")):
            closing = tokenizer.decode(ReasoningMarks(tokenizer).closing([]))
            assert ("<channel|>" in closing) == ("<|channel>" in source), file.name
            found[file.name] = split_reasoning(f"a{closing}b").answer.strip()
    assert len(found) > 10 and set(found.values()) == {"b"}, found


def test_forced_tokens_leave_no_gap_and_no_cache(tmp_path):
    path = playing.save_text_model(tmp_path, "qwen3_5_think")
    settings = "rollout.thinking_tokens=3", "rollout.max_new_tokens=20", "rollout.top_p=0.9"
    policy = LLMPolicy(tiny.config(path, *settings, "rollout.max_concurrent_samples=2"))
    rows = policy.rollout([Problem("Q")])
    for row in rows:
        row.advantages = row.action_mask * 1.0
        assert "\n</think>\n\n" in row.completion and 100 < row.kept_counts.max() <= 256
    assert policy.forward(collate(rows))["logprob_gap"] < 1e-5 and not policy.engine._sessions


def test_what_cannot_be_done_is_refused(make_cfg, scripted):
    policy = LLMPolicy(make_cfg())
    for options, message in [
        ({"thinking_tokens": 3}, "cannot close this model's reasoning"),
        ({"topp": 0.9}, "no option 'topp'. Did you mean 'top_p'"),
        ({"top_p": 2}, "top_p=2"),
        ({"repetition_penalty": 1.1}, "refused at any value but 1"),
    ]:
        with pytest.raises(InputError, match=message):
            policy.rollout([Problem("1")], **options)
    assert not policy.has_engine
    with pytest.raises(InputError, match="engine does not tell which tokens"):
        scripted(lambda prompt: "a").rollout([Problem("Q")], top_k=5)
    with pytest.raises(ValueError, match="top_p above 0"):
        Request([1], 1, top_p=0)


def test_a_collectors_config_a_problem_and_a_step_each_set_options(make_cfg):
    policy = LLMPolicy(make_cfg("rollout.top_k=9"))
    problems = [Problem("1", settings={"rollout_args": args}) for args in ({}, {"top_k": 2}, {"top_k": -1, "stop": []})]

    def largest_sets(*overrides, **collect_kwargs):
        ctx = OnlineRLContext(problems=problems, collect_kwargs=collect_kwargs)
        mw.rollout_collector(make_cfg(*overrides), policy)(ctx)
        return [0 if row.kept_counts is None else row.kept_counts.max() for row in ctx.rollouts[::4]]

    assert largest_sets() == [0, 2, 0]
    assert largest_sets("rollout.top_k=5") == [5, 2, 0]
    assert largest_sets(top_k=3) == [3, 3, 3]


def evaluated(cfg, policy=None):
    ctx = OnlineRLContext()
    mw.interaction_evaluator(cfg, policy or LLMPolicy(cfg), tiny.rows(4), reward=tiny.share_of_a).evaluate(ctx)
    assert all(row.kept_counts is None for row in ctx.eval_output["sampled"])
    return [[row.completion_ids for row in ctx.eval_output[kind]] for kind in ("sampled", "greedy")]


def test_evaluation_has_its_own_settings_and_seed(make_cfg):
    sampled, greedy = evaluated(make_cfg())
    assert sampled != greedy and evaluated(make_cfg("seed=5"))[0] == sampled != evaluated(make_cfg("eval.seed=5"))[0]
    for setting in ("eval.top_k=1", "eval.top_p=0.01", "eval.min_p=1", "eval.temperature=0", "rollout.top_k=1"):
        assert evaluated(make_cfg(setting))[0] == greedy, setting
    assert evaluated(make_cfg("rollout.top_k=1", "eval.top_k=-1"))[0] == sampled
    assert evaluated(make_cfg("eval.max_new_tokens=2")) == [[ids[:2] for ids in kind] for kind in (sampled, greedy)]


def test_a_policy_whose_rollout_takes_no_options_is_still_evaluated(make_cfg):
    class Own(LLMPolicy):
        def rollout(self, problems, samples_per_prompt, temperature, max_new_tokens):
            return super().rollout(problems, samples_per_prompt, temperature, max_new_tokens)

    assert evaluated(make_cfg(), Own(make_cfg())) == evaluated(make_cfg())
