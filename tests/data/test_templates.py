"""Tool calls, supervised turns and reasoning under every chat template that TRL ships."""

# ruff: noqa: RUF001  DeepSeek's tokens have wide bars.

import json
import re
from datetime import datetime
from functools import cache
from importlib.resources import files

import openai
import playing
import pytest
import tiny
from calling import chat as chat_call
from calling import openai_client, say
from transformers.utils import chat_template_utils, get_json_schema
from trl.chat_template_utils import add_response_schema

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data import Problem, split_reasoning
from ding_llm.model.source import model_source
from ding_llm.policies import LLMPolicy

NAMES = sorted(
    file.name[:-6] for file in files("trl").joinpath("chat_templates").iterdir() if file.name.endswith("jinja")
)
# One of each way to write a turn. The tests of the others are extended.
QUICK = (
    *("cohere2", "deepseek_r1_distill", "deepseekv4_1_flash", "gemma3", "gemma4_v10", "glm4moe", "glm4_7", "gptoss"),
    *("inkling", "laguna", "lfm2_2_5", "llama3_2", "mistral_medium_3_5", "muse_glimmer", "nemotron_3_nano"),
    *("olmo3_instruct", "olmo3_think", "phi3", "qwen3", "qwen3_8", "smolvlm"),
)
# The token on which each family ends an answer, and a call if that is another. The tokenizers' EOS is `</s>`.
ENDINGS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma4_v[26]$": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama3": ["<|eot_id|>"],
    "olmo3_instruct.*_training": ["<|im_end|>"],
    "llava|mistral|olmo": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "lfm2|nemotron|phi4|qwen|smollm": ["<|im_end|>"],
}
SPECIAL = r'<\|\w+\|?>|<\w+\|>|<\|"\|>|<｜[\w▁]+｜>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>|<image>'
ADDED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"
ARGUMENTS = {"text": "7 é, {a: [b]}", "times": 2, "marks": ["x", "y"], "loud": True, "note": "12"}
DATE = datetime(2026, 1, 1).strftime


def repeat(text: str, times: int, marks: list[str], loud: bool, note: str | None = None) -> str:
    """Says it again.

    Args:
        text: What.
        times: How often.
        marks: Between.
        loud: In capitals.
        note: Any.
    """
    return "Right." if locals() == ARGUMENTS else "Wrong."


TOOLS = [get_json_schema(repeat)]
HTTP = openai.DefaultHttpxClient()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(content="", count=1, **fields):
    """A turn with calls, and their results."""
    ids = [f"call{number:05}" for number in range(count)]
    calls = [{"id": key, "type": "function", "function": {"name": "repeat", "arguments": ARGUMENTS}} for key in ids]
    results = [{"role": "tool", "tool_call_id": key, "name": "repeat", "content": "Right."} for key in ids]
    return [assistant(content, tool_calls=calls, **fields), *results]


def squeezed(text):
    return "".join(text.split())


def endings(name):
    tokens = next(tokens for pattern, tokens in ENDINGS.items() if re.match(pattern, name))
    return tokens[0], tokens[-1]


@cache
def family_tokenizer(template):
    tokenizer = playing.byte_tokenizer(template, "</s>", re.findall(SPECIAL, template))
    tokenizer.add_tokens(sorted(set(re.findall(ADDED, template))))
    return tokenizer


@cache
def offline_config(path, name, variables):
    return tiny.config(path, f"algorithm.name={name}", f"data.chat_template_kwargs={variables}")


class Chat:
    """A model that has a template and its family's tokens, declares only `</s>` as its EOS, and follows a script."""

    def __init__(self, policy, monkeypatch, template):
        self.tokenizer = family_tokenizer(template)
        self.policy = policy
        self.cfg = policy.cfg
        self.source = model_source(self.cfg)
        monkeypatch.setattr(self.source, "tokenizer", self.tokenizer)
        monkeypatch.setattr(self.source, "stop_ids", frozenset({self.tokenizer.eos_token_id}))

    def prompt(self, messages, **row):
        return self.tokenizer.decode(self.source.encoder(self.cfg).encode(Problem(messages, row=row)))

    def rendered(self, messages, **options):
        """What transformers makes of the messages."""
        options |= {"tokenize": False, "strftime_now": DATE}
        if "Hello" not in self.tokenizer.apply_chat_template([user("Hello")], tokenize=False):
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return self.tokenizer.apply_chat_template(messages, **options)

    def taught(self, name="sft", **row):
        cfg = offline_config(self.cfg.model.path, name, json.dumps(self.cfg.data.chat_template_kwargs))
        return mw.offline_dataset(cfg, [row])[0]

    def turns(self, rows):
        """The context and the trained text of each turn."""
        texts = [playing.shown(self.tokenizer, row) for row in rows]
        return [
            (re.sub("[«»]", "", text[: turn.start()]), turn[1])
            for text in texts
            for turn in re.finditer("«(.*?)»", text, re.DOTALL)
        ]

    def play(self, replies, prompt="Question", **how):
        """The model runs on after each reply, unless its last token stops it."""
        self.policy.engine = playing.ScriptedEngine(self.tokenizer, [f"{reply} And on." for reply in replies])
        return playing.play(self.policy, [Problem(prompt)], 1, **how)


@pytest.fixture(scope="module")
def policy_with(tmp_path_factory):
    path = playing.save_text_model(tmp_path_factory.mktemp("model"), max_position_embeddings=32768)
    return cache(lambda *settings: LLMPolicy(tiny.config(path, "rollout.max_new_tokens=2000", *settings)))


@pytest.fixture
def chat_with(policy_with, monkeypatch):
    def make(name, *settings, template=None):
        return Chat(policy_with(*settings), monkeypatch, template or playing.template_source(name))

    return make


@pytest.fixture(scope="module", params=tiny.extended_but(NAMES, QUICK))
def name(request):
    """The tests of one template run together, so that it is compiled once."""
    return request.param


def asking(*questions):
    async def workflow(episode):
        await episode.reply()
        for question in questions:
            episode.messages.append(user(question))
            await episode.reply()

    return workflow


def test_each_answer_is_trained_in_the_context_of_sampling_up_to_the_templates_token(name, chat_with):
    chat = chat_with(name)
    messages = [user("Question"), assistant("First"), user("More"), assistant("Second")]
    turns = chat.turns(chat.taught(messages=messages))
    assert len(turns) == 2 and turns[0][0] == chat.prompt("Question") and "Question" in turns[0][0]
    for (context, trained), index in zip(turns, (1, 3), strict=True):
        assert squeezed(context) == squeezed(chat.rendered(messages[:index], add_generation_prompt=True))
        assert trained.endswith(endings(name)[0]) and trained.count(endings(name)[0]) == 1
    rows = chat.play([trained for _, trained in turns], workflow=asking("More"))
    assert chat.turns(rows) == turns
    reasoning, answer = split_reasoning(rows[-1].completion)
    assert (reasoning, answer.strip()) == ("", "Second")
    chosen, rejected = chat.turns(chat.taught("dpo", prompt="Question", chosen="First", rejected="Worse"))
    assert chosen == turns[0] and rejected == (chosen[0], chosen[1].replace("First", "Worse"))


def test_call_that_sft_teaches_is_made_and_has_the_templates_form(name, chat_with, caplog):
    chat = chat_with(name)
    messages = [user("Question"), *calling(), assistant("Done")]
    turns = chat.turns(chat.taught(messages=messages, tools=TOOLS))
    (asked, call), (answered, answer) = turns
    assert "Says it again." in asked and "Right." in answered and "Right." not in call + answer
    assert call.endswith(endings(name)[1]) and answer.endswith(endings(name)[0])
    if "To call one of these tools" not in asked:
        own = chat.rendered(messages[:2], tools=TOOLS) + endings(name)[1]
        assert squeezed(call.rpartition("</think>")[2]) in squeezed(own)
        assert squeezed(answered) == squeezed(chat.rendered(messages[:3], tools=TOOLS, add_generation_prompt=True))
    rows = chat.play([call, answer], tools=[repeat])
    assert rows[-1].messages[1]["tool_calls"] == messages[1]["tool_calls"] and rows[-1].messages[2] == messages[2]
    assert chat.turns(rows) == turns and "cannot be read" not in caplog.text

    broken = call[: call.index("times")] + "</parameter><arg_key>" * ("<function=" in call or "<arg_key>" in call)
    rows = chat.play([broken + endings(name)[1], answer], tools=[repeat])
    assert rows[-1].info == {"tool_calls": 0, "tool_errors": 1} and len(chat.turns(rows)) == 2


def agent_with_tools(**options):
    def agent(run):
        client, messages = openai_client(run, http_client=HTTP), [user("Question")]
        reply = chat_call(client, *messages, tools=TOOLS, **options).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": repeat(**json.loads(call.function.arguments))}
            for call in reply.tool_calls
        ]
        messages += [assistant(reply.content, tool_calls=reply.tool_calls), *results]
        answer = say(client, *messages, tools=TOOLS)
        assert answer["content"].strip().endswith("Done")
        say(client, *messages, answer, user("More"), tools=TOOLS)

    return agent


def test_an_agent_gets_the_contexts_of_the_tool_loop_and_can_demand_a_call(name, chat_with):
    def without_ending(reply):
        return reply.removesuffix(endings(name)[0]).removesuffix(endings(name)[1])

    def without_ids(text):
        return re.sub(r"call0000\d|\b[0-9a-f]{9}\b", "ID", text)

    chat = chat_with(name)
    for turn in calling(), calling("Well.", 2, reasoning_content="Ponder"):
        taught = chat.taught(messages=[user("Question"), *turn, assistant("Done")], tools=TOOLS)
        (_, call), (_, answer) = chat.turns(taught)
        (asked, _), (expected, _) = chat.turns(chat.play([call, answer], tools=[repeat]))
        first, second, third = chat.turns(chat.play([call, answer, answer], agent=agent_with_tools()))
        assert first == (asked, call) and second[0].startswith(asked + without_ending(call))
        assert without_ids(second[0].partition("Right.")[2]) == without_ids(expected.partition("Right.")[2])
        assert second[0].count("Right.") == len(turn) - 1 and second[0].count("times") == expected.count("times")
        assert third[0].startswith(second[0] + without_ending(answer)) and "More" in third[0]

    (asked, call), _ = chat.turns(chat.taught(messages=[user("Question"), *calling(), assistant("Done")], tools=TOOLS))
    replies = iter([answer, answer])
    chat.policy.engine = playing.ScriptedEngine(
        chat.tokenizer, lambda prompt: next(replies) if "Right." in prompt else (asked + call).removeprefix(prompt)
    )
    rows = playing.play(chat.policy, [Problem("Question")], 1, agent=agent_with_tools(tool_choice="required"))
    context, rest = chat.turns(rows)[0]
    assert context + rest == asked + call and "repeat" in context.removeprefix(asked)


def test_turn_with_reasoning_text_and_two_calls(name, chat_with):
    chat = chat_with(name)
    messages = [user("Question"), *calling("Well.", 2, reasoning_content="Ponder"), assistant("Done")]
    (_, call), (answered, answer) = chat.turns(chat.taught(messages=messages, tools=TOOLS))
    rows = chat.play([call, answer], tools=[repeat])
    assert rows[-1].info == {"tool_calls": 2, "tool_errors": 0}
    assert [message["content"] for message in rows[-1].messages[2:4]] == ["Right."] * 2
    assert chat.turns(rows)[1][0].endswith(answered[answered.index("Right.") :]) and answered.count("Right.") == 2
    assert "Well." not in answered.rpartition("Right.")[2]


def test_reasoning_is_trained_and_its_mark_stands_once(name, chat_with):
    chat = chat_with(name)

    def last_turn(text):
        return text.rpartition("Question")[2]

    for prefill in "<think>", "<think>\nSo", "Let me see.\n<think>\n":
        messages = [user("Question"), assistant(prefill)]
        prompt = chat.prompt(messages)
        assert prompt.endswith(prefill) and re.findall("</?think>", last_turn(prompt)) == ["<think>"]
        ((context, trained),) = chat.turns(chat.taught(prompt=messages, completion=[assistant("Ponder</think>First")]))
        assert context == prompt and squeezed(trained).startswith("Ponder</think>First")
        rows = chat.play([trained], messages, workflow=asking())
        assert chat.turns(rows) == [(context, trained)]
        assert squeezed(rows[0].messages[1]["content"]) == squeezed(f"{prefill}Ponder</think>First")

    messages = [user("Question"), assistant("<think>Ponder</think>First"), user("More"), assistant("Second")]
    turns = chat.turns(chat.taught(messages=messages))
    context, trained = turns[0]
    assert chat.prompt("Question").startswith(context) and "Ponder" in trained and trained.endswith(endings(name)[0])
    assert re.findall("</?think>|Ponder|First", last_turn(context + trained)) == [
        "<think>",
        "Ponder",
        "</think>",
        "First",
    ]
    assert turns[1][0].rpartition("More")[0].rpartition("Question")[2].count("<think>") <= 1
    if context == chat.prompt("Question"):
        assert chat.turns(chat.play([trained for _, trained in turns], workflow=asking("More"))) == turns


@pytest.mark.parametrize(
    ("name", "reasoning"),
    [
        ("qwen3", "<think>\nPonder\n</think>\n\n"),
        ("qwen3_8", "Ponder\n</think>\n\n"),
        ("deepseek_r1_distill", "Ponder</think>"),
        ("gptoss", "<|channel|>analysis<|message|>Ponder<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("gemma4", "<|channel>thought\nPonder\n<channel|>"),
        ("mistral_medium_3_5", "[THINK]Ponder[/THINK]"),
        ("inkling", "<|content_thinking|>Ponder<|end_message|><|message_model|><|content_text|>"),
        ("muse_spark", " to=self<|message|>Ponder<|eom|><|start|>assistant to=user<|message|>"),
    ],
)
def test_reasoning_beside_the_content_has_the_familys_marks_in_training_and_in_history(name, reasoning, chat_with):
    chat = chat_with(name)
    for field in "reasoning_content", "thinking":
        messages = [user("Question"), assistant("First", **{field: "Ponder"}), user("More"), assistant("Second")]
        turns = chat.turns(chat.taught(messages=messages))
        assert turns[0][0] == chat.prompt("Question") and turns[0][1].startswith(f"{reasoning}First")
    rows = chat.play([trained for _, trained in turns], workflow=asking("More"))
    assert chat.turns(rows) == turns and split_reasoning(rows[-1].messages[1]["content"]).answer.strip() == "First"


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("qwen3", "Look <search>a", "So"),
        ("qwen3_8", "Look <search>a", "So</think>"),
        ("gptoss", "<|channel|>analysis<|message|>Look", "So<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reply_that_was_cut_goes_on_from_its_own_tokens(name, first, second, chat_with):
    async def workflow(episode):
        await episode.reply(max_new_tokens=len(episode.tokenizer.encode(first)))
        episode.messages[-1]["content"] += "<found>b</found>"
        await episode.reply()

    chat = chat_with(name, "rollout.on_truncation=score")
    ending = f"{second}First{endings(name)[0]}"
    (row,) = chat.play([first, ending], workflow=workflow)
    assert playing.shown(chat.tokenizer, row) == f"{chat.prompt('Question')}«{first}»<found>b</found>«{ending}»"
    assert len(row.messages) == 2 and "".join(row.messages[1].values()).count("Look") == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "gemma4", "lfm2_2_5", "llama3_1"])
def test_tokenizers_own_response_template_reads_the_same_call(name, chat_with, monkeypatch):
    chat = chat_with(name)
    messages = [user("Question"), *calling(), assistant("Done")]
    turns = chat.turns(chat.taught(messages=messages, tools=TOOLS))
    monkeypatch.setattr(chat.tokenizer, "response_template", None, raising=False)
    add_response_schema(chat.tokenizer)
    rows = chat.play([trained for _, trained in turns], tools=[repeat])
    assert rows[-1].messages[2] == messages[2] and chat.turns(rows) == turns


def test_text_after_a_stop_string_does_not_repeat_the_rest_of_its_token(chat_with):
    async def workflow(episode):
        await episode.reply(stop=["<tool_"])
        episode.messages[-1]["content"] += "call>b"
        await episode.reply()

    chat = chat_with("qwen3")
    (row,) = chat.play(["a<tool_call>", "c<|im_end|>"], workflow=workflow)
    assert playing.shown(chat.tokenizer, row).endswith("assistant\n«a<tool_call>»b«c<|im_end|>»")
    assert row.messages[1] == assistant("a<tool_call>bc")


@pytest.mark.parametrize("reply", ["<think>\nSo ponder</think>First", "<think> ponder</think>First"])
def test_reply_that_opens_the_reasoning_after_a_prefill_does_so_once(reply, chat_with):
    chat = chat_with("qwen3")
    prompt = [user("Question"), assistant("<think>\nSo ")]
    ((context, trained),) = chat.turns(chat.taught(prompt=prompt, completion=[assistant(reply)]))
    assert (context, trained) == (chat.prompt(prompt), "ponder\n</think>\n\nFirst<|im_end|>")


def test_system_prompt_that_moves_to_the_last_question_is_in_each_turns_context(chat_with):
    chat = chat_with(None, template=MOVING_SYSTEM)
    messages = [{"role": "system", "content": "Rules."}, user("Question"), assistant("First"), user("More")]
    assert chat.turns(chat.taught(messages=[*messages, assistant("Second")])) == [
        ("[INST]Rules.Question[/INST]", "First</s>"),
        ("[INST]Question[/INST]First</s>[INST]Rules.More[/INST]", "Second</s>"),
    ]


MOVING_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]{{ messages[0].content if loop.last else '' }}"
    "{{ m.content }}[/INST]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
OWN_FORM = (
    "{{ tools | tojson if tools else '' }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}RUN {{ call.function.name }} WITH {{ call.function.arguments | tojson }};"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
OWN_CALL = 'RUN ring WITH {"times": 2};</s>'


def ring(times: int) -> str:
    return "Ring" * times


def test_form_that_cannot_be_read_gives_way_to_one_that_can_and_is_no_answer(chat_with, caplog):
    chat = chat_with(None, template=OWN_FORM)
    told = '<tool_call>{"name": "ring", "arguments": {"times": 2}}</tool_call></s>'
    (row,) = chat.play([OWN_CALL, told, "I did ring.</s>"], tools=[ring])
    assert row.info == {"tool_calls": 1, "tool_errors": 1} and row.messages[-2]["content"] == "RingRing"
    assert "write <tool_call>" in chat.turns([row])[0][0] and "Write <tool_call>" in row.messages[2]["content"]
    assert "RUN probed_tool WITH" in caplog.text and "cannot be read" in caplog.text


def test_response_template_keeps_a_form_that_only_it_can_read(chat_with, monkeypatch):
    chat = chat_with(None, template=OWN_FORM)
    function = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    calls = {"open_pattern": r"RUN (?P<name>\w+) WITH ", "close": ";", "content": "json", "repeats": True}
    fields = {"tool_calls": calls | {"transform": function}, "content": {"close": "</s>"}}
    monkeypatch.setattr(chat.tokenizer, "response_template", {"start_anchor": "<|assistant|>", "fields": fields})
    (row,) = chat.play([OWN_CALL, OWN_CALL.replace("2", ""), "Done</s>"], tools=[ring])
    assert row.info == {"tool_calls": 1, "tool_errors": 1} and "<tool_call>" not in chat.tokenizer.decode(row.tokens)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("llama3_1", 'I will call {"name": "ring", "parameters": {"times": 2}}<|eot_id|>'),
        ("glm4moe", "ring twice<|observation|>"),
        ("gemma4", "call:ring{times:2}<tool_call|><turn|>"),
    ],
)
def test_attempt_at_a_call_is_no_answer(name, reply, chat_with):
    rows = chat_with(name).play([reply, f"Done{endings(name)[0]}"], tools=[ring])
    assert rows[-1].info == {"tool_calls": 0, "tool_errors": 1}


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("mistral_medium_3_5", '[TOOL_CALLS]ring[ARGS]{"times": 2}'),
        ("gemma4", '<|tool_call>call:ring{times:<|"|>2<|"|>}<tool_call|>'),
        ("gptoss", ' to=functions.ring<|channel|>commentary json<|message|>{"times": 2}'),
    ],
)
def test_rewards_see_the_tokens_of_a_call(name, call, chat_with):
    (row,) = chat_with(name).play([call + endings(name)[1]])
    assert (row.completion, row.finish_reason) == (call, "stop")


@pytest.mark.parametrize("name", [name for name in NAMES if "strftime_now" in playing.template_source(name)])
def test_prompt_does_not_depend_on_the_clock(name, chat_with, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2031, 5, 6)

    chat = chat_with(name)
    today = chat.prompt("Question", tools=TOOLS)
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert "2031" in chat.tokenizer.apply_chat_template([user("Question")], tools=TOOLS, tokenize=False)
    assert chat.prompt("Question", tools=TOOLS) == today and "2026" in today
    assert "2029" in chat.prompt("Question", tools=TOOLS, chat_template_kwargs={"strftime_now": "2029-02-03"})


def test_variables_of_the_config_reach_prompts_examples_and_episodes_and_a_rows_own_go_over_them(chat_with):
    chat = chat_with("qwen3", "data.chat_template_kwargs={enable_thinking: false}")
    closed = chat.rendered([user("Question")], add_generation_prompt=True, enable_thinking=False)
    assert chat.prompt("Question") == closed and closed.endswith("</think>\n\n")
    assert "<think>" not in chat.prompt("Question", chat_template_kwargs='{"enable_thinking": true}')
    turns = [(closed, "First<|im_end|>")]
    assert chat.turns(chat.taught(prompt="Question", completion="First")) == turns
    assert chat.turns(chat.play(["First<|im_end|>"], workflow=asking())) == turns


def test_variables_reach_the_probes(chat_with):
    template = OWN_FORM.replace("if tools", "if tools and listed")
    assert "To call one of" in chat_with(None, template=template).prompt("Question", tools=TOOLS)
    listed = chat_with(None, "data.chat_template_kwargs={listed: true}", template=template)
    assert "To call one of" not in listed.prompt("Question", tools=TOOLS)


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("qwen3_training", "{enable_thinkng: false}", "never reads 'enable_thinkng'.*Did you mean 'enable_thinking'"),
        ("qwen3", "{think: false}", "never reads 'think'"),
        ("qwen3", "{tools: []}", "never reads 'tools'"),
        ("llama3_2", "{strftime_now: today}", "is a date"),
    ],
)
def test_variable_that_has_no_effect_is_refused(name, variables, message, chat_with):
    with pytest.raises(InputError, match=message):
        chat_with(name, f"data.chat_template_kwargs={variables}").prompt("Question")


def test_rows_variable_for_another_model_is_only_noted(chat_with, caplog):
    chat = chat_with("smollm2")
    assert chat.prompt("Question", chat_template_kwargs={"effort": "low"}) == chat.prompt("Question")
    assert "never reads 'effort'" in caplog.text
