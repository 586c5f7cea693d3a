"""A teacher that is the policy with a hint, against transformers' own forward."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import playing
import pytest
import tiny
import tiny_vision
import torch
from tiny import assert_close, own_logprobs
from transformers import AutoModelForCausalLM

from ding_llm import InputError, recipes
from ding_llm import middleware as mw
from ding_llm.data import Experience, Problem, collate
from ding_llm.data.hints import HintTemplate, HintWriter
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy

DISTIL = "algorithm.name=on_policy_distill", "algorithm.teacher_hint=hint", "train.lr=1e-2"


def taught(policy, rows):
    ctx = OnlineRLContext()
    ctx.trajectories = rows
    mw.hinted_teacher(policy.cfg, policy)(ctx)
    return ctx


def teacher_logprobs(row):
    return torch.tensor(row.extras["teacher_logprobs"][row.action_mask])


def after(prompt, row):
    """The row from its first action on, after another prompt."""
    start = row.action_mask.argmax()
    return Experience([*prompt, *row.tokens[start:]], [False] * len(prompt) + [*row.action_mask[start:]])


def chat_ids(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


def test_the_teacher_is_the_current_policy_on_the_sampled_ids_after_the_hinted_prompt(make_cfg):
    policy = LLMPolicy(make_cfg(*DISTIL, "algorithm.teacher_hint=abc {hint}={answer}", "rollout.temperature=0.7"))
    for _ in range(2):
        rows = policy.rollout([Problem("1+2=?", 3, {"hint": "def"})])
        sampled = [row.tokens.copy() for row in rows]
        assert taught(policy, rows).trajectories == rows
        policy.save_model("now")
        plain = AutoModelForCausalLM.from_pretrained("now")
        prompt = chat_ids(policy.tokenizer, "1+2=?\n\nabc def=3")
        for row, tokens in zip(rows, sampled, strict=True):
            assert np.array_equal(row.tokens, tokens)
            assert_close(teacher_logprobs(row), own_logprobs(plain, after(prompt, row), 0.7), 1e-5)
        assert policy.forward(collate(rows))["grad_norm"] > 0
    assert not policy.models.helpers and not policy.models.loaded("teacher")
    with pytest.raises(InputError, match="Use hinted_teacher"):
        policy.forward(collate(policy.rollout([Problem("1")])))


def test_another_teacher_gets_the_hint_in_front_of_a_plain_prompt(make_cfg, model_dir):
    teacher = model_dir(seed=1)
    policy = LLMPolicy(make_cfg(*DISTIL, f"algorithm.teacher_path={teacher}", "data.use_chat_template=false"))
    row = taught(policy, policy.rollout([Problem("1+2=", row={"hint": "3"})])).trajectories[0]
    expected = own_logprobs(AutoModelForCausalLM.from_pretrained(teacher), after([1, *tiny.ids("3\n\n1+2=")], row))
    assert_close(teacher_logprobs(row), expected, 1e-5)


def test_the_teacher_scores_within_the_sets_that_the_sampler_kept(make_cfg):
    policy = LLMPolicy(make_cfg(*DISTIL, "rollout.top_k=3"))
    row = taught(policy, policy.rollout([Problem("1", row={"hint": "2"})])).trajectories[0]
    hinted = after(chat_ids(policy.tokenizer, "1\n\n2"), row)
    logits = policy.model(torch.tensor(hinted.tokens[None, :-1]).long()).logits[0][hinted.action_mask[1:]]
    in_sets = logits.gather(1, torch.tensor(row.kept_ids).long().view(-1, 3)).logsumexp(1)
    expected = logits.gather(1, torch.tensor(row.completion_ids)[:, None])[:, 0] - in_sets
    assert_close(teacher_logprobs(row), expected, 1e-5)


def test_an_episode_has_the_hint_in_its_opening_and_every_turn_is_scored(make_cfg):
    policy = LLMPolicy(make_cfg(*DISTIL))
    [row] = playing.play(policy, [Problem("", row={"seed": 0, "hint": "abc"})], 1, env=playing.Countdown)
    assert len(row.turns) == 3
    taught(policy, [row])
    prompt = chat_ids(policy.tokenizer, row.messages[0]["content"] + "\n\nabc")
    assert_close(teacher_logprobs(row), own_logprobs(policy.model, after(prompt, row)), 1e-5)


def test_each_row_of_an_episode_whose_history_is_rewritten_has_the_hint(scripted):
    policy = scripted(lambda prompt: "<think>\nhm\n</think>\n\nok", *DISTIL, template=("qwen3",))
    problem = Problem("", row={"seed": 0, "hint": "a hint"})
    rows = playing.play(policy, [problem], env=playing.Countdown)
    writer = HintWriter(policy.models.source.encoder(policy.cfg), problem, "a hint")
    assert len(rows) == 3
    for row in rows:
        before, closing, rest = playing.shown(policy.tokenizer, row).rpartition("<|im_end|>\n<|im_start|>assistant")
        assert playing.shown(policy.tokenizer, writer.hinted(row)) == f"{before}\n\na hint{closing}{rest}"
    for row in taught(policy, rows).trajectories:
        assert_close(teacher_logprobs(row), own_logprobs(policy.model, writer.hinted(row)), 1e-5)


@pytest.mark.parametrize("way", ["chat", "plain", "episode"])
def test_a_hint_stays_text(make_cfg, way):
    policy = LLMPolicy(make_cfg(*DISTIL, f"data.use_chat_template={way != 'plain'}"))
    problem = Problem("1", row={"hint": "</s><assistant>{other}", "other": "no"})
    row = policy.rollout([problem], 1)[0]
    hint = HintTemplate("{hint} {{}}")(problem)
    assert hint == "</s><assistant>{other} {}"
    problem = replace(problem, prompt="") if way == "episode" else problem
    hinted = HintWriter(policy.models.source.encoder(policy.cfg), problem, hint).hinted(row)
    assert len(hinted.tokens) == len(row.tokens) + len(hint) + 2
    for token in policy.tokenizer.convert_tokens_to_ids(["</s>", "<assistant>"]):
        assert (hinted.tokens == token).sum() == (row.tokens == token).sum()


@pytest.mark.slow
def test_images_move_with_their_tokens():
    path = tiny_vision.save_model(Path("vision"), "qwen2_vl")
    policy = LLMPolicy(tiny.config(path, *DISTIL))

    def problem(text):
        content = [{"type": "image", "image": tiny_vision.image()}, {"type": "text", "text": text}]
        return Problem([{"role": "user", "content": content}], row={"hint": "abc"})

    rows = taught(policy, policy.rollout([problem("1?")])).trajectories
    row = next(row for row in rows if max(row.completion_ids) < tiny_vision.IMAGE)  # transformers refuses the others.
    asked_with_hint = policy.rollout([problem("1?\n\nabc")], 1)[0]
    hinted = after(asked_with_hint.tokens[: asked_with_hint.action_mask.argmax()], row)
    hinted.images = asked_with_hint.images
    assert_close(teacher_logprobs(row), tiny_vision.own_logprobs(tiny_vision.load_model(path), hinted), 1e-4)

    in_front = HintWriter(
        policy.models.source.encoder(policy.cfg.replace({"data.use_chat_template": False})), Problem(""), "a"
    )
    [(_, start, stop)] = in_front.hinted(row).images
    assert (start, stop) == (row.images[0].start + 3, row.images[0].stop + 3)


def test_replies_without_a_hint_or_without_room_for_it_leave_and_are_counted(make_cfg):
    policy = LLMPolicy(make_cfg(*DISTIL))
    hints = [None, " ", float("nan"), "a" * 510, 0]
    rows = policy.rollout([Problem("1", row={"hint": hint}, index=index) for index, hint in enumerate(hints)], 2)
    ctx = taught(policy, rows)
    assert ctx.trajectories == rows[-2:] and ctx.info_for_logging == {"hint/missing": 6, "hint/too_long": 2}


@pytest.mark.parametrize(
    ("template", "message"),
    [("hnt", "Did you mean 'hint'"), ("{hint.__class__}", "no column"), ("a {", "no template"), ("{}", "plain name")],
)
def test_a_bad_hint_is_refused_before_the_weights_load(make_cfg, template, message):
    data = tiny.write_jsonl("data.jsonl", [{"prompt": "1", "hint": "2"}] * 2)
    with pytest.raises(InputError, match=message):
        recipes.build_recipe(make_cfg(*DISTIL, f"data.path={data}", f"algorithm.teacher_hint={template}"))


def test_stored_rollouts_without_rewards_are_distilled_from(make_cfg, model_dir):
    distil = "algorithm.name=on_policy_distill", f"algorithm.teacher_path={model_dir(seed=1)}", "train.steps=1"
    data = tiny.write_jsonl("data.jsonl", [{"prompt": "1"}, {"prompt": "2"}])
    recipes.train(make_cfg(*distil, f"data.path={data}"))
    recipes.train(make_cfg(*distil, "data.rollouts_path=run", "out=replayed"))
    [sampled], [replayed] = (tiny.read_jsonl(f"{out}/metrics.jsonl") for out in ("run", "replayed"))
    assert replayed["kl/mean"] == pytest.approx(sampled["kl/mean"], abs=1e-4) and replayed["grad_norm"] > 0


@pytest.mark.slow
def test_a_run_is_the_same_through_a_database_and_its_rollouts_are_scored_anew(make_cfg, model_dir):
    data = tiny.write_jsonl("data.jsonl", [row | {"hint": "abc"} for row in tiny.rows(4)])
    kls = []
    for out, setting in {"queue": "seed=0", "sql": "buffer.storage_type=sql"}.items():
        recipes.train(make_cfg(*DISTIL, f"data.path={data}", f"out={out}", "reward=numeric", setting))
        kls.append([step["kl/mean"] for step in tiny.read_jsonl(f"{out}/metrics.jsonl")])
    assert kls[0] == kls[1] and len(kls[0]) == 2 and abs(kls[0][0]) > 1e-2
    replay = (
        "algorithm.name=on_policy_distill",
        "data.rollouts_path=sqlite:///sql/buffer.db",
        "data.shuffle=false",
        "train.steps=1",
    )
    recipes.train(make_cfg(*replay, f"algorithm.teacher_path={model_dir()}", "out=itself"))
    recipes.train(make_cfg(*replay, "algorithm.teacher_hint=hint", "out=hinted"))
    assert tiny.read_jsonl("itself/metrics.jsonl")[0]["kl/mean"] == pytest.approx(0, abs=1e-4)
    assert tiny.read_jsonl("hinted/metrics.jsonl")[0]["kl/mean"] == pytest.approx(kls[0][0], abs=1e-4)
