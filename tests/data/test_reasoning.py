"""Rewards, tools and environments agree on where a reply's reasoning ends."""

import playing
import pytest
from trl.rewards import think_format_reward

from ding_llm.data import Problem, split_reasoning
from ding_llm.envs import make_env
from ding_llm.rewards import FormatReward, Scorer, exact_match, math_verify_reward, numeric_reward

HARMONY = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>")
MARKS = [
    ("<think>", "</think>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    *[(f"<{tag}>", f"</{tag}>") for tag in ("THINK", "Thought", "scratchpad", "analysis", "longcat_think")],
    ("<|think|>", "<|/think|>"),
    ("<start_working_out>", "<end_working_out>"),
    ("◁think▷", "◁/think▷"),
    ("<|channel>thought\n", "<channel|>"),
    HARMONY,
]
# Real templates, with what their models write before and after the reasoning.
TEMPLATES = [
    ("qwen3", "<think>", "</think>"),
    ("deepseek_r1_distill", "", "</think>"),
    ("qwen3_5_think", "", "</think>"),
    ("gptoss", *HARMONY),
    ("inkling", "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
    ("muse_glimmer", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
]
CHAT = [{"role": "user", "content": "Reason after <think> if you like."}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("42", ("", "42")),
        ("a</think>b", ("a", "b")),
        ("<think>a", ("a", "")),
        ("<think>a</think>b<think>c", ("ac", "b")),
        ("<think>a</think>b<think>c</think>d", ("abc", "d")),
        ("b<reasoning>a</reasoning>", ("a", "b")),
        ("<think>a</think>```\n7\n```", ("a", "```\n7\n```")),
        ("<think>```a```</think>`7`", ("```a```", "`7`")),
        ("<think>a</think><answer>7</answer><reasoning>b</reasoning>", ("ab", "<answer>7</answer>")),
        ("<think>a<analysis>b</analysis>c", ("abc", "")),
        ("<think>a<analysis>b</think>c", ("ab", "c")),
        ("a<analysis>b</analysis>c</think>", ("abc", "")),
        ("Use `<think>` and `</think>`.", ("", "Use `<think>` and `</think>`.")),
    ],
)
def test_split(text, expected):
    assert split_reasoning(text) == expected


@pytest.mark.parametrize("reward", [numeric_reward, exact_match, math_verify_reward])
def test_answer_rewards_read_only_the_answer(reward):
    for opening, closing in MARKS:
        guess = f"{opening}Perhaps \\boxed{{42}} or <answer>42</answer>."
        replies = [f"{guess}{closing}41", f"{guess}{closing}", guess, f"{guess.replace('42', '41')}{closing}42"]
        assert reward(replies, [42] * 4) == [0, 0, 0, 1], opening


def test_format_takes_a_familys_marks_for_think_tags_but_no_other_tags():
    replies = [
        f"{opening}a{closing}<answer>4</answer>" for opening, closing in [*MARKS[:2], MARKS[3], ("", "</think>")]
    ]
    assert FormatReward()(replies) == [1, 0, 1, 0]


async def one_reply(episode):
    await episode.reply()


@pytest.mark.parametrize(("template", "opening", "closing"), TEMPLATES)
def test_sampled_reply_keeps_its_reasoning_apart(template, opening, closing, scripted):
    thought = f"{opening}Perhaps \\boxed{{41}}"
    said = [f"{thought}{closing}<answer>42</answer>", thought]
    policy = scripted(lambda prompt: said["Cut" in prompt], template=(template,))
    problems = [Problem(CHAT, 42, {"answer": 42}), Problem("Cut", 41, {"answer": 41}, index=1)]
    scorer = Scorer(policy.cfg, ["numeric", "format", "exact_match"])
    for how in ({}, {"workflow": one_reply}):
        rows = playing.play(policy, problems, 1, **how)
        scorer.score(rows)
        assert [row.reward for row in rows] == [3, 0]
        assert split_reasoning(rows[0].completion) == ("Perhaps \\boxed{41}", "<answer>42</answer>")
        Scorer(policy.cfg, think_format_reward).score(rows[:1])
        assert rows[0].reward == 1


@pytest.mark.parametrize(
    ("template", "prompt", "said", "completion"),
    [
        ("qwen3_5_nothink", CHAT, "42", "42"),
        ("gptoss", CHAT, "<|channel|>final<|message|>42", "42"),
        ("deepseek_r1_distill", CHAT, "<think>a</think>42", "<think>a</think>42"),
        ("smollm2", [*CHAT, {"role": "assistant", "content": "<think>Perhaps"}], " 42", "<think> 42"),
        ("smollm2", CHAT, "<reasoning>a</reasoning>42", "<reasoning>a</reasoning>42"),
    ],
)
def test_completion_gains_a_mark_only_where_one_is_missing(template, prompt, said, completion, scripted):
    (row,) = playing.play(scripted(lambda _: said, template=(template,)), [Problem(prompt)], 1)
    assert row.completion == completion


@pytest.mark.parametrize(("template", "opening", "closing"), [*TEMPLATES[:3], ("smollm2", "[THINK]", "[/THINK]")])
def test_tool_call_in_the_reasoning_is_not_made(template, opening, closing, scripted):
    def ring():
        """Ring the bell."""

    call = '<tool_call>{"name": "ring", "arguments": {}}</tool_call>'
    for said, calls in ((f"{call}{closing}No.", 0), (call, 0), (f"{call}{closing}{call}", 1)):
        policy = scripted([opening + said, "Done."], template=(template,))
        assert playing.play(policy, [Problem("Q")], 1, tools=[ring])[-1].info["tool_calls"] == calls


def test_environments_play_only_the_answer():
    lake, total = make_env("FrozenLake-v1", is_slippery=False), make_env("ding_llm/RunningTotal-v0", turns=1)
    lake.reset(seed=0)
    assert lake.step("<think>Perhaps down")[-1]["invalid_action"]
    start, sign, change = total.reset(seed=0)[0].replace("?", "").split()[2:5]
    assert total.step(f"<think>{start} and {change}</think>{int(start) + int(sign + change)}")[1] == 1


def test_reasoning_gym_gives_nothing_for_an_answer_in_the_reasoning():
    env = make_env("reasoning_gym:leg_counting")
    env.reset(seed=0)
    right = f"<answer>{env._entry['answer']}</answer>"
    assert [env.step(reply)[1] for reply in (f"<think>{right}", f"<think>hm</think>{right}")] == [0, 1]
