import re
from html.parser import HTMLParser

import playing
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from ding_llm.data import Experience, Problem
from ding_llm.display import Rollouts, curves_html, rollouts_html, tokens_html
from ding_llm.display.search import Search
from ding_llm.display.tokens import NO_TOKENIZER, token_texts
from ding_llm.framework import OnlineRLContext

NASTY = '</code></style><script>alert(1)</script>" onclick="x\n\n# **bold** $a$ \\(b\\) &lt;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.open, self.tags, self.texts = [], [], []
        self.feed(html)
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.open += [tag] * (tag != "br")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, text):
        self.texts += [(text, "code" in self.open)] * ("style" not in self.open)

    @property
    def text(self):
        return " ".join(text for text, _ in self.texts if text.strip())

    def having(self, kind):
        return [attributes for _, attributes in self.tags if kind in attributes.get("class", "").split()]


def reply(text="a", reward=0.0, **more):
    return Experience([1, 2, 3], [0, 1, 1], [0, -0.1, -3], completion=text, reward=reward, **more)


def test_text_stays_text_wherever_it_is():
    class Says:
        def decode(self, ids, skip_special_tokens):
            return NASTY * len(ids)

    messages = [{"role": NASTY, "content": NASTY}, {"role": "assistant", "content": [{"text": NASTY}]}]
    fields = {"group": NASTY, "finish_reason": NASTY, "info": {NASTY: NASTY, "error": NASTY}, "problem": Problem(NASTY)}
    rows = [reply(NASTY, **fields), reply(messages=messages, turns=[{"reward": 1, "finish_reason": NASTY}])]
    ctx = OnlineRLContext(rollouts=rows, info_for_logging={NASTY: NASTY, "b": 1})
    for html in (rollouts_html(rows, Says()), ctx._repr_html_(), curves_html([{"step": 1, NASTY: 1}], [NASTY])):
        page = Page(html)
        assert NASTY in page.text
        assert "\n" not in html
        assert not any(tag == "script" or {"onclick", "src", "href"} & set(attributes) for tag, attributes in page.tags)
        assert {"tex2jax_ignore", "mathjax_ignore"} <= set(page.tags[0][1]["class"].split())
    assert Page(rollouts_html([reply(NASTY, problem=Problem(NASTY))])).texts.count((NASTY, True)) == 2


def test_unseen_characters_are_spelled_out():
    rows = Rollouts([reply("\x1b[2J\0\u202e\ud800")])
    assert "\\x1b[2J\\x00\\u202e\\ud800" in Page(rows._repr_html_().encode().decode()).text
    assert repr(rows).replace("\n", "").isprintable()


def test_a_group_shows_rewards_against_its_mean():
    rows = [reply("x", 1.0), reply("y", 0.0, finish_reason="length"), reply("", float("nan")), reply("z", 0.5)]
    page = Page(rollouts_html(rows))
    assert "group 0 4 replies, mean reward 0.5, 1 unscored 1 x stop 2 tokens" in page.text
    assert [tag["class"].split()[1:] for tag in page.having("d-score")] == [["d-up"], ["d-down"], [], []]
    assert len(page.having("d-flag")) == 1
    assert "unscored (no text)" in page.text


def test_a_cell_shows_a_few_groups_and_says_so():
    rows = Rollouts([reply(group=group) for group in range(20)], tokenizer=None)
    page = Page(rows._repr_html_())
    assert len(page.having("d-card")) == 4
    assert "20 groups, 20 replies, mean reward 0. Showing 4 groups" in page.text
    assert "group 19" in rows[-1:]._repr_html_()
    assert repr(rows).endswith("and 4 more")
    assert len(repr(rows[:16]).splitlines()) == 17
    assert "No rollouts." in rows[:0]._repr_html_()


def test_each_token_has_its_mask_and_log_prob():
    page = Page(tokens_html(reply()))
    assert [tag["title"] for tag in page.having("d-given") + page.having("d-action")] == [
        "id 1, mask 0",
        "id 2, mask 1, log-prob -0.100 (90.5%)",
        "id 3, mask 1, log-prob -3.000 (5.0%)",
    ]
    assert page.text.startswith("[1] [2] [3]")
    assert NO_TOKENIZER in page.text
    assert Page(tokens_html({"tokens": [1, 2], "action_mask": [0, 1], "logprobs": [0, None]})).having("d-action")
    assert "differ in length" in tokens_html({"tokens": [1, 2], "action_mask": [0]})


def test_tokens_add_up_to_the_text(text_model):
    tokenizer = AutoTokenizer.from_pretrained(text_model())
    ids = tokenizer.encode("é 🙂<|im_end|>", add_special_tokens=False)
    assert token_texts(ids, tokenizer) == ["", "é", " ", "", "", "", "🙂", "<|im_end|>"]
    assert token_texts(ids[:4], tokenizer) == ["", "é", " ", "\ufffd"]
    spaced = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    spaced.decoder = decoders.Metaspace()
    assert token_texts([0, 1, 0, 9], spaced) == ["a", " b", " a", "[9]"]


@pytest.mark.parametrize("template", [(), ("qwen3",)])
def test_an_episode_is_one_conversation(scripted, template):
    policy = scripted(["<think>hm</think>one", "two"], template=template)
    rows = playing.play(policy, 1, env=lambda: playing.Countdown(turns=2))
    assert len(rows) == 1 + len(template)  # Qwen's template rewrites the history.
    page = Page(rollouts_html(rows, policy.tokenizer))
    assert re.search(
        r"1 episode.* user \d+\? 3 model, turn 1 .*one reward 1 user 1= model, turn 2 two reward 2", page.text
    )
    assert not page.having("d-break")
    assert (len(page.having("d-row")), len(page.having("d-tokens"))) == (1, len(rows))


def test_a_worked_example_is_not_the_models_reply(scripted):
    class Tutor(playing.Countdown):
        def reset(self, **arguments):
            example = [{"role": "user", "content": "1+1?"}, {"role": "assistant", "content": "two"}]
            return [*example, {"role": "user", "content": "2+2?"}], super().reset(**arguments)[1]

    rows = playing.play(scripted(["two", "five"]), 1, env=lambda: Tutor(turns=2))
    head, _, body = Page(rollouts_html(rows)).text.partition("2+2?")
    assert head.endswith("user 1+1? assistant, given two user ")
    assert body.startswith(" 3 model, turn 1 two reward 1 user 1= model, turn 2 five reward 2")

    for turn in rows[0].turns:  # As earlier releases logged them.
        del turn["message"]
    text = Page(rollouts_html(rows)).text
    assert "assistant two user 2+2? assistant two user 1= assistant five user 2= This log does not tell" in text
    assert "model, turn 1 reward 1 model, turn 2 five reward 2" in text


def test_every_turn_of_an_edited_history_is_shown_as_it_was_said(scripted):
    async def forgetful(episode):
        episode.messages.append({"role": "user", "content": "q1"})
        await episode.reply()
        episode.messages[-1]["content"] = "summary"
        episode.messages.append({"role": "user", "content": "q2"})
        await episode.reply()
        episode.messages[:] = [{"role": "user", "content": "q3"}]
        await episode.reply()
        episode.messages.pop()
        return 1

    rows = playing.play(scripted(["first", "second", "third"]), [Problem("hi", index=0, draw=0)], workflow=forgetful)
    text = Page(rollouts_html(rows)).text
    assert re.findall(r"model, turn (\d) (\w+)", text) == [("1", "first"), ("2", "second"), ("3", "third")]
    assert re.search(r"history changes.* assistant, given summary user q2 model.* changes.* user q3 model", text)
    lines = [vars(row) for row in rows]
    assert [Search(word, replies_only=True).finds(lines) for word in ("first", "summary", "q2")] == [True, False, False]
    assert Search("summary").finds(lines)


def test_some_replies_are_shown_against_their_whole_group():
    rows = Rollouts([reply("bad <x>", 0.0), reply("poor <X>", 0.2), reply("good", 1.0), reply("good", 1.0)])
    for some in (rows[:2], rows[:3][:2], rows.only(rows[:2], Search("<x>"))):
        page = Page(some._repr_html_())
        assert (len(page.having("d-down")), len(page.having("d-up"))) == (2, 0)
        assert "4 replies, mean reward 0.55; 2 shown" in page.text
    assert "poor <mark>&lt;X&gt;</mark>" in some._repr_html_()


def test_only_what_was_trained_on_is_underlined():
    line = {"tokens": [1, 2], "action_mask": [0, 1], "completion": "a"}
    for more, underlined, legend in [
        ({"trained": True}, 1, "Underlined ones were trained on"),
        ({"trained": False}, 0, "not trained on"),
        ({}, 0, "not recorded"),
        ({"train_iter": 0}, 0, "Nothing in an evaluation"),
    ]:
        page = Page(rollouts_html([line | more]))
        assert len(page.having("d-trained")) == underlined and legend in page.text


def test_greedy_replies_have_a_mean_of_their_own():
    lines = [{"group": 0, "reward": reward, "greedy": greedy} for reward, greedy in [(0, False), (0, False), (1, True)]]
    overview = "sampled: 1 group, 2 replies, mean reward 0; greedy: 1 group, 1 reply, mean reward 1"
    assert overview in repr(Rollouts(lines)) and overview in rollouts_html(lines)


def test_curves_keep_spikes_and_pass_over_gaps():
    lines = [
        {"step": index, "reward": 50 if index == 777 else 0, "loss": None, "kl": float("nan")}
        for index in range(1, 5001)
    ]
    page = Page(curves_html(lines))
    (points,) = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"]
    heights = [float(point.split(",")[1]) for point in points]
    assert len(points) < 500
    assert heights.count(min(heights)) == 1
    assert page.text == "reward 0 0 25 50 1 5000 step"
    assert "10.44 10.47 10.5" in Page(curves_html([{"step": 1, "kl": 10.44}, {"step": 2, "kl": 10.5}])).text
    assert Page(curves_html(lines, ["loss"])).text == "loss has no values yet"


def test_a_tool_call_is_no_change_of_history(scripted):
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    call = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
    (row,) = playing.play(scripted([call, "It is 5."], template=("qwen2_5",)), [Problem("Q")], tools=[add])
    assert [(turn["message"], "messages" in turn) for turn in row.turns] == [(1, False), (3, False)]
    assert re.search(r"model, turn 1 .*add.* tool 5 model, turn 2 It is 5", Page(rollouts_html([row])).text)
