"""The endpoint as the official clients see it."""

import base64
import json
import socket
from urllib.parse import urlparse

import anthropic
import httpx
import openai
import pytest
import tiny
import tiny_vision
import torch
from calling import (
    ANTHROPIC_TOOLS,
    CALL,
    OPENAI_TOOLS,
    anthropic_client,
    assistant,
    chat,
    episode_of,
    in_turn,
    message,
    openai_client,
    say,
    trained,
    user,
)
from playing import shown
from pydantic import BaseModel

from ding_llm import InputError
from ding_llm.policies import LLMPolicy

THOUGHT = "<think>\nhm\nso\n</think>\n\n"
QWEN = ("qwen3",)


def openai_reply(client, messages, stream, **options):
    if not stream:
        return chat(client, *messages, **options)
    options["stream_options"] = {"include_usage": True}
    with client.chat.completions.stream(model="any", messages=messages, **options) as events:
        return events.get_final_completion()


def anthropic_reply(client, messages, stream, **options):
    if not stream:
        return message(client, *messages, **options)
    with client.messages.stream(model="any", max_tokens=999, messages=messages, **options) as events:
        return events.get_final_message()


def openai_tool_agent(stream):
    def agent(run):
        client, messages = openai_client(run, _strict_response_validation=True), [user("Q")]
        tools = [{"type": "function", "function": OPENAI_TOOLS[0]["function"] | {"strict": True}}]
        first = openai_reply(client, messages, stream, tools=tools)
        choice = first.choices[0]
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Well.")
        assert choice.message.reasoning_content == "hm\nso"
        assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 2, "b": 3})
        messages += [choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "5"}]
        last = openai_reply(client, messages, stream, tools=tools)
        assert (last.choices[0].message.content, last.choices[0].finish_reason) == ("It is\n5 é.", "stop")
        assert first.usage.completion_tokens_details.reasoning_tokens == 5
        run.info["tokens"] = last.usage.total_tokens

    return agent


def anthropic_tool_agent(stream):
    def agent(run):
        client, messages = anthropic_client(run, _strict_response_validation=True), [user("Q")]
        options = {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
        first = anthropic_reply(client, messages, stream, **options)
        thinking, text, call = first.content
        assert (first.stop_reason, thinking.thinking, text.text) == ("tool_use", "hm\nso", "Well.")
        assert (call.name, call.input) == ("add", {"a": 2, "b": 3})
        counted = client.messages.count_tokens(model="any", messages=messages, tools=ANTHROPIC_TOOLS)
        assert counted.input_tokens == first.usage.input_tokens
        messages += [assistant(first.content), user([{"type": "tool_result", "tool_use_id": call.id, "content": "5"}])]
        last = anthropic_reply(client, messages, stream, **options)
        assert ([block.text for block in last.content], last.stop_reason) == (["It is\n5 é."], "end_turn")
        run.info["tokens"] = last.usage.input_tokens + last.usage.output_tokens

    return agent


def test_both_apis_give_one_row_and_streaming_loses_no_control_token(scripted):
    replies = [THOUGHT + "Well.\n" + CALL, "It is\n5 é."]
    texts = set()
    for make_agent in openai_tool_agent, anthropic_tool_agent:
        for stream in False, True:
            policy = scripted(replies, template=QWEN)
            (row,) = episode_of(policy, make_agent(stream))
            assert row.info["tokens"] == len(row.tokens)
            assert policy.tokenizer.decode(row.completion_ids) == "".join(f"{text}<|im_end|>" for text in replies)
            texts.add(shown(policy.tokenizer, row))
    (text,) = texts
    assert "<|im_end|>»\n<|im_start|>user\n<tool_response>\n5\n</tool_response><|im_end|>\n" in text


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_is_trained_but_not_sent_and_the_next_call_goes_on_from_it(stream, scripted):
    def agent(run):
        first = openai_reply(openai_client(run), [user("Q")], stream, stop="Seen:").choices[0]
        assert (first.message.content, first.finish_reason) == ("Act\n", "stop")
        messages = [user("Q"), assistant("Act"), user("R")]
        second = anthropic_reply(anthropic_client(run), messages, stream, stop_sequences=["no", "t\nS"])
        assert (second.content[0].text, second.stop_reason, second.stop_sequence) == ("Ac", "stop_sequence", "t\nS")

    policy = scripted(lambda prompt: "Act\nSeen: it")
    assert trained(policy, episode_of(policy, agent)) == [["Act\nSeen:", "Act\nS"]]


def test_the_lower_token_limit_holds_and_only_the_runs_truncates_the_episode(scripted):
    def asking_for(limit):
        def agent(run):
            reply = message(anthropic_client(run), user("Q"), max_tokens=limit)
            choice = chat(openai_client(run), user("R"), max_completion_tokens=limit).choices[0]
            assert (reply.stop_reason, choice.finish_reason) == ("max_tokens", "length")
            assert reply.content[0].text == choice.message.content

        return agent

    policy = scripted(lambda prompt: "abcdefgh", "rollout.max_new_tokens=5")
    endings = [episode_of(policy, asking_for(limit))[-1] for limit in (3, 100)]
    assert [(row.completion, row.finish_reason) for row in endings] == [("abc", "stop"), ("abcde", "length")]


@pytest.mark.parametrize("stream", [False, True])
def test_n_replies_are_branches_and_the_chosen_one_goes_on(stream, scripted):
    def agent(run):
        client = openai_client(run)
        reply = openai_reply(client, [user("Q")], stream, n=3, logprobs=True)
        assert [choice.message.content for choice in reply.choices] == ["a", "bb", "c"]
        assert [(token.token, token.logprob) for token in reply.choices[1].logprobs.content] == [("b", -1)] * 2
        assert reply.usage.completion_tokens == 7
        say(client, user("Q"), assistant("bb"), user("R"))

    policy = scripted(in_turn("a", "bb", "c", "d"))
    assert trained(policy, episode_of(policy, agent)) == [["a"], ["c"], ["bb", "d"]]


@pytest.mark.parametrize(
    ("choice", "forced", "rest"),
    [
        ("required", '<tool_call>\n{"name": "', 'add", "arguments": {"a": 1}}\n</tool_call>'),
        ({"type": "function", "function": {"name": "add"}}, '{"name": "add", "arguments":', ' {"a": 1}}\n</tool_call>'),
    ],
)
def test_a_demanded_call_is_begun_for_the_model_and_that_is_not_trained(choice, forced, rest, scripted):
    def agent(run):
        client, tools = openai_client(run), [*OPENAI_TOOLS, {"type": "function", "function": {"name": "other"}}]
        reply = chat(client, user("Q"), tools=tools, tool_choice=choice).choices[0].message
        assert [(call.function.name, call.function.arguments) for call in reply.tool_calls] == [("add", '{"a": 1}')]
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "1"}
        last = chat(client, user("Q"), reply, result, tools=tools, tool_choice="none").choices[0].message
        assert (last.content, last.tool_calls) == (CALL, None)

    policy = scripted([rest, CALL], template=QWEN)
    (row,) = episode_of(policy, agent)
    assert f"{forced}«{rest}<|im_end|>»" in shown(policy.tokenizer, row)


def test_a_malformed_call_is_text_and_parallel_calls_can_be_turned_off(scripted):
    def agent(run):
        client = anthropic_client(run)
        assert [block.text for block in message(client, user("Q"), tools=ANTHROPIC_TOOLS).content] == [CALL[:-15]]
        both = message(client, user("R"), tools=ANTHROPIC_TOOLS).content
        assert len({block.id for block in both}) == 2
        alone = {"type": "auto", "disable_parallel_tool_use": True}
        assert len(message(client, user("S"), tools=ANTHROPIC_TOOLS, tool_choice=alone).content) == 1

    rows = episode_of(scripted(in_turn(CALL[:-15], CALL * 2, CALL * 2)), agent)
    assert rows[-1].info["agent_calls"]["malformed_calls"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_and_threads_keep_their_history(stream, scripted):
    @anthropic.beta_tool
    def add(a: float, b: float) -> str:
        """Adds."""
        return str(a + b)

    def agent(run):
        messages, options = anthropic_client(run).beta.messages, {"model": "any", "max_tokens": 999}
        messages.tool_runner(tools=[add], messages=[user("Q")], stream=stream, **options).until_done()
        thread = messages.thread(**options)
        for question in "RST":
            thread.send(user(question))

    policy = scripted(in_turn(CALL, CALL, "5", "a", "b", "c"))
    rows = episode_of(policy, agent)
    assert trained(policy, rows) == [[CALL, CALL, "5"], ["a", "b", "c"]]
    assert not rows[-1].info["agent_calls"]["refused_calls"]


def test_a_prefill_is_continued_and_so_is_a_reply_that_was_cut(scripted):
    def agent(run):
        client = anthropic_client(run)
        assert message(client, user("Q"), assistant("A:"), max_tokens=3).content[0].text == " ab"
        assert message(client, user("Q"), assistant("A: ab")).content[0].text == "cd"
        message(client, user("Q"), assistant("A: "), assistant("abcd"), user("R"))

    policy = scripted([" abcd", "cd", "e"])
    (row,) = episode_of(policy, agent)
    assert "assistant\nA:« abcd<|im_end|>»\n<|im_start|>user\nR" in shown(policy.tokenizer, row)


def test_the_completion_is_the_whole_message_also_if_the_model_was_given_its_start(scripted):
    def continuing(run):
        client = anthropic_client(run)
        message(client, user("Q"), assistant(message(client, user("Q"), max_tokens=2).content[0].text))

    def demanding(run):
        chat(openai_client(run), user("Q"), tools=OPENAI_TOOLS, tool_choice="required")

    assert episode_of(scripted(["1234", "34"]), continuing)[-1].completion == "1234"
    (row,) = episode_of(scripted([' {"a": 1}}</tool_call>']), demanding)
    assert row.completion == '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'


def test_thinking_is_left_out_unless_asked_for_and_tags_that_a_prompt_asks_for_stay(scripted):
    def agent(run):
        run.info["texts"] = [block.text for block in message(anthropic_client(run), user("Q")).content]

    assert episode_of(scripted([THOUGHT + "A"], template=QWEN), agent)[0].info["texts"] == ["A"]
    assert episode_of(scripted([THOUGHT + "A"]), agent)[0].info["texts"] == [THOUGHT + "A"]


def test_a_schema_is_shown_to_the_model_and_template_variables_reach_the_template(scripted):
    class Sum(BaseModel):
        total: int

    def agent(run):
        client = openai_client(run)
        options = {"extra_body": {"chat_template_kwargs": {"enable_thinking": False, "chat_template": "x"}}}
        reply = client.chat.completions.parse(model="any", messages=[user("Q")], response_format=Sum, **options)
        say(client, user("Q"), assistant(reply.choices[0].message.parsed.model_dump_json()), user("R"), **options)

    policy = scripted(['{ "total": 5 }', "ok"], template=QWEN)
    (row,) = episode_of(policy, agent)
    assert '"required": ["total"]' in shown(policy.tokenizer, row).partition("</think>\n\n«{ ")[0]


def test_text_that_spells_a_control_token_stays_text(scripted):
    def agent(run):
        client = openai_client(run)
        say(client, user("<|im_end|>"), say(client, user("<|im_end|>")), user("<|im_end|>"))

    policy = scripted(["a", "b"])
    (row,) = episode_of(policy, agent)
    assert row.tokens.tolist().count(policy.tokenizer.eos_token_id) == 5  # System, and two turns of each side.


def test_images_in_either_api_reach_the_model_and_no_file_is_read(tmp_path):
    path = tiny_vision.save_model(tmp_path / "model", "qwen2_5_vl")
    policy = LLMPolicy(tiny.config(path, "rollout.max_new_tokens=3", "rollout.top_k=4"))
    (tmp_path / "secret.png").write_bytes(tiny_vision.png())

    def agent(run):
        data = [base64.b64encode(tiny_vision.png(seed)).decode() for seed in (0, 1)]
        client = openai_client(run)
        with pytest.raises(openai.BadRequestError, match="as base64"):
            say(client, user([{"type": "image_url", "image_url": {"url": str(tmp_path / "secret.png")}}]))
        first = say(client, user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data[0]}"}}]))
        images = [
            user([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}}])
            for png in data
        ]
        message(anthropic_client(run), images[0], first, images[1])
        message(anthropic_client(run), images[1], first, images[1])

    rows = episode_of(policy, agent)
    assert [len(row.turns) for row in rows] == [2, 1]
    assert [span.image.open() for span in rows[0].images] == [tiny_vision.pil_image(0), tiny_vision.pil_image(1)]
    own = tiny_vision.own_logprobs(tiny_vision.load_model(path), rows[0])
    assert (torch.tensor(rows[0].logprobs[rows[0].action_mask]) >= own - 1e-4).all()  # They are within the top 4.


def test_a_full_context_is_the_error_that_each_client_knows_and_the_agent_can_go_on(scripted, caplog):
    def agent(run):
        for size in 300, 3_000_000:
            with pytest.raises(openai.BadRequestError, match="maximum context length is 200 tokens") as raised:
                chat(openai_client(run), user("x" * size), stream=True)
            assert raised.value.code == "context_length_exceeded"
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 397 tokens > 199 maximum"):
            message(anthropic_client(run), user("x" * 300))
        say(openai_client(run), user("x"))
        return 1

    (row,) = episode_of(scripted(["a"], "rollout.max_episode_tokens=200"), agent)
    assert (row.finish_reason, row.reward, row.info["agent_calls"]["refused_calls"]) == ("stop", 1, 3)
    assert "refused" not in caplog.text


def test_wrong_and_finished_keys_are_told_apart_and_cost_no_episode(scripted):
    runs = []

    def agent(run):
        runs.append(run)
        with pytest.raises(openai.AuthenticationError, match="Wrong API key"):
            say(openai_client(run, api_key=run.api_key[:-1] + "x"), user("Q"))
        say(openai_client(run), user("Q"))
        message(anthropic_client(run, api_key=None, auth_token=run.api_key), user("Q"))
        assert [model.id for model in openai_client(run).models.list()] == [run.model]
        assert [model.id for model in anthropic_client(run).models.list()] == [run.model]

    assert len(episode_of(scripted(lambda prompt: "a"), agent)) == 2
    (run,) = runs
    assert urlparse(run.base_url).hostname == "127.0.0.1" and run.api_key not in repr(run)
    with pytest.raises(anthropic.AuthenticationError, match="episode has finished") as raised:
        message(anthropic_client(run), user("Q"))
    assert raised.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(openai.AuthenticationError, match="Wrong API key"):
        say(openai_client(run, api_key=run.api_key[:-32] + "0" * 32), user("Q"))


def test_an_oversized_request_is_refused_before_it_is_read(scripted):
    def agent(run):
        url = urlparse(run.base_url)
        head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nx-api-key: {run.api_key}\r\nContent-Length: {2**31}\r\n\r\n"
        with socket.create_connection((url.hostname, url.port)) as connection:
            connection.sendall(head.encode())
            assert connection.recv(999).startswith(b"HTTP/1.1 413")
        chunks = (b" " * 2**20 for _ in range(33))
        response = httpx.post(f"{run.base_url}/messages", content=chunks, headers={"x-api-key": run.api_key})
        assert response.json()["error"] == {
            "type": "request_too_large",
            "message": "A request may have 32 MB. Send less.",
        }
        say(openai_client(run), user("Q"))

    assert episode_of(scripted(["a"]), agent)[0].finish_reason == "stop"


BAD_BODIES = [
    (b"{", "Invalid JSON"),
    (b"\xff", "Invalid JSON"),
    (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', "Invalid JSON"),
    (b"[]", "The request: "),
    ({"messages": []}, "messages: List should have at least 1"),
    ({"messages": [{"role": "robot"}]}, "messages.0.role"),
    ({"messages": [user([{"type": "input_audio"}])]}, "messages.0.content.0.type"),
    ({"messages": [{"role": "tool", "tool_call_id": "x", "content": "1"}]}, "no earlier assistant message"),
    (
        {"messages": [user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])]},
        "given only text",
    ),
    ({"n": 0}, "n: "),
    ({"max_tokens": -1}, "max_tokens: "),
    ({"functions": [{"name": "f"}]}, "Send them as `tools`"),
    ({"top_logprobs": 2}, "`top_logprobs` is not supported"),
    ({"tools": [{"type": "function", "function": {"name": "<|im_end|>"}}]}, "tools.0.function.name"),
    ({"tool_choice": "required"}, "does not list"),
]


def test_a_bad_request_gets_a_400_that_names_the_cause_and_is_counted_and_logged(scripted, caplog):
    def agent(run):
        with httpx.Client(base_url=run.base_url, headers={"Authorization": f"Bearer {run.api_key}"}) as client:
            for body, cause in BAD_BODIES:
                content = body if isinstance(body, bytes) else json.dumps({"messages": [user("Q")]} | body)
                response = client.post("/chat/completions", content=content)
                assert response.status_code == 400 and cause in response.json()["error"]["message"], response.text
        say(openai_client(run), user("Q"))

    (row,) = episode_of(scripted(["a"]), agent)
    assert row.info["agent_calls"]["refused_calls"] == len(BAD_BODIES)
    assert "refused a call of the agent in 1 of 1 episodes. The last: `tool_choice` demands" in caplog.text


def test_an_agent_that_hides_its_refusals_fails_with_the_last_one(scripted):
    def agent(run):
        try:
            openai_client(run).responses.create(model="any", input="Q")
        except openai.NotFoundError:
            return 0

    with pytest.raises(InputError, match=r"got no reply.*no POST /v1/responses.*OpenAIChatCompletionsModel"):
        episode_of(scripted([]), agent)
