import json
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data.batch import as_batch
from ding_llm.model.source import model_source
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.minibatch import split_into_minibatches

ONE_TURN = "<s><user>a</s><assistant>[bc</s>]"


def chat(*texts, first="user"):
    roles = ["user", "assistant"] if first == "user" else ["assistant", "user"]
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]


def shown(experience, decode=lambda ids: "".join(tiny.VOCAB[token] for token in ids)):
    """The row as text, with what is trained in brackets."""
    runs = groupby(zip(experience.action_mask, experience.tokens, strict=True), key=lambda pair: pair[0])
    return "".join(("[{}]" if trained else "{}").format(decode([token for _, token in run])) for trained, run in runs)


@pytest.fixture
def load(make_cfg):
    def run(rows, *settings, template=tiny.TEMPLATE):
        cfg = make_cfg("algorithm.name=sft", *settings)
        source = model_source(cfg)
        source.tokenizer.chat_template = template
        try:
            return mw.offline_dataset(cfg, rows)
        finally:
            source.tokenizer.chat_template = tiny.TEMPLATE

    return run


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "a", "completion": "bc"}, [], ONE_TURN),
        ({"prompt": "a", "response": "bc"}, [], ONE_TURN),
        ({"question": "a", "answer": "bc"}, [], ONE_TURN),
        ({"x": "a", "y": "bc"}, ["data.prompt_key=x", "data.answer_key=y"], ONE_TURN),
        ({"messages": chat("a", "bc"), "prompt": "a", "text": "h"}, [], ONE_TURN),
        ({"message": json.dumps(chat("a", "bc"))}, [], ONE_TURN),
        ({"messages": chat("a"), "response": "bc"}, [], ONE_TURN),
        ({"prompt": "a", "answer": 12}, ["data.system_prompt=h"], "<s><system>h</s><user>a</s><assistant>[12</s>]"),
        ({"prompt": "a", "completion": "bc"}, ["data.use_chat_template=false"], "<s>a[bc</s>]"),
        ({"system": "h", "prompt": "a", "answer": "b"}, [], "<s><system>h</s><user>a</s><assistant>[b</s>]"),
        ({"text": "abc"}, [], "<s>[abc</s>]"),
        ({"text": "<s>abc</s>"}, [], "<s>[abc</s>]"),
        ({"messages": chat("a", "b</s>c")}, [], "<s><user>a</s><assistant>[b</s>c</s>]"),
        ({"messages": chat("a", "bc", "d", "e", "f")}, [], ONE_TURN + "<user>d</s><assistant>[e</s>]"),
        (
            {"messages": chat("a", "b", "d", "e")},
            ["data.train_on=last_reply"],
            "<s><user>a</s><assistant>b</s><user>d</s><assistant>[e</s>]",
        ),
        (
            {"prompt": chat("a", "b", "d"), "completion": chat("e", first="assistant")},
            [],
            "<s><user>a</s><assistant>b</s><user>d</s><assistant>[e</s>]",
        ),
        ({"messages": chat("a", "bc")}, ["algorithm.name=cpt"], "<s>[<user>a</s><assistant>bc</s>]"),
    ],
    ids=range(17),
)
def test_example_layouts(row, settings, expected, load):
    assert [shown(experience) for experience in load([row], *settings)[0]] == [expected]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "bc", "rejected": "d"},
        {"prompt": chat("a"), "chosen": chat("bc", first="assistant"), "rejected": chat("d", first="assistant")},
        {"message": chat("a"), "chosen": chat("bc", first="assistant"), "rejected": chat("d", first="assistant")[0]},
        {"chosen": chat("a", "bc"), "rejected": chat("a", "d")},
        {"prompt": "a", "chosen": chat("a", "bc"), "rejected": chat("a", "d"), "messages": chat("a", "bc")},
    ],
)
def test_pair_layouts(row, load):
    assert list(map(shown, load([row], "algorithm.name=dpo")[0])) == [ONE_TURN, "<s><user>a</s><assistant>[d</s>]"]


def test_implicit_prompt_of_a_text_pair_ends_on_a_whole_word(load):
    (pair,) = load([{"chosen": "a b cd", "rejected": "a b ce"}], "algorithm.name=dpo")
    assert list(map(shown, pair)) == ["<s>a b[ cd</s>]", "<s>a b[ ce</s>]"]


def test_real_template_trains_the_stop_token_but_not_the_line_break_after_it():
    cfg = tiny.config("HuggingFaceTB/SmolLM2-135M-Instruct", "algorithm.name=sft", "data.system_prompt=S")
    ((row,),) = mw.offline_dataset(cfg, [{"messages": chat("Hi", "\nHello", "Bye", "Go")}])[:1]
    assert shown(row, model_source(cfg).tokenizer.decode).startswith(
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n[\nHello<|im_end|>]\n"
        "<|im_start|>user\nBye<|im_end|>\n<|im_start|>assistant\n[Go<|im_end|>]"
    )


def test_turn_that_the_template_rewrites_gets_its_own_row(load):
    forgetful = tiny.TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('=')[-1]")
    (rows,) = load([{"messages": chat("a", "h=b", "c", "g=d")}], template=forgetful)
    assert list(map(shown, rows)) == [
        "<s><user>a</s><assistant>[h=b</s>]",
        "<s><user>a</s><assistant>b</s><user>c</s><assistant>[g=d</s>]",
    ]


def test_generation_prompt_may_open_what_a_finished_turn_lacks(load):
    thinking = tiny.TEMPLATE.replace("<assistant>", "<assistant>??")
    assert shown(load([{"messages": chat("a", "bc")}], template=thinking)[0][0]) == ONE_TURN


def test_thinking_that_the_template_would_drop_is_trained(load):
    hiding = tiny.TEMPLATE.replace("m.content", "m.content.split('=')[-1]").replace("<assistant>", "<assistant>??")
    assert (
        shown(load([{"messages": chat("a", "??hh=bc")}], template=hiding)[0][0])
        == "<s><user>a</s><assistant>??[hh=bc</s>]"
    )


def test_turn_without_a_stop_token_gets_one(load):
    endless = tiny.TEMPLATE.replace("{{ eos_token }}", "+")
    assert shown(load([{"messages": chat("a", "b")}], template=endless)[0][0]) == "<s><user>a+<assistant>[b+</s>]"


def test_template_that_needs_arguments_as_a_string_gets_one(load):
    template = tiny.TEMPLATE.replace("m.content", "m.content or '=' + m.tool_calls[0].function.arguments")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "12"}}]}
    assert shown(load([{"messages": [*chat("a"), call]}], template=template)[0][0]).endswith("[=12</s>]")


def test_tool_calls_are_trained_and_their_results_are_not(load):
    template = tiny.TEMPLATE.replace("m.content", "m.content or m.tool_calls[0].function.arguments.x")
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": "bc"}'}}]}
    messages = [*chat("a"), call, {"role": "system", "content": "1"}, *chat("2", first="assistant")]
    assert (
        shown(load([{"messages": messages}], template=template)[0][0]) == ONE_TURN + "<system>1</s><assistant>[2</s>]"
    )


def test_rows_without_a_reply_are_dropped_and_counted(load, caplog):
    replies = [("a", "b"), ("a", "bbbbbb"), ("aaaaaaaaa", "b"), ("a", " ")]
    dataset = load([{"prompt": prompt, "completion": reply} for prompt, reply in replies], "data.max_tokens=8")
    assert [shown(group[0])[-8:] for group in dataset] == [">[b</s>]", "nt>[bbb]"]
    assert (dataset.dropped, dataset.truncated) == (2, 1)
    assert "Dropped 2 of 4 rows: 1 because the limit of 8 tokens cuts off the whole reply" in caplog.text
    assert "(first: dataset[3])" in caplog.text and "Cut 1 of 4" in caplog.text


@pytest.mark.parametrize(
    ("row", "settings", "template", "words"),
    [
        ({"prompt": "a" * 600, "completion": "b"}, [], tiny.TEMPLATE, "limit of 512 tokens cuts off the whole reply"),
        ({"messages": chat("a")}, [], tiny.TEMPLATE, "no assistant turn"),
        ({"messages": chat("a", "b")}, [], "{{ messages[0].content }}", "marks no assistant span"),
        (
            {"messages": chat("a", "b")},
            [],
            "{{ messages | length }}{{ messages[-1].content }}",
            "marks no assistant span",
        ),
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, ["algorithm.name=dpo"], tiny.TEMPLATE, "are the same"),
        (
            {"prompt": "a", "chosen": "bc", "rejected": "bd"},
            ["algorithm.name=dpo", "data.max_tokens=6"],
            tiny.TEMPLATE,
            "the same up to the limit",
        ),
    ],
    ids=range(6),
)
def test_no_usable_row_is_an_error(row, settings, template, words, load):
    with pytest.raises(InputError, match=f"No row is left.*{words}"):
        load([row], *settings, template=template)


@pytest.mark.parametrize(
    ("row", "name", "words"),
    [
        ({"prompt": "a"}, "sft", "cannot tell what to train on"),
        ({"prompt": "a", "answer": "b", "solution": "c", "text": "d"}, "sft", "data.answer_key"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "sft", "algorithm.name=dpo"),
        ({"prompt": "a", "completion": None}, "sft", "line 1: 'completion' is None"),
        ({"prompt": "a", "completion": "b", "label": False}, "sft", "no reply to imitate"),
        ({"messages": "[{oops"}, "sft", "must be a list of messages"),
        ({"messages": [{"speaker": "human", "text": "a"}]}, "sft", "needs a `role`"),
        ({"chosen": "a", "rejected": "b"}, "dpo", "Add a `prompt` column"),
        ({"prompt": "a", "question": "a", "chosen": "b", "rejected": "c"}, "dpo", "data.prompt_key"),
    ],
)
def test_bad_row_is_explained(row, name, words, load):
    with pytest.raises(InputError, match=words):
        load(Path(tiny.write_jsonl("rows.jsonl", [row])), f"algorithm.name={name}")


def test_prompt_of_a_pair_is_computed_once_even_beyond_the_budget(make_cfg):
    cfg = make_cfg("algorithm.name=dpo", "train.tokens_per_microbatch=1")
    pairs = mw.offline_dataset(cfg, [{"prompt": letter * 20, "chosen": "bc", "rejected": "d"} for letter in "ab"])
    policy, seen = LLMPolicy(cfg), []
    with policy.models.reference() as reference:
        models = policy.model, reference.module
    for model in models:
        model.get_input_embeddings().register_forward_hook(lambda layer, args, output: seen.append(args[0].numel()))
    policy.forward(as_batch(pairs, 0))
    assert seen == [2, 22 + 2 + 1, 22 + 2 + 1] * 2  # Both prompts begin with <s><user>.


def test_sft_loss_is_that_of_transformers_whatever_the_rollout_temperature(make_cfg):
    cfg = make_cfg("algorithm.name=sft", "rollout.temperature=0.3")
    batch, policy = as_batch(mw.offline_dataset(cfg, [{"text": "abcabc"}]), 0), LLMPolicy(cfg)
    expected = policy.model(batch.tokens, labels=batch.tokens).loss.item()
    assert policy.evaluate(batch)["total_loss"] == pytest.approx(expected, rel=1e-5) and policy.version == 0
    assert policy.forward(batch)["total_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("settings", [[], ["train.tokens_per_microbatch=1"]])
def test_reply_of_a_pair_counts_once_though_the_template_splits_it(settings, load, make_cfg):
    forgetful = tiny.TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('=')[-1]")
    long, short = chat("h=b", "c", "g=d", first="assistant"), chat("e", first="assistant")
    rows = [
        {"prompt": chat("a"), "chosen": long, "rejected": short},
        {"prompt": chat("f"), "chosen": short, "rejected": long},
    ]
    pairs = load(rows, "algorithm.name=dpo", template=forgetful)
    assert list(map(shown, pairs[0])) == [
        "<s><user>a</s><assistant>[h=b</s>]",
        "<s><user>a</s><assistant>b</s><user>c</s><assistant>[g=d</s>]",
        "<s><user>a</s><assistant>[e</s>]",
    ]
    policy, batch = LLMPolicy(make_cfg("algorithm.name=dpo", *settings)), as_batch(pairs, 0)
    logprobs = []
    for row in pairs[0] + pairs[1]:
        tokens = torch.tensor(row.tokens).long()
        each_token = policy.model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        logprobs.append(each_token[torch.tensor(row.action_mask[1:])].sum())
    margins = 0.1 * (torch.stack(logprobs) * torch.tensor([1, 1, -1, 1, -1, -1])).view(2, 3).sum(1)
    loss = -torch.nn.functional.logsigmoid(margins - margins.detach()).mean()  # The reference is the model itself.
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(policy.model.parameters())))
    assert policy.forward(batch)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    parts = split_into_minibatches(dict(batch.items()), 2, 2, np.random.default_rng(0))
    assert sorted(part.tolist() for part in parts) == [[0, 1, 2], [3, 4, 5]]
