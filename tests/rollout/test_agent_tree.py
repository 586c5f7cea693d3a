"""How an agent's calls become the rows of its episode."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import playing
import pytest
import tiny
from calling import (
    CALL,
    OPENAI_TOOLS,
    assistant,
    chat,
    episode_of,
    in_turn,
    openai_client,
    say,
    trained,
    user,
)
from playing import play, shown

from ding_llm import InputError
from ding_llm.data import Problem, collate
from ding_llm.display.rollouts import rollouts_html
from ding_llm.policies import LLMPolicy
from ding_llm.rewards.scorer import Scorer

QWEN = ("qwen3",)


def thinking(thought, answer):
    return f"<think>\n{thought}\n</think>\n\n{answer}"


def result_of(call_id):
    return {"role": "tool", "tool_call_id": call_id, "content": "5"}


def test_replies_that_would_tokenise_otherwise_keep_their_ids_and_their_mask(text_model):
    """A random model writes broken UTF-8 and special tokens, of which its text has lost the ids."""
    policy = LLMPolicy(tiny.config(text_model(), "rollout.max_new_tokens=12"))

    def agent(run):
        client, messages = openai_client(run), []
        for question in "QRS":
            messages += [user(question)]
            messages += [say(client, *messages)]
        run.info["said"] = "".join(reply["content"] for reply in messages[1::2])

    rows = play(policy, [Problem("Q")], 3, agent=agent)
    assert [len(row.turns) for row in rows] == [3] * 3
    for row in rows:
        assert "\ufffd" in row.info["said"] and row.action_mask.sum() > 24
        tiny.assert_close(
            tiny.own_logprobs(policy.model, row), policy.model.lm_head.weight.new(row.logprobs[row.action_mask])
        )


@pytest.mark.parametrize("arguments", ['{"a":2,"b":3}', '{\n  "b": 3.0,\n  "a": 2.0\n}'])
@pytest.mark.parametrize("sent", [{}, {"reasoning_content": "hm"}, {"content": "<think>hm</think>"}, {"content": None}])
def test_reformatted_json_dropped_thinking_and_new_ids_still_extend_the_sampled_ids(arguments, sent, scripted):
    def agent(run):
        client = openai_client(run)
        chat(client, user("Q"), tools=OPENAI_TOOLS)
        calls = [{"id": "mine", "type": "function", "function": {"name": "add", "arguments": arguments}}]
        messages = [user("Q"), assistant("", tool_calls=calls) | sent, result_of("mine")]
        answer = say(client, *messages, tools=OPENAI_TOOLS)
        say(
            client,
            *messages,
            assistant([{"type": "text", "text": f" {answer['content']}\n"}]),
            user("R"),
            tools=OPENAI_TOOLS,
        )

    replies = [thinking("hm", CALL), thinking("so", "5"), "ok"]
    policy = scripted(replies, template=QWEN)
    assert trained(policy, episode_of(policy, agent)) == [replies]


def test_with_the_templates_history_dropped_thinking_starts_a_branch_and_all_else_does_not(scripted):
    def agent(run):
        client = openai_client(run)
        say(client, user("Q"), say(client, user("Q")), user("R"))

    replies = [thinking("hm", "a"), "b"]
    policy = scripted(in_turn(*replies), "rollout.agent_history=template", template=QWEN)
    rows = episode_of(policy, agent)
    assert trained(policy, rows) == [replies[:1], ["b"]] and "hm" not in shown(policy.tokenizer, rows[1])
    policy = scripted(in_turn("a", "b"), "rollout.agent_history=template", template=QWEN)
    assert trained(policy, episode_of(policy, agent)) == [["a", "b"]]


def test_a_turn_that_the_harness_invented_is_never_trained_nor_scored(scripted):
    def agent(run):
        client = openai_client(run)
        examples = [user("Example"), assistant("42"), user("Q")]
        say(client, *examples, say(client, *examples), user("R"), assistant("Made up"), user("S"))

    policy = scripted(["a", "b"])
    rows = episode_of(policy, agent)
    assert trained(policy, rows) == [["a", "b"]] and "Made up" in shown(policy.tokenizer, rows[0])
    seen = []
    Scorer(policy.cfg, lambda solution_str, **_: seen.append(solution_str) or 0).score(rows)
    assert seen == ["a\nR\nMade up\nS\nb"]


@pytest.mark.parametrize("change", ["tools", "system", "template"])
def test_a_reward_gets_the_earlier_replies_of_a_conversation_that_has_branched(change, scripted):
    def agent(run):
        client, messages = openai_client(run), [user("Example"), assistant("a"), user("Q")]
        messages += [say(client, *messages, tools=OPENAI_TOOLS if change == "tools" else []), user("R")]
        system = [{"role": "system", "content": "Handed off"}] if change == "system" else []
        say(client, *system, *messages)

    history = "template" if change == "template" else "sampled"
    policy = scripted(in_turn(thinking("hm", "a"), "b"), f"rollout.agent_history={history}", template=QWEN)
    rows, seen = episode_of(policy, agent), []
    Scorer(policy.cfg, lambda solution_str, **_: seen.append(solution_str) or 0).score(rows)
    assert len(rows) == 2 and seen == ["a\nR\nb"]


EDITS = {
    "question": lambda messages: [user("Other"), *messages[1:]],
    "reply": lambda messages: [messages[0], assistant("a!"), *messages[2:]],
    "thinking": lambda messages: [messages[0], assistant("a", reasoning_content="edited"), *messages[2:]],
    "system": lambda messages: [{"role": "system", "content": "New"}, *messages],
    "window": lambda messages: messages[2:],
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_history_is_linked_to_no_reply_that_it_does_not_show(edit, scripted):
    def agent(run):
        client, messages = openai_client(run), [user("Q")]
        messages += [say(client, *messages), user("R")]
        messages += [say(client, *messages), user("S")]
        say(client, *EDITS[edit](messages))

    replies = [thinking("one", "a"), thinking("two", "b"), "c"]
    policy = scripted(in_turn(*replies), template=QWEN)
    rows = episode_of(policy, agent)
    assert trained(policy, rows) == [replies[:2], ["c"]]
    assert not {"one", "two"} & set(shown(policy.tokenizer, rows[1]).split())


def test_a_later_edit_or_other_tools_keep_only_what_is_unchanged(scripted):
    def agent(run):
        client = openai_client(run)
        start = [user("Q"), say(client, user("Q"))]
        second = say(client, *start, user("R"))
        say(client, *start, user("R"), second, user("S"), tools=OPENAI_TOOLS)
        say(client, *start, user("Other"), second, user("S"))

    replies = [thinking("one", "a"), thinking("two", "b"), "c", "d"]
    policy = scripted(in_turn(*replies), template=QWEN)
    rows = episode_of(policy, agent)
    assert trained(policy, rows) == [replies[1:2], ["c"], [replies[0], "d"]]
    texts = [shown(policy.tokenizer, row) for row in rows]
    assert [("\none" in text, "\ntwo" in text) for text in texts] == [(True, True), (False, False), (True, False)]


def test_replies_that_look_alike_are_told_apart_by_their_call_ids_or_thinking(scripted):
    def agent(run):
        client = openai_client(run)
        first = chat(client, user("Q"), tools=OPENAI_TOOLS, n=2).choices[0].message
        say(
            client,
            user("Q"),
            assistant("", tool_calls=first.tool_calls),
            result_of(first.tool_calls[0].id),
            tools=OPENAI_TOOLS,
        )
        say(client, user("R"), chat(client, user("R"), n=2).choices[0].message, user("S"))

    replies = [thinking("1", CALL), thinking("2", CALL), "x", thinking("3", "a"), thinking("4", "a"), "y"]
    policy = scripted(in_turn(*replies), template=QWEN)
    assert trained(policy, episode_of(policy, agent)) == [replies[1:2], replies[0:3:2], replies[4:5], replies[3::2]]


@pytest.mark.parametrize("seed", range(4))
def test_in_any_tree_each_reply_is_trained_once_after_the_messages_that_it_answered(seed, scripted):
    rng, asked = random.Random(seed), {}

    def agent(run):
        client, conversations = openai_client(run), [[]]
        for _ in range(18):
            messages = [*rng.choice(conversations), user(rng.choice("QR"))]
            if rng.random() < 0.3:
                place = rng.randrange(len(messages))
                messages[place] = messages[place] | {"content": "edit"}
            reply = say(client, *messages)
            asked[reply["content"]] = policy.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
            conversations.append([*messages, reply])

    policy = scripted(in_turn(*(f"r{number}." for number in range(18))))
    contexts = []
    for row in episode_of(policy, agent):
        starts = np.flatnonzero(np.diff(row.action_mask.astype(int)) == 1) + 1
        for start, turn in zip(starts, row.turns, strict=True):
            reply = policy.tokenizer.decode(row.tokens[start : turn["end"] - 1])
            contexts.append((reply, policy.tokenizer.decode(row.tokens[:start])))
    assert sorted(contexts) == sorted(asked.items())


@pytest.mark.parametrize("mark", [{"extra_headers": {"X-Train": "false"}}, {"model": "policy:no-train"}])
def test_a_marked_call_is_context_but_is_neither_trained_nor_the_completion(mark, scripted):
    def agent(run):
        client = openai_client(run)
        messages = [user("Q"), say(client, user("Q"), **mark), user("R")]
        say(client, *messages, say(client, *messages), user("Title?"), **mark)
        return 1

    policy = scripted(in_turn(thinking("hm", "a"), "b", "title"), template=QWEN)
    (row,) = rows = episode_of(policy, agent)
    assert trained(policy, rows) == [["b"]] and "hm" in shown(policy.tokenizer, row)
    assert (row.completion, row.messages[-1], row.reward) == ("b", assistant("b"), 1)
    assert row.info["agent_calls"]["untrained_replies"] == 2
    with pytest.raises(InputError, match="no reply that can be trained"):
        episode_of(scripted(["a"]), lambda run: say(openai_client(run), user("Q"), **mark) and 1)


class HeldEngine(playing.ScriptedEngine):
    """Never finishes a reply to `Slow`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.held, self.holding, self.aborted = set(), threading.Event(), threading.Event()

    def submit(self, request):
        if "Slow" not in self.tokenizer.decode(request.prompt):
            return super().submit(request)
        self.held.add(request_id := next(self.ids))
        self.holding.set()
        return request_id

    def abort(self, request_id):
        self.held.remove(request_id)
        self.aborted.set()


@pytest.mark.parametrize("how", ["timeout", "closed stream", "left behind"])
def test_a_reply_that_the_client_never_received_is_dropped_from_the_engine_and_not_trained(how, scripted):
    policy = scripted([])
    engine = policy.engine = HeldEngine(policy.tokenizer, in_turn("a"))
    pool, left = ThreadPoolExecutor(1), []

    def agent(run):
        client = openai_client(run)
        if how == "timeout":
            with pytest.raises(openai.APITimeoutError):
                say(client, user("Slow"), timeout=0.5)
        elif how == "closed stream":
            with chat(client, user("Slow"), stream=True) as stream:
                assert next(stream).choices[0].delta.role == "assistant" and engine.holding.wait(30)
        else:
            left.append(pool.submit(say, client, user("Slow")))
        assert (engine.holding if left else engine.aborted).wait(30)
        say(client, user("Q"))

    rows = episode_of(policy, agent)
    assert trained(policy, rows) == [["a"]] and rows[0].info["agent_calls"]["undelivered_replies"] == 1
    assert not engine.held and all(isinstance(call.exception(), openai.AuthenticationError) for call in left)


def sampling_agent(run):
    client, messages = openai_client(run), []
    for options in {"temperature": 0.5, "top_p": 0.8, "seed": 1}, {}, {"temperature": 0}:
        messages += [user("Q")]
        messages += [say(client, *messages, **options)]
    run.info["last"] = messages[-1]["content"]


def test_the_runs_sampling_holds_unless_the_agents_is_allowed_and_the_learner_scores_what_was_sampled(text_model):
    results = {}
    for allowed in False, True:
        settings = "rollout.temperature=0.9", f"rollout.agent_sampling={allowed}"
        policy = LLMPolicy(tiny.config(text_model(), *settings))
        rows = play(policy, [Problem("Q")], 2, agent=sampling_agent)
        assert rows[0].completion_ids != rows[len(rows) // 2].completion_ids
        assert rows[-1].completion == rows[-1].info["last"]
        for row in rows:
            row.advantages = row.action_mask.astype("float32")
        assert policy.forward(collate(rows))["logprob_gap"] < 1e-4
        results[allowed] = [(row.temperature, len(row.turns), row.kept_ids is not None) for row in rows]
    assert results == {False: [(0.9, 3, False)] * 2, True: [(0.5, 1, True), (0.9, 1, False)] * 2}

    def penalising(run):
        say(openai_client(run), user("Q"), frequency_penalty=1)

    with pytest.raises(openai.BadRequestError, match="frequency_penalty"):
        episode_of(policy, penalising)


def sub_agents(order):
    def agent(run):
        client = openai_client(run)
        plan = say(client, user("Plan it"))

        def work(name):
            task = user(name * 40)
            return say(client, task, say(client, task), user("More"))["content"]

        with ThreadPoolExecutor(3) as pool:
            done = dict(zip(order, pool.map(work, order), strict=True))
        say(client, user("Plan it"), plan, user(json.dumps(done, sort_keys=True)))

    return agent


def test_parallel_sub_agents_repeat_in_any_order_and_each_token_goes_through_the_model_once(text_model):
    policy = LLMPolicy(tiny.config(text_model(), "model.kernels=torch"))
    policy.rollout([Problem("The checks at start-up read tokens too.")], 1)
    read = []
    policy.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    rows = episode_of(policy, sub_agents("xyz"))
    assert [len(row.turns) for row in rows] == [2] * 4
    prefixes = {tuple(row.tokens[:end]) for row in rows for end in range(1, len(row.tokens))}
    assert sum(read) == len(prefixes)
    again = episode_of(policy, sub_agents("zxy"))
    assert sorted(row.tokens.tolist() for row in again) == sorted(row.tokens.tolist() for row in rows)


def test_the_viewer_shows_each_branch_as_text(scripted):
    def agent(run):
        client = openai_client(run)
        side = [user("<b>Side</b>"), say(client, user("<b>Side</b>"))]
        say(client, *side, user("Title?"), model="policy:no-train")
        say(client, user("Main"))

    policy = scripted(in_turn("first", "title", "second"))
    html = rollouts_html(episode_of(policy, agent), policy.tokenizer)
    branch, _, main = html.partition("The history changes or branches here, and starts anew.")
    assert "Main" in main and "model, turn 2" in main and "second" in main
    assert "&lt;b&gt;Side" in branch and "first" in branch and "second" not in branch
