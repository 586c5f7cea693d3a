"""The tool-calling loop."""

import asyncio
import enum
import functools
import json
import threading
from importlib.resources import files

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from playing import play, shown
from pydantic import BaseModel, Field
from transformers.utils import get_json_schema
from trl.chat_template_utils import add_response_schema

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.data.batch import as_batch
from ding_llm.data.chat.encoder import PromptEncoder
from ding_llm.data.chat.tool_text import read_calls
from ding_llm.framework import OnlineRLContext
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Workflows
from ding_llm.rollout.episodes.tool_schema import Tool

QUESTION = [{"role": "user", "content": "Q"}]
XML = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>3</parameter></function></tool_call>"

DEEPSEEK = "<|tool_calls_begin|><|tool_call_begin|>{}<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>".translate(
    str.maketrans("|_", "\uff5c\u2581")
)


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One.
        b: Two.
    """
    return a + b


def call(name="add", **arguments):
    # Not spaced as any template would write it.
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}</tool_call>"


@pytest.mark.parametrize(
    ("template", "said", "result"),
    [
        (("smollm2",), call(a=2, b=3), "user\n<tool_response>5</tool_response>"),
        (("qwen2_5",), "Let me see. " + call(a=2, b="3"), "<tool_response>\n5\n</tool_response>"),
        (("qwen3",), "<think>\nhm\n</think>\n\n" + call(a=2, b=3), "<tool_response>\n5\n</tool_response>"),
        (("qwen3_coder",), XML, "<tool_response>\n5\n</tool_response>"),
        (("llama3_1", "<|eot_id|>"), '{"name":"add","parameters":{"a":2,"b":3}}', 'ipython<|end_header_id|>\n\n"5"'),
        (("gemma3", "<end_of_turn>"), call(a=2, b=3), "user\n<tool_response>5</tool_response>"),
        (("phi4_mini", "<|end|>"), call(a=2, b=3), "<|user|><tool_response>5</tool_response>"),
        (("mistral_v2", "</s>"), call(a=2, b=3), "[INST] <tool_response>5</tool_response>"),
        ((None, "</s>"), call(a=2, b=3), "\n<tool_response>5</tool_response>"),
    ],
)
def test_call_is_trained_as_sampled_and_its_result_is_not(template, said, result, scripted):
    policy = scripted([said, "It is 5."], template=template)
    (row,) = play(policy, [Problem("Q")], tools=[add])
    before, first, between, second, after = shown(policy.tokenizer, row).replace("»", "«").split("«")
    end = policy.tokenizer.eos_token
    assert "Adds." in before and (first, second, after) == (said + end, "It is 5." + end, "")
    assert result in between and not between.startswith(end)
    asked, answered = row.messages[1:3]
    assert asked["tool_calls"][0]["function"]["name"] == "add"
    assert answered == {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "name": "add", "content": "5"}
    assert (row.finish_reason, row.reward, row.info) == ("stop", None, {"tool_calls": 1, "tool_errors": 0})


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "deepseekv3", "gptoss", "llama3_1", "mistral_v2", "mistral_v3", "phi4_mini"]
)
@pytest.mark.parametrize("offered", [True, False])
def test_template_leaves_out_no_tool_call_or_result(name, offered):
    template = files("trl").joinpath(f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
    encoder, messages = PromptEncoder(tiny.make_tokenizer(template), load_config().data, None), list(QUESTION)
    for content, numbers in ("", [71]), (None, [72]), ("So.", [73]), ("", [74, 75]):
        calls = {f"call000{each}": {"name": "add", "arguments": {"a": 1000 + each, "b": 0}} for each in numbers}
        listed = [{"id": key, "type": "function", "function": each} for key, each in calls.items()]
        messages.append({"role": "assistant", "content": content, "tool_calls": listed})
        messages += [{"role": "tool", "tool_call_id": key, "name": "add", "content": f"={key}"} for key in calls]
    problem = Problem("Q", row={"tools": [get_json_schema(add)] * offered})
    text = encoder.render(messages, problem, add_generation_prompt=True)
    assert ("Adds." in text) == offered
    assert [each for each in range(71, 76) if f"10{each}" not in text or f"=call000{each}" not in text] == []


def test_turn_with_two_calls_leaves_the_others_in_the_templates_form(scripted):
    one = '{"name":"add","parameters":{"a":2,"b":3}}'
    policy = scripted([one, f"[{one}, {one}]", one, "5"], template=("llama3_1", "<|eot_id|>"))
    (row,) = play(policy, [Problem("Q")], tools=[add])
    text = shown(policy.tokenizer, row)
    assert (text.count("ipython<|end_header_id|>"), text.count("<tool_response>5"), text.count("«")) == (2, 2, 4)


class Colour(enum.Enum):
    RED = "red"


class Shape(BaseModel):
    colour: Colour
    sides: int = Field(description="How many corners.")
    parts: list["Shape"] = []


@pytest.mark.parametrize("doc", [None, "Draws.\n\nArgs:\n    shapes: All of them."])
def test_model_is_told_the_fields_of_an_argument(doc, scripted):
    def draw(shapes: list[Shape]) -> int:
        return shapes[0].sides

    draw.__doc__ = doc
    replies = [call("draw", shapes=[{"colour": "red"} | more]) for more in ({}, {"sides": 3})]
    policy = scripted([*replies, "done"], template=("qwen2_5",))
    (row,) = play(policy, [Problem("Q")], tools=[draw])
    opening = shown(policy.tokenizer, row).partition("«")[0]
    assert "How many corners." in opening and '["red"]' in opening and "$ref" not in opening
    assert [each["content"] for each in row.messages[2::2]] == ["TypeError: shapes.0.sides: Field required", "3"]


def test_cached_functions_and_methods_are_tools(scripted):
    @functools.lru_cache
    def double(a: int) -> int:
        return 2 * a

    class Box:
        def reset(self):
            pass

        @functools.cache  # noqa: B019
        def triple(self, a: int) -> int:
            return 3 * a

    policy = scripted([call("double", a=2) + call("double", a=2) + call("triple", a=2) + call(a=1, b=1), "done"])
    (row,) = play(policy, [Problem("Q")], tools=[double, functools.cache(add)], env=Box)
    assert [each["content"] for each in row.messages[2:6]] == ["4", "4", "6", "2"] and double.cache_info().hits == 1


def test_tokenizers_own_response_template_reads_the_calls(scripted):
    policy = scripted(["<think>\nhm\n</think>\n\n" + call(a=2, b=3), "5"], template=("qwen3_v2",))
    add_response_schema(policy.tokenizer)
    assert policy.tokenizer.response_template
    (row,) = play(policy, [Problem("Q")], tools=[add])
    assert (row.messages[1]["reasoning_content"].strip(), row.messages[2]["content"]) == ("hm", "5")


def test_mistakes_and_failures_go_back_to_the_model_and_are_counted(scripted, caplog):
    def divide(a: float, b: float = 1) -> float:
        return a / b

    def hang() -> str:
        threading.Event().wait()

    async def total(numbers: list[int]) -> int:
        await asyncio.sleep(0)
        return sum(numbers)

    replies = {
        call("divide", a=1, b=0): "ZeroDivisionError",
        call("divid"): "Did you mean 'divide'",
        call("divide", a="x"): "a: Input should be a valid number",
        call("divide"): "missing a required argument: 'a'",
        "<tool_call>{oops": "not valid JSON",
        call("hang"): "hang took over rollout.step_timeout_s=1",
        call("total", numbers="[1, 2]"): "3",
    }
    policy, ctx = scripted([*replies, "done"], "rollout.step_timeout_s=1"), OnlineRLContext(problems=[Problem("Q")])
    mw.rollout_collector(policy.cfg, policy, tools=[divide, hang, total])(ctx)
    results = [each["content"] for each in ctx.trajectories[-1].messages[2::2]]
    assert all(words in result for words, result in zip(replies.values(), results, strict=True))
    assert (ctx.info_for_logging["tool_calls"], ctx.info_for_logging["tool_errors"]) == (6, 6)
    assert "A tool call failed in 1 of 1 episodes" in caplog.text


def test_rewards_see_the_conversation_in_the_datasets_shape(scripted):
    policy, seen = scripted([call(a=2, b=3) + call(a=1, b=1), "5"]), []

    def verl(data_source, solution_str, ground_truth, extra_info):
        seen.append((solution_str, extra_info))
        return 0

    ctx = OnlineRLContext(problems=[Problem(QUESTION, 5, {"answer": 5}), Problem("Q", 5, {"answer": 5}, 1)])
    mw.rollout_collector(policy.cfg, policy, tools=[add])(ctx)
    mw.reward_mapper(policy.cfg, [lambda completions: seen.extend(completions) or [0, 0], verl, "numeric"])(ctx)
    assert [(each["role"], each["content"]) for each in seen[0][1:]] == [
        ("tool", "5"),
        ("tool", "2"),
        ("assistant", "5"),
    ]
    assert seen[1] == "5" and "<tool_response>2<" in seen[2][0] and seen[2][1] == {"num_turns": 5}
    assert [each.reward for each in ctx.trajectories] == [1, 1]


@pytest.mark.parametrize(("turns", "reason"), [(9, "stop"), (2, "max_turns")])
def test_trl_environment_factory(turns, reason, scripted):
    class Counter:
        def reset(self, start, **row):
            self.count = start
            return "Count up."

        def bump(self, by: int) -> int:
            self.count += by
            return self.count

        def get_reward(self):
            return self.count

    policy = scripted([call("bump", by=2), call("bump", by=3), "ok"], f"rollout.max_turns={turns}")
    ctx = OnlineRLContext(problems=[Problem(QUESTION, row={"start": 10, "other": 1})])
    mw.rollout_collector(policy.cfg, policy, Counter)(ctx)
    mw.reward_mapper(policy.cfg, lambda environments: [100 * each.count for each in environments])(ctx)
    (row,) = ctx.trajectories
    assert (row.reward, row.finish_reason, row.messages[0]["content"]) == (1515, reason, "Q\n\nCount up.")
    assert row.problem.prompt == [{"role": "user", "content": "Q"}]
    assert "get_reward" not in policy.tokenizer.decode(row.tokens)


def test_model_that_was_shown_a_call_by_sft_makes_it_on_the_real_engine(text_model):
    def ping() -> str:
        """Pings."""
        return "7"

    asks = {"role": "assistant", "tool_calls": [{"function": {"name": "ping", "arguments": {}}}]}
    messages = [*QUESTION, asks, {"role": "tool", "content": "7"}, {"role": "assistant", "content": "7!"}]
    cfg = tiny.config(text_model(), "algorithm.name=sft", "train.lr=0.01", "data.system_prompt=S")
    rows, policy = mw.offline_dataset(cfg, [{"messages": messages, "tools": [get_json_schema(ping)]}]), LLMPolicy(cfg)
    for step in range(150):
        policy.forward(as_batch(list(rows), step))
    (row,) = policy.rollout([Problem("Q")], 1, 0, 99, Workflows(cfg, tools=[ping]))
    assert row.tokens.tolist() == rows[0][0].tokens.tolist()
    assert row.action_mask.tolist() == rows[0][0].action_mask.tolist() and row.info["tool_calls"] == 1


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('[TOOL_CALLS][{"name": "a", "arguments": "{}"}, {"name": "b", "arguments": {}}]', ["a", "b"]),
        ('<|python_tag|>{"name": "a", "parameters": {}}', ["a"]),
        ('{"name": "Ada"}', []),
        ("[1, 2]", []),
        ("42", []),
        (f"<think>{call()}</think>no", []),
        (f"<think><tool_call></think>{call('a')}<think>{call()}</think>{call('b')}", ["a", "b"]),
        (call("a", text="<thought>x</thought><think>") + call("b"), ["a", "b"]),
        ('{"name": "a", "parameters": {}}; {"name": "b", "parameters": {}}', ["a", "b"]),
        ('<|channel|>commentary to=functions.a <|constrain|>json<|message|>{"x": 1}', ["a"]),
        ("<|channel|>final<|message|>Send it to=functions.a", []),
        ("<function=a>{}</function>", ["a"]),
        ("[TOOL_CALLS]a[CALL_ID]abcdefghi[ARGS]{}", ["a"]),
        (DEEPSEEK.format("function", "a\n```json\n{}\n```"), ["a"]),
        (DEEPSEEK.format("a", "{}"), ["a"]),
    ],
)
def test_formats_of_calls(text, names):
    assert [each["name"] for each in read_calls(text)[1]] == names


@given(
    st.lists(
        st.sampled_from(["<tool_call>", "</tool_call>", '{"name":', '"a"', ',"arguments":', '"\\ud83d"', *"{}[]1"])
    )
)
def test_any_reply_is_read_or_refused(parts):
    try:
        calls = read_calls("".join(parts))[1]
    except ValueError:
        return
    assert all(isinstance(each["arguments"], dict) and each["name"].encode() for each in calls)


@given(
    st.sampled_from(
        [
            *("<tool_call>", "<tool_call><function=a>", "<function_calls>", "<|tool_call_start|>", "[TOOL_CALLS]"),
            *("<|tool_call>call:", " to=functions.a<|message|>", "<x:function_calls>", "<|python_tag|>"),
        ]
    ),
    st.lists(st.sampled_from(['<|"|>', "<arg_key>", "<parameter=b>", "</parameter>", "[ARGS]", *"a(){}[]=:,'1*\0"])),
)
def test_call_that_was_begun_is_read_or_refused_and_never_an_answer(opening, parts):
    try:
        calls = read_calls(opening + "".join(parts))[1]
    except ValueError:
        return
    assert calls and json.loads(json.dumps(calls)) == calls


@pytest.mark.parametrize("code", ["a(x=open('f', 'w'))", "a(x=1 + y)", "a(**{})", "a(1)", "import os", "a(x={1})"])
def test_python_in_a_call_is_never_run(code):
    with pytest.raises(ValueError, match=r"plain value|keyword arguments"):
        read_calls(f"<function_calls>{code}</function_calls>")


def test_schema_types_the_arguments_of_a_form_that_has_only_text():
    def note(text: str, title: str | None, count: int | None, tags: list[str]):
        pass

    written = {"text": "null", "title": "null", "count": "7", "tags": "['a', 'null']"}
    body = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in written.items())
    (read,) = read_calls(f"<tool_call>note{body}</tool_call>", [Tool(note).schema])[1]
    assert read["arguments"] == {"text": "null", "title": None, "count": 7, "tags": ["a", "null"]}


def test_bad_tools_are_refused_at_once():
    def untyped(a):
        pass

    for tools, message in ([untyped], "has no type"), ([lambda: 1], "named function"), ([add, add], "Two tools"):
        with pytest.raises(InputError, match=message):
            Workflows({}, tools=tools)
