import io
import re
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import tiny
import torch

from ding_llm import cli, recipes
from ding_llm.doctor import Machine, diagnose
from ding_llm.errors import InputError, Terminated
from ding_llm.policies.learner.models import Models
from ding_llm.rollout.eager.engine import TorchEngine

CODE = """
import zlib

def varied(completions, **kwargs):
    return [zlib.crc32(text.encode()) % 5 / 4 for text in completions]

def constant(completions, **kwargs):
    return [0.5] * len(completions)

def by_prompt(answer, **kwargs):
    return [float(value) for value in answer]

def unscored(completions, **kwargs):
    return [None] * len(completions)

def parse(text):
    return {}["verdict"]

def raises(completions, **kwargs):
    return [parse(text) for text in completions]

def shouts(completions, **kwargs):
    raise ValueError("\\x1b[2J[bold]boom[/INST]")

calls = []

def rare(completions, **kwargs):
    calls.extend(completions)
    return [float(len(calls) > 10 and index == 0) for index in range(len(completions))]

def signals(completions, number, **kwargs):
    import signal
    signal.raise_signal(number)

def broken_loss(logprob, action_mask, advantages):
    return logprob.nowhere

def add(a: int, b: int) -> int:
    "Adds."
    return a + b
"""
ENDS = {"eos_token_id": list(range(11))}
AGENTS = Path(__file__).with_name("playing.py")


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A random model with several end tokens, so that its replies end within a few tokens."""
    return tiny.save_model(tmp_path_factory.mktemp("talker"), generation=ENDS, num_hidden_layers=1)


@pytest.fixture
def cfg_of(talker):
    Path("code.py").write_text(CODE)
    tiny.write_jsonl("data.jsonl", tiny.rows(16))
    usual = ["data.path=data.jsonl", "reward=code.py:varied", "rollout.max_new_tokens=64", "rollout.prompts_per_step=4"]
    return lambda *more: tiny.config(talker, *usual, *more)


def having(diagnosis, *statuses):
    return {finding.name: finding for finding in diagnosis.findings if finding.status in statuses}


def only_fault(diagnosis, name):
    assert list(having(diagnosis, "fail", "warn")) == [name], diagnosis
    assert not diagnosis.healthy
    return having(diagnosis, "fail")[name]


def assert_quiet(diagnosis, *passed):
    assert not having(diagnosis, "fail", "warn", "skip"), diagnosis
    assert diagnosis.healthy
    assert {*passed, "Update", "Fast path", "Memory", "Step time"} <= having(diagnosis, "ok", "info").keys(), diagnosis


SAMPLED = "Truncation", "Log-prob gap", "Weight sync"


def test_the_gap_is_measured_within_kept_sets_and_the_weights_are_moved_without_them(cfg_of):
    diagnosis = diagnose(cfg_of("rollout.min_p=1"))  # Every set has one token, whose log-prob no weights move.
    assert {"Log-prob gap", "Weight sync"} <= having(diagnosis, "ok").keys(), diagnosis


def test_the_gap_is_measured_on_episodes_of_several_rows(cfg_of):
    Path("forget.py").write_text(
        "async def play(episode):\n"
        "    for text in 'abc':\n"
        "        await episode.reply([{'role': 'user', 'content': text}])\n"
    )
    diagnosis = diagnose(cfg_of("workflow=forget.py:play"))
    assert {"Log-prob gap", "Weight sync"} <= having(diagnosis, "ok").keys(), diagnosis


def test_a_healthy_set_up_is_quiet_and_stays_small(cfg_of):
    cfg = cfg_of("rollout.prompts_per_step=512", "rollout.samples_per_prompt=64", "train.steps=100000")
    before = cfg.model_dump()
    diagnosis = diagnose(cfg)
    assert_quiet(diagnosis, *SAMPLED, "Reward", "Failures")
    assert "0 of 28" in having(diagnosis, "ok")["Truncation"].text
    assert "100,000 steps" in having(diagnosis, "info")["Run time"].text
    shown = " ".join(repr(diagnosis).split())
    assert re.search(r"28 replies in 2 steps, in \d+ s\. A step of the run has 32,768\.", shown)
    assert re.search(r"<s><user>\d\+\d=\?</s><assistant>«[^«»]+»", shown)
    assert cfg.model_dump() == before


@pytest.mark.parametrize("reward", ["varied", "constant"])
def test_it_names_truncation_and_does_not_blame_the_reward(cfg_of, model_dir, reward):
    rambler = model_dir(vocab_size=2000)
    cfg = cfg_of(f"model.path={rambler}", "rollout.max_new_tokens=3", f"reward=code.py:{reward}")
    finding = only_fault(diagnose(cfg), "Truncation")
    assert "20 of 20 replies (100%) were truncated" in finding.text
    assert "rollout.max_new_tokens (now 3)" in finding.advice


def test_it_names_a_constant_reward(cfg_of):
    diagnosis = diagnose(cfg_of("reward=code.py:constant", "rollout.prompts_per_step=6"))
    finding = only_fault(diagnosis, "Reward")
    assert "constant: all 100 scored replies got 0.5" in finding.text
    assert "under 3% of them may have been missed" in finding.advice
    assert "correct `reward`" in finding.advice
    assert "Weight sync" in having(diagnosis, "ok")


def test_a_rare_reward_is_not_called_constant(cfg_of):
    tiny_steps = "rollout.prompts_per_step=1", "rollout.samples_per_prompt=2"
    assert_quiet(diagnose(cfg_of("reward=code.py:rare", *tiny_steps)), "Reward")


def test_zeroes_for_truncation_do_not_hide_a_constant_reward(cfg_of):
    diagnosis = diagnose(cfg_of("reward=code.py:constant", "rollout.max_new_tokens=3", "rollout.on_truncation=zero"))
    assert "replies that ended got 0.5" in having(diagnosis, "warn")["Reward"].text


def test_a_model_that_is_taught_to_end_is_not_called_broken(cfg_of, monkeypatch):
    monkeypatch.setattr("ding_llm.doctor.replies._NEARLY_ALL", 0.25)  # Chance would not keep a share within 90-99%.
    settings = "reward=code.py:constant", "rollout.max_new_tokens=1", "rollout.on_truncation=zero"
    diagnosis = diagnose(cfg_of(*settings))
    assert diagnosis.healthy, diagnosis
    assert "Truncation" in having(diagnosis, "warn")


def test_it_says_when_truncation_keeps_replies_from_the_reward(cfg_of):
    settings = "reward=code.py:constant", "rollout.max_new_tokens=1", "rollout.prompts_per_step=6"
    finding = having(diagnose(cfg_of(*settings, "rollout.on_truncation=drop")), "fail")["Reward"]
    assert "With rollout.on_truncation=drop, the reward never saw" in finding.advice


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ("reward=code.py:by_prompt", "depends only on the prompt"),
        ("reward=code.py:unscored", "None and NaN"),
        ("rollout.samples_per_prompt=1", "Raise rollout.samples_per_prompt"),
    ],
)
def test_it_names_other_reasons_for_no_signal(cfg_of, settings, advice):
    assert advice in only_fault(diagnose(cfg_of(settings, "rollout.prompts_per_step=24")), "Reward").advice


@pytest.mark.parametrize("where", ["reward_workers=0", "reward_workers=1", "algorithm.name=dapo"])
def test_it_names_a_reward_that_raises_and_its_line(cfg_of, where):
    diagnosis = diagnose(cfg_of("reward=code.py:raises", where))
    finding = only_fault(diagnosis, "Failures")
    assert "The reward raises failed on 20 of 20" in finding.text
    line = CODE.splitlines().index('    return {}["verdict"]') + 1
    assert finding.detail == f"KeyError: 'verdict'\n  at code.py:{line}, in parse\n    return {{}}[\"verdict\"]"
    assert "Weight sync" in having(diagnosis, "ok")


def use_own_model(monkeypatch, edit=lambda model: None):
    """The real engine, on a copy of the model that no update reaches."""

    def make_engine(cfg, source, model, weights, version, max_rows, vllm_config):
        edit(copy := Models(cfg).policy)
        return TorchEngine(copy, source.context_tokens, max_rows(), version)

    monkeypatch.setattr("ding_llm.policies.inference.make_engine", make_engine)


@pytest.mark.parametrize("settings", [["train.lr=1e-12"], ["lora.rank=2", "train.lr=1e-4"]])
def test_it_names_an_engine_with_stale_weights(cfg_of, monkeypatch, settings):
    use_own_model(monkeypatch)
    diagnosis = diagnose(cfg_of(*settings))
    assert "stale weights" in only_fault(diagnosis, "Weight sync").text
    assert "Log-prob gap" in having(diagnosis, "ok")


def test_an_engine_that_is_wrong_from_the_start_is_not_called_stale(cfg_of, monkeypatch):
    use_own_model(monkeypatch, torch.no_grad()(lambda model: model.module.lm_head.weight.mul_(1.5)))
    only_fault(diagnose(cfg_of()), "Log-prob gap")


def test_a_loss_that_raises_is_shown_with_its_line(cfg_of):
    finding = only_fault(diagnose(cfg_of("algorithm.loss=code.py:broken_loss")), "Trial")
    assert "AttributeError" in finding.detail
    assert "in broken_loss\n    return logprob.nowhere" in finding.detail


def test_it_says_why_the_fast_path_does_not_apply(cfg_of, tmp_path):
    other = tiny.save_model(tmp_path / "opt", "opt", generation=ENDS)
    diagnosis = diagnose(cfg_of(f"model.path={other}"))
    assert diagnosis.healthy
    assert "not verified for the type opt" in having(diagnosis, "warn")["Fast path"].text
    assert "model.fast_path=true" in having(diagnose(cfg_of("model.fast_path=false")), "warn")["Fast path"].advice


def test_a_run_that_cannot_be_planned_still_gets_its_report(cfg_of, monkeypatch):
    monkeypatch.setattr(sys.modules["ding_llm.doctor.memory"], "_this_machine", lambda trial: Machine(1, 80))
    diagnosis = diagnose(cfg_of("distributed.gpus_per_learner=0"))
    assert "gpus_per_learner" in having(diagnosis, "skip")["Memory"].text and "Update" in having(diagnosis, "ok")


def test_memory_grows_with_the_real_sizes_until_it_does_not_fit(cfg_of):
    wide = "rollout.prompts_per_step=100000000", "train.steps=1"
    huge = cfg_of(*wide, "buffer.capacity_groups=100000000", "train.tokens_per_microbatch=10000000000")
    assert "train.tokens_per_microbatch" in only_fault(diagnose(huge), "Memory").advice
    many = cfg_of("rollout.prompts_per_step=10001", "train.steps=1")
    assert "buffer.capacity_groups" in only_fault(diagnose(many), "Buffer").advice


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.name=ppo algorithm.kl_penalty_coef=0.01 train.epochs_per_batch=5 train.minibatches=4",
        "algorithm.kl_coef=0.1 lora.rank=2 train.lr=1e-4 train.schedule=linear train.steps=1",
        "algorithm.name=dapo train.steps=9 rollout.max_new_tokens=9000",
        "algorithm.name=remax eval.path=data.jsonl",
        "algorithm.name=on_policy_distill algorithm.teacher_path=TEACHER reward=null",
        "algorithm.name=mix data.expert_path=examples.jsonl",
        "buffer.replay.enable=true train.groups_per_batch=12 train.batches_per_step=2",
        "data.path=null data.tasksets=[{path:\tdata.jsonl},{path:\tdata.jsonl,name:\tb}]",
        f"data.path=null reward=null env={AGENTS}:Countdown env_args.counts=true data.seeds=8",
    ],
)
def test_every_kind_of_online_run(cfg_of, model_dir, settings):
    tiny.write_jsonl("examples.jsonl", [{"prompt": f"{index}=?", "response": "abc"} for index in range(4)])
    words = settings.replace("TEACHER", model_dir(seed=1)).split(" ")
    assert_quiet(diagnose(cfg_of(*(word.replace("\t", " ") for word in words))), *SAMPLED)


def test_tools_and_a_limit_on_turns(cfg_of, text_model):
    model = f"model.path={text_model('qwen2_5')}"
    diagnosis = diagnose(cfg_of(model, "tools=code.py:add", "rollout.max_new_tokens=2"))
    assert "episodes (100%) were truncated" in only_fault(diagnosis, "Truncation").text
    endless = cfg_of(
        "data.path=null",
        f"env={AGENTS}:Countdown",
        "env_args.turns=9",
        "data.seeds=4",
        "rollout.max_turns=2",
        "reward=null",
    )
    assert "rollout.max_turns (now 2)" in only_fault(diagnose(endless), "Truncation").advice


@pytest.mark.parametrize(
    ("name", "row", "shown"),
    [
        ("sft", {"response": "abc"}, ["<assistant>«abc</s>»"]),
        ("dpo", {"chosen": "abc", "rejected": "h"}, ["«abc</s>»", "«h</s>»"]),
    ],
)
def test_offline_runs(talker, name, row, shown):
    data = tiny.write_jsonl("rows.jsonl", [{"prompt": f"{index}=?", **row} for index in range(40)])
    cfg = {"model.path": talker, "model.device": "cpu", "data.path": data, "algorithm.name": name}
    diagnosis = diagnose(cfg)
    assert_quiet(diagnosis, "Truncation")
    assert all(text in repr(diagnosis) for text in shown)
    assert "for 2 steps" in having(diagnosis, "info")["Run time"].text
    assert "data.max_tokens (now 9)" in only_fault(diagnose(cfg | {"data.max_tokens": 9}), "Truncation").advice


def test_it_leaves_nothing_behind_and_reads_stored_rollouts(cfg_of, tmp_path, monkeypatch):
    stores = "buffer.storage_type=sql", "buffer.path=sqlite:///mine.db", "buffer.input_save_path=saved.jsonl"
    recipes.train(cfg_of(*stores, "train.steps=2"))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr("ding_llm.middleware.wandb_logger", None)

    def files():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = files()
    assert list(having(diagnose(cfg_of(*stores)), "warn", "fail")) == ["Run folder"]
    assert_quiet(diagnose(cfg_of(*stores, "resume=true", "checkpoint.every=1", "wandb.enable=true")))
    stored = diagnose(cfg_of("data.path=null", "data.rollouts_path=run", "out=new", "rollout.samples_per_prompt=8"))
    assert_quiet(stored, "Reward", "Log-prob gap")
    for number, error in ((signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, Terminated)):
        with pytest.raises(error):
            diagnose(cfg_of(*stores, f"reward=[{{name: 'code.py:signals', args: {{number: {number.value}}}}}]"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert files() == before


def test_it_refuses_what_train_refuses_at_the_real_sizes(cfg_of):
    with pytest.raises(InputError, match="Each step may collect 64 groups and train on 32"):
        diagnose(cfg_of("rollout.prompts_per_step=64", "train.groups_per_batch=32"))
    with pytest.raises(InputError, match="max_staleness has no effect in one process"):
        diagnose(cfg_of("distributed.max_staleness=1"))


def test_train_closes_its_middleware_if_a_later_one_is_refused(cfg_of):
    operator = """
class Marks:
    def process(self, exps):
        return exps, {}

    def close(self):
        open("closed", "w").close()
"""
    Path("code.py").write_text(CODE + operator)
    mix = "algorithm.name=mix", "data.expert_path=absent.jsonl"
    with pytest.raises(InputError, match=r"absent\.jsonl does not exist"):
        recipes.train(cfg_of(*mix, "buffer.operators=[{name: 'code.py:Marks'}]"))
    assert Path("closed").exists()


def test_text_stays_text_on_any_output(cfg_of, text_model, monkeypatch):
    tiny.write_jsonl("data.jsonl", [{"prompt": "[red]a[/INST]\x1b]0;x\x07\x9b\u202e:smile:é\r"}] * 2)
    diagnosis = diagnose(cfg_of(f"model.path={text_model()}", "reward=code.py:shouts", "rollout.max_new_tokens=2"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    for columns, encoding in ((40, "ascii"), (80, "utf-8")):
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), encoding, write_through=True))
        diagnosis.show()
        lines = raw.getvalue().decode(encoding).split("\n")
        assert all(line.isprintable() and len(line) <= columns for line in lines)
        whole = "".join("".join(lines).split())
        assert r"[red]a[/INST]\x1b]0;x\x07\x9b\u202e:smile:" in whole
        assert r"ValueError:\x1b[2J[bold]boom[/INST]" in whole


def test_the_command_exits_by_the_verdict_and_names_two_faults_at_once(cfg_of, talker, capsys, monkeypatch):
    words = ["doctor", f"model.path={talker}", "data.path=data.jsonl", "rollout.max_new_tokens=64"]
    assert cli.main([*words, "reward=code.py:varied"]) == 0
    assert capsys.readouterr().out.endswith("Healthy.\n")
    use_own_model(monkeypatch)  # Stale weights show even without any gradient.
    assert cli.main([*words, "reward=code.py:constant"]) == 1
    assert "Correct before a long run: Reward, Weight sync." in capsys.readouterr().out


@pytest.mark.ray
def test_through_a_collector(cfg_of):
    """The reward, which runs there, makes that process drop the weights that it is sent."""
    deaf = """
from ding_llm.framework import task
from ding_llm.policies import LLMPolicy

def deafening(completions, **kwargs):
    assert task.router.is_active
    LLMPolicy.load_sampler_weights = lambda self, version, weights: self.counters.set_version(version)
    return varied(completions)
"""
    Path("code.py").write_text(CODE + deaf)
    roles = "distributed.collectors=1", "distributed.max_staleness=1"
    finding = only_fault(diagnose(cfg_of(*roles, "reward=code.py:deafening")), "Weight sync")
    assert "distributed.collectors=0" in finding.advice
