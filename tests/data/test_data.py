import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import treetensor.torch as ttorch

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.data import Experience, Problem, collate, load_problems
from ding_llm.data.chat.encoder import PromptEncoder

ROWS = [{"question": "caf\u00e9\u2028[/INST]", "answer": "007"}, {"question": "two", "answer": "NA"}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def load(content, *overrides):
    Path("data.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_problems(load_config({"data.path": "data.jsonl"}, overrides))


def test_rows_for_an_environment_are_checked_for_seeds(caplog):
    load('{"seed": 3}\n{"seed": " 4.0"}\n{"prompt": "a"}', "env=FrozenLake-v1")
    assert not caplog.text
    load('{"task": "a", "seed": 3}\n{"task": "b"}', "env=FrozenLake-v1")
    assert "1 of 2 rows have neither a prompt nor a seed" in caplog.text and "data.prompt_key" in caplog.text
    with pytest.raises(InputError, match="line 2: the seed is 'x'"):
        load('{"seed": 3}\n{"seed": "x"}', "env=FrozenLake-v1")


def render(prompt, *overrides, row=None, **tokenizer):
    encoder = PromptEncoder(tiny.make_tokenizer(**tokenizer), load_config({}, overrides).data, 20)
    return "".join(tiny.VOCAB[token] for token in encoder.encode(Problem(prompt, row=row or {})))


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-32"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n" + TEXT.replace("\n", "\n \n\ufeff"),
        TEXT.rstrip(),
        TEXT.replace('"question"', '" Question"').replace('"answer"', '"ANSWER"'),
    ],
    ids=range(9),
)
def test_file_reads_the_same_however_it_was_saved(content):
    assert [(problem.prompt, problem.answer) for problem in load(content)] == [tuple(row.values()) for row in ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no rows"),
        (TEXT + '{"question": "cut', "line 3: not valid JSON"),
        (TEXT + "[" * 100_000, "line 3: the row is nested"),
        (TEXT + '{"question": "a", "question": "b"}', "line 3.*'question' is given twice"),
        ("\n" + TEXT + '"text"', "line 4: a row must be an object"),
        (TEXT + '{"answer": 1}', "line 3: 'question' is missing"),
        (TEXT + '{"question": " "}', "line 3: 'question' is ' '"),
        (TEXT + '{"question": 5}', "line 3: 'question' is 5"),
        (TEXT + '{"question": [{"role": "user"}]}', "line 3: each message needs"),
        ('{"prompt": "a", "question": "b"}', r"cannot tell which.*data\.prompt_key"),
        ('{"q": "a", "a": "b"}', r"cannot tell which.*data\.prompt_key"),
    ],
    ids=range(11),
)
def test_bad_file_names_the_line_and_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_named_columns_win_and_a_wrong_name_gets_a_suggestion():
    assert load(TEXT, "data.prompt_key=answer", "data.answer_key=question")[1].prompt == "NA"
    assert load('{"anything": "a"}', "data.prompt_key=anything")[0].prompt == "a"
    with pytest.raises(InputError, match=r"no column 'answr'.*Did you mean 'answer'"):
        load(TEXT, "data.answer_key=answr")


@pytest.mark.parametrize("wrapping", ["<s> $A", "<s> $A </s>"])
def test_there_is_one_bos(wrapping):
    assert render("ab", wrapping=wrapping) == "<s><user>ab</s><assistant>"
    assert render("ab", "data.use_chat_template=false", wrapping=wrapping) == "<s>ab"
    assert render("ab", template=None, wrapping=wrapping) == "<s>ab"
    assert render("<s>ab", template=None, wrapping=wrapping) == "<s>ab"


def test_chat_rendering():
    user, system = {"role": "user", "content": "a"}, {"role": "system", "content": "c"}
    assert render("a", "data.system_prompt=b") == "<s><system>b</s><user>a</s><assistant>"
    assert render([system, user], "data.system_prompt=b") == "<s><system>c</s><user>a</s><assistant>"
    assert render([user, {"role": "assistant", "content": "12"}]) == "<s><user>a</s><assistant>12"
    assert render([{"role": "user", "content": [{"type": "text", "text": "a"}]}]) == render("a")
    row = {"tools": '[{"name": "ab"}]', "chat_template_kwargs": {"extra": "c"}}
    assert render("a", row=row, template="{{ tools[0].name }}{{ extra }}") == "abc"


@pytest.mark.parametrize(
    ("prompt", "template", "message"),
    [
        ([{"role": "user", "content": "a"}], None, "no chat template"),
        ("a", "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("a\ud83d", None, "surrogate"),
    ],
)
def test_prompt_that_cannot_be_rendered(prompt, template, message):
    with pytest.raises(InputError, match=message):
        render(prompt, template=template)


def test_long_prompt_is_an_error_unless_dropping_is_asked_for(caplog):
    problems = load_problems({}, [{"prompt": "a"}, {"prompt": "a" * 16}])
    with pytest.raises(InputError, match=r"dataset\[1\]: the prompt has 20 tokens.*context of 20"):
        PromptEncoder(tiny.make_tokenizer(), load_config().data, 20).fitting(problems)
    encoder = PromptEncoder(tiny.make_tokenizer(), load_config({"data.max_prompt_tokens": 5}).data, 20)
    assert encoder.fitting(problems) == problems[:1]
    assert "Dropped 1 of 2 prompts" in caplog.text


def test_batch_covers_the_response_positions():
    batch = collate(
        [
            Experience([1, 2, 3, 4, 5, 6], [0, 0, 1, 0, 1, 0], [9, 9, -1, 9, -2, 9], group="x", reward=1),
            Experience([7, 8], [0, 1], [9, -3], group="y"),
        ]
    )
    assert isinstance(batch, ttorch.Tensor) and isinstance(batch[:1].to("cpu"), ttorch.Tensor)
    assert batch.start.tolist() == [2, 1] and batch.group.tolist() == [0, 1]
    assert batch.action_mask.tolist() == [[1, 0, 1], [1, 0, 0]]
    assert batch.sampler_logprob.tolist() == [[-1, 0, -2], [-3, 0, 0]]
    np.testing.assert_equal(batch.reward.numpy(), [1, np.nan])


def test_misaligned_experience_is_refused():
    with pytest.raises(ValueError, match="`logprobs` needs one value for each of 2 tokens"):
        Experience([1, 2], [0, 1], logprobs=[-1.0])
    with pytest.raises(ValueError, match="first token"):
        Experience([1, 2], [1, 1])


def test_whole_conversation_is_not_guessed_to_be_a_prompt():
    text = json.dumps({"messages": [{"role": "user", "content": "1+1"}, {"role": "assistant", "content": "2"}]})
    with pytest.raises(InputError, match="give the answer away"):
        load(text)
    assert len(load(text, "data.prompt_key=messages")[0].prompt) == 2


def test_prompt_length_is_judged_by_tokens_though_most_are_never_tokenised():
    rows = [{"prompt": "a" * size, "system": system} for size in (1, 5, 12, 13, 90) for system in (None, "bb")]
    encoder = PromptEncoder(tiny.make_tokenizer(), load_config({"data.max_prompt_tokens": 16}).data, None)
    problems = load_problems({}, rows)
    assert (
        encoder.fitting(problems)
        == [problem for problem in problems if len(encoder.encode(problem)) <= 16]
        == problems[:5]
    )
