"""`ding-llm chat` gives a model the ids that training gave it, and shows what it says as text."""

import io
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import playing
import pytest
import tiny
import torch

from ding_llm import InputError, recipes
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.policies import LLMPolicy
from ding_llm.storage import load_state
from ding_llm.trained import export_model
from ding_llm.trained.chat import Chat
from ding_llm.trained.saved import SavedModel
from ding_llm.trained.terminal import converse


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """A relative path that is gone would be looked for on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def chat_with(path, *settings):
    return Chat(SavedModel.find(path), settings)


def scripted_chat(path, script, *settings):
    chat = chat_with(path, *settings)
    chat.policy.engine = playing.ScriptedEngine(chat.policy.tokenizer, script)
    return chat


def type_in(monkeypatch, text, at_terminal=False):
    stream = io.StringIO(text)
    stream.isatty = lambda: at_terminal
    monkeypatch.setattr(sys, "stdin", stream)


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in Path(folder).rglob("*")}


@pytest.mark.parametrize("lora", [[], pytest.param(["lora.rank=2"], marks=pytest.mark.slow)])
def test_it_has_the_prompt_weights_and_sampling_of_the_run(lora, text_model, monkeypatch, capsys):
    question = "What is <|im_end|> 2+2?"
    Path("mine.py").write_text("def reward(completions, **_):\n    return list(range(len(completions)))\n")
    monkeypatch.setenv("SERVICE_KEY", "correct-horse-9")
    cfg = tiny.config(
        text_model("qwen3"),
        f"data.path={tiny.write_jsonl('rows.jsonl', [{'prompt': question}])}",
        "reward=[{name: 'mine.py:reward', args: {api_key: '${env:SERVICE_KEY}'}}]",
        *("data.system_prompt=Be brief.", "data.chat_template_kwargs.enable_thinking=false"),
        *("rollout.temperature=0.7", "rollout.top_k=9", "seed=5", "train.steps=1", "train.lr=0.05", *lora),
    )
    recipes.train(cfg)
    line = tiny.read_jsonl("run/rollouts.jsonl")[0]
    trained_prompt = line["tokens"][: line["action_mask"].index(1)]
    policy = LLMPolicy(cfg)
    untrained = policy.rollout([Problem(question, draw=0)], 1)[0]
    policy.load_state_dict(load_state("run/checkpoints/final"))
    expected = policy.rollout([Problem(question, draw=0)], 1)[0]
    assert expected.completion != untrained.completion

    # None of what the run needed is left, and it ran on a cluster.
    monkeypatch.delenv("SERVICE_KEY")
    Path("rows.jsonl").unlink()
    Path("mine.py").write_text("raise SystemExit('The plug-in ran.')")
    stored = Path("run/config.yaml").read_text().replace("device: cpu", "device: cuda:7")
    stored = stored.replace("engine: auto", "engine: vllm").replace("learners: 1", "learners: 8")
    Path("run/config.yaml").write_text(stored.replace("  loss: null", "  loss: mine.py:loss"))
    export_model("run", "exported", merged=not lora)
    before = files(".")
    for path in ("run", "run/checkpoints/final", "exported"):
        answer = chat_with(path, "model.device=cpu").answer(question)
        assert answer.prompt == trained_prompt and answer.prompt + answer.tokens == expected.tokens.tolist()
    type_in(monkeypatch, "Hi\n")
    assert main(["chat", "run"]) == 0 and "at temperature 0.7" in capsys.readouterr().err
    assert files(".") == before

    changed = chat_with("run", "data.system_prompt=null", "data.chat_template_kwargs.enable_thinking=true")
    prompt = changed.policy.tokenizer.decode(changed.answer("Hi").prompt)
    assert prompt == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def test_later_turns_have_the_ids_of_an_episode(model_dir):
    messages = ["1+2=?", "3+4=?", "5=?"]

    async def workflow(episode):
        for message in messages[1:]:
            await episode.reply()
            episode.messages.append({"role": "user", "content": message})
        await episode.reply()

    policy = LLMPolicy(tiny.config(model_dir()))
    rows = policy.rollout([Problem(messages[0])], 1, 0.0, workflows=playing.Workflows(policy.cfg, workflow=workflow))
    chat = chat_with(model_dir(), "rollout.temperature=0", "rollout.max_new_tokens=6")
    answers = [chat.answer(message) for message in messages]
    assert answers[-1].prompt + answers[-1].tokens == rows[-1].tokens.tolist()
    chat.reset()
    assert chat.answer(messages[0]) == answers[0]


def test_each_piped_line_is_a_turn_and_the_reply_stays_text(text_model, monkeypatch, capsys):
    prompts = []
    chat = scripted_chat(text_model(), lambda prompt: prompts.append(prompt) or "\x1b]0;x\x07[/b]é\rok")
    capsys.readouterr()
    type_in(monkeypatch, "one\r\n\ntwo\\\nthree\n/new\nfour")
    converse(chat)
    assert capsys.readouterr() == ("\\x1b]0;x\\x07[/b]é\\rok\n" * 3, "")
    assert [prompt.count("<|im_start|>user") for prompt in prompts] == [1, 2, 1]
    assert "user\none<|im_end|>" in prompts[1] and "user\ntwo\nthree<|im_end|>" in prompts[1]


def test_a_reply_is_printed_as_it_grows_and_reads_as_it_would_whole(text_model, monkeypatch):
    settings = "rollout.max_new_tokens=60", "rollout.stop=[a, b, c, d]"
    whole = chat_with(text_model(), *settings)
    expected = [whole.answer(message) for message in "xyz"]
    assert any(answer.text[-1] in "abcd" for answer in expected)
    pieces = []
    chat = chat_with(text_model(), *settings)
    type_in(monkeypatch, "x\ny\nz\n")
    monkeypatch.setattr(sys, "stdout", type("Out", (io.StringIO,), {"write": lambda _, text: pieces.append(text)})())
    monkeypatch.setattr("ding_llm.trained.terminal.visible", lambda text: text)
    converse(chat)
    assert "".join(pieces) == "".join(f"{answer.text}\n" for answer in expected)
    assert len(list(filter(None, pieces))) > 20


def test_reasoning_is_shown_and_its_history_is_the_templates(text_model):
    chat = scripted_chat(text_model("qwen3"), ["<think>\nhm\n</think>\n\n4", "5"])
    assert chat.answer("2+2?").text == "<think>\nhm\n</think>\n\n4"
    assert "assistant\n4<|im_end|>" in chat.policy.tokenizer.decode(chat.answer("And 1?").prompt)

    chat = chat_with(text_model("qwen3_5_think"), "rollout.thinking_tokens=3", "rollout.max_new_tokens=30")
    shown = []
    text = chat.answer("2+2?", shown.append).text
    assert text.startswith("<think>") and "</think>" in text and shown[-1] == text


def test_a_full_context_loses_its_oldest_turns(model_dir, monkeypatch, capsys):
    chat = scripted_chat(model_dir(max_position_embeddings=40), lambda prompt: "abc", "rollout.max_new_tokens=8")
    answers = [chat.answer(str(number) * 4) for number in range(4)]
    assert [bool(answer.notes) for answer in answers] == [False, False, False, True]
    assert chat.policy.tokenizer.decode(answers[-1].prompt).startswith("<s><user>1111</s><assistant>abc</s>")

    too_long = "1" * 40 + "\n2\n"
    type_in(monkeypatch, too_long, at_terminal=True)
    converse(chat)
    output = capsys.readouterr()
    assert output.out == "abc\n" and "the context holds 40. Shorten it." in output.err
    type_in(monkeypatch, too_long)
    with pytest.raises(InputError, match="Shorten it"):
        converse(chat)

    chat = chat_with(model_dir(max_position_embeddings=40), "rollout.temperature=0")
    assert chat.answer("1" * 34).notes == ["The reply was cut by the model's context of 40 tokens."]


def test_without_a_template_each_message_is_a_prompt_by_itself(model_dir):
    shutil.copytree(model_dir(), "base", ignore=shutil.ignore_patterns("*.jinja"))
    chat = chat_with("base", "rollout.max_new_tokens=3", "data.system_prompt=a")
    assert "no chat template" in chat.notes[0]
    for message in ("1+2=", "3+4="):
        assert chat.answer(message).prompt == [tiny.BOS, *tiny.ids(f"a\n\n{message}")]


def test_ctrl_c_stops_a_reply_and_the_turn_is_forgotten(model_dir, monkeypatch, capsys):
    settings = "rollout.temperature=0", "rollout.max_new_tokens=5"
    chat, unbroken = chat_with(model_dir(), *settings), chat_with(model_dir(), *settings)
    chat.answer("1"), unbroken.answer("1")

    def interrupt(text):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("ding_llm.trained.terminal._ReplyPrinter.grow", lambda printer, text: interrupt(text))
        type_in(monkeypatch, "2\n", at_terminal=True)
        converse(chat)
        assert "Stopped." in capsys.readouterr().err
        type_in(monkeypatch, "2\n")
        assert main(["chat", model_dir()]) == 130
    assert chat.answer("3") == unbroken.answer("3")


def test_what_the_run_had_and_the_chat_has_not_is_told(make_cfg):
    rows = tiny.write_jsonl("rows.jsonl", tiny.rows(2))
    sets = f"data.tasksets=[{{path: {rows}, name: a, system_prompt: abc}}, {{path: {rows}, system_prompt: abc}}]"
    recipes.train(make_cfg(sets, "train.steps=1"))
    chat = chat_with("run")
    assert not chat.notes and "<system>abc" in chat.policy.tokenizer.decode(chat.answer("1").prompt)
    stored = Path("run/config.yaml").read_text().replace("system_prompt: abc", "system_prompt: h", 1)
    Path("run/config.yaml").write_text(stored.replace("\ntools: []", "\ntools: ['gone.py:tool']"))
    assert ["system prompts" in note or "tools" in note for note in chat_with("run").notes] == [True, True]


@pytest.mark.slow
def test_an_nf4_base_is_held_as_it_was_trained(make_cfg):
    rows = tiny.write_jsonl("rows.jsonl", tiny.rows(2))
    cfg = make_cfg(f"data.path={rows}", "train.steps=1", "lora.rank=2", "lora.save=merged", "model.frozen_dtype=nf4")
    recipes.train(cfg)
    export_model("run", "exported", merged=False)
    for path in ("run", "exported"):
        assert torch.uint8 in {weight.dtype for weight in chat_with(path).policy.model.parameters()}


def test_a_run_of_the_first_release_is_talked_to():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/upgrade", "old")
    assert load_config("old/mixture/config.yaml").lora.target_modules is None
    assert chat_with("old/mixture").answer("1+2").tokens


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Name the run or model"),
        ("rollout.top_k=3", "Name the run or model"),
        ("./gone", "does not exist"),
        ("unsaved", "has saved no model"),
        ("{model} train.lr=1", "no effect on a chat"),
        ("{model} reward=mine.py:reward", "no effect on a chat"),
        ("{model} temperature=1", "Did you mean 'rollout.temperature'?"),
        ("{model} rollout.temperature=-1", "greater than or equal to 0"),
        ("{model} hello", "is not key=value"),
    ],
)
def test_bad_input_is_refused(words, message, model_dir, capsys):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1/run", "unsaved", ignore=shutil.ignore_patterns("final"))
    assert main(["chat", *words.format(model=model_dir()).split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_at_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves():
    endless = tiny.save_model("model", generation={"eos_token_id": None}, max_position_embeddings=10**5)
    main_end, child_end = pty.openpty()
    command = [sys.executable, "-m", "ding_llm", "chat", endless, "rollout.max_new_tokens=90000"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], child_end)

    def read_until(is_complete):
        text = ""
        while not is_complete(text):
            text += os.read(main_end, 1000).decode()
        return text

    with subprocess.Popen([*command, "rollout.temperature=0"], **streams) as process:
        os.close(child_end)
        try:
            read_until(lambda text: text.endswith(">>> "))
            os.write(main_end, b"1+2=?\n")
            read_until(lambda text: len(text) > 30 or text.endswith(">>> "))
            process.send_signal(signal.SIGINT)
            assert "Stopped." in read_until(lambda text: text.endswith(">>> "))
            os.write(main_end, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(main_end)


def test_the_model_is_held_in_the_dtype_that_it_computes_in(model_dir, monkeypatch):
    assert chat_with(model_dir()).policy.model.lm_head.weight.dtype == torch.float32
    monkeypatch.setattr("ding_llm.rollout.engines.pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    chat = chat_with(model_dir(), "rollout.max_new_tokens=3")
    assert chat.answer("1+1=").tokens and chat.policy.model.lm_head.weight.dtype == torch.bfloat16


def test_a_model_that_does_not_fit_is_refused_with_what_would_serve_it(model_dir, monkeypatch):
    def load(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("ding_llm.model.source.ModelSource.load_weights", load)
    with pytest.raises(InputError, match=r"has no room for it\. Serve what"):
        chat_with(model_dir())
