import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from rich.text import Text
from transformers import AutoModelForCausalLM

from ding_llm import __version__
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.middleware import CkptSaver
from ding_llm.model.source import ModelSource


@pytest.fixture
def arguments(model_dir):
    tiny.write_jsonl("data.jsonl", tiny.rows(5))
    Path("mine.py").write_text("def count(completions, **kwargs):\n    return [c.count('a') for c in completions]\n")
    sizes = ["rollout.prompts_per_step=2", "rollout.samples_per_prompt=4", "rollout.max_new_tokens=6"]
    return ["train", f"model.path={model_dir()}", "model.device=cpu", "data.path=data.jsonl", "out=run", *sizes]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_training_writes_a_whole_run_folder(arguments):
    more = ["reward=mine.py:count", "algorithm.kl_coef=0.01", "eval.path=data.jsonl", "checkpoint.every=2"]
    command = [Path(sys.executable).with_name("ding-llm"), *arguments, *more, "train.schedule=linear"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert (
        "on the fast path" in result.stderr
        and "Step 3/3: 00:00 left, reward" in result.stderr
        and "Warning" not in result.stderr
    )
    assert sorted(os.listdir("run/checkpoints")) == ["eval", "final", "iteration_2"]
    assert AutoModelForCausalLM.from_pretrained("run/model").config.model_type == "llama"
    assert [line["train_iter"] for line in tiny.read_jsonl("run/evals.jsonl")] == [0, 3]
    metrics, rollouts = tiny.read_jsonl("run/metrics.jsonl"), tiny.read_jsonl("run/rollouts.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3]
    for line in metrics:
        assert all(type(line[name]) is float for name in ("reward", "loss", "grad_norm", "kl", "logprob_gap"))
        assert line["step_time"] > line["rollout_time"] > 0
        rewards = [rollout["reward"] for rollout in rollouts if rollout["step"] == line["step"]]
        assert line["reward"] == pytest.approx(sum(rewards) / len(rewards))
    assert len(rollouts) == 20 and len({rollout["group"] for rollout in rollouts}) == 5
    assert {rollout["prompt"] for rollout in rollouts} == {row["prompt"] for row in tiny.rows(5)}
    for rollout in rollouts:
        assert len(rollout["tokens"]) == len(rollout["action_mask"]) == len(rollout["logprobs"])
        assert rollout["reward"] == rollout["completion"].count("a")
        assert rollout["finish_reason"] == ("stop" if rollout["tokens"][-1] == tiny.EOS else "length")


def test_saved_config_repeats_the_run_but_never_overwrites_it(arguments, capsys):
    assert main([*arguments, "train.steps=2", "reward=mine.py:count", "train.lr=1e-2"]) == 0
    assert load_config("run/config.yaml").train.steps == 2
    before = files("run")
    assert main(["train", "run/config.yaml"]) == 2
    assert "already holds a run" in capsys.readouterr().err and files("run") == before
    assert main(["train", "run/config.yaml", "out=again"]) == 0
    for name in ("rollouts.jsonl", "model/model.safetensors"):
        assert Path("again", name).read_bytes() == Path("run", name).read_bytes()


@pytest.mark.parametrize(
    ("limits", "steps"),
    [(["train.steps=7"], 7), (["train.steps=7", "data.epochs=2"], 5), (["train.steps=1", "data.epochs=2"], 1)],
)
def test_run_ends_at_whichever_limit_comes_first(limits, steps, arguments):
    assert main(arguments + limits) == 0
    assert len(tiny.read_jsonl("run/metrics.jsonl")) == steps


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.stpes=3", "Did you mean 'train.steps'?"),
        ("data.path=gone.jsonl", "gone.jsonl does not exist"),
        ("data.path=t5", "t5"),
        ("data.path=null", "data.path is not set"),
        ("data.path=broken.jsonl", "broken.jsonl, line 1: not valid JSON"),
        ("data.path=words.jsonl", "words.jsonl, line 1: the answer 'Paris' is not one number"),
        ("data.path=bare.jsonl", "Set data.answer_key"),
        ("data.path=long.jsonl", "long.jsonl, line 1: the prompt has 604 tokens"),
        ("eval.path=long.jsonl", "long.jsonl, line 1: the prompt has 604 tokens"),
        ("data.prompt_key=question", "no column 'question'"),
        ("model.path=./gone", "./gone does not exist"),
        ("model.path=.", "holds no config.json"),
        ("model.path=not a hub id", "Cannot load the config"),
        ("model.path=t5", "must name a causal LM"),
        ("model.path=untokenized", "tokenizer"),
        ("model.device=cuda:99", "GPUs"),
        ("reward=numerc", "Did you mean 'numeric'?"),
        ("reward=gone.py:f", "gone.py does not exist"),
        ("reward=mine.py", "mine.py:name"),
        ("reward=mine.py:cuont", "Did you mean 'count'?"),
        ("reward=broken.py:f", "broken.py, line 2: ModuleNotFoundError"),
        ("algorithm.name=grop", "Did you mean 'grpo'?"),
        ("algorithm.loss_args.clip_rang=1", "Did you mean 'clip_range'?"),
        ("algorithm.loss_args.clip_range=wide", "Bad arguments"),
        ("algorithm.advantage_args.std_threshold=low", "std_threshold: Input should be a valid number"),
        ("train.groups_per_batch=1", "collect 2 groups and train on 1"),
        ("algorithm.name=jsd", "needs a teacher"),
        ("algorithm.teacher_path=t5", "no effect on algorithm.name=grpo"),
        ("algorithm.name=mix", "Set data.expert_path"),
        ("data.expert_path=data.jsonl", "no effect"),
        ("algorithm.name=dpo", "needs the columns `chosen` and `rejected`"),
        ("algorithm.loss=dpo", "needs pairs"),
        ("algorithm.loss=cispoo", "Did you mean 'cispo'?"),
        ("algorithm.kl_penalty_coef=0.1", "would have no effect"),
        ("algorithm.kl_penalty_target=0.1", "Set algorithm.kl_penalty_coef"),
        ("algorithm.overlong_buffer_tokens=7", "above rollout.max_new_tokens"),
        ("train.learning_rate=1", "Did you mean 'train.lr'?"),
        ("buffer.replay.priority_fn_args.decay=1", "Set buffer.replay.enable=true"),
        ("buffer.operators=[{name: reward_filtr}]", "Did you mean 'reward_filter'?"),
        ("buffer.operators=[{nmae: x}]", "Did you mean 'name'?"),
        ("buffer.path=copy.txt", "Name a .jsonl file"),
        ("data.selector=hardest", "Unknown selector"),
        ("data.selector=difficulty_based", "two feature_keys"),
        ("data.feature_keys=a,b", "Set data.selector"),
        (["data.path=null", "data.rollouts_path=gone"], "gone does not exist"),
        ("lora.alpha=8", "Set lora.rank"),
        ("algorithm.kl_estimator=k9", "Unknown KL estimator"),
        ("out=data.jsonl/run", "not a writable folder"),
    ],
)
def test_bad_input_is_refused_briefly_before_the_weights_load(
    setting, message, arguments, model_dir, capsys, monkeypatch
):
    Path("broken.jsonl").write_text("{oops")
    Path("broken.py").write_text("\nimport not_installed_anywhere")
    tiny.write_jsonl("words.jsonl", [{"prompt": "a", "answer": "Paris"}])
    tiny.write_jsonl("bare.jsonl", [{"prompt": "a"}])
    tiny.write_jsonl("long.jsonl", [{"prompt": "a" * 600, "answer": 1}])
    Path("t5").mkdir()
    Path("t5/config.json").write_text('{"model_type": "t5"}')
    shutil.copytree(model_dir(), "untokenized", ignore=shutil.ignore_patterns("tokenizer*"))
    monkeypatch.setattr(ModelSource, "load_weights", lambda *args: pytest.fail("the weights were loaded"))
    assert main([*arguments, *([setting] if isinstance(setting, str) else setting)]) == 2
    error = capsys.readouterr().err
    assert message in error and len(error.splitlines()) <= 2
    assert not Path("run").exists()


@pytest.mark.parametrize(("damage", "message"), [("cut", "Cannot load the weights"), ("headless", "lm_head.weight")])
def test_damaged_weights_are_refused_and_leave_no_run(damage, message, arguments, model_dir, capsys):
    shutil.copytree(model_dir(), "damaged")
    if damage == "cut":
        os.truncate("damaged/model.safetensors", 3000)
    else:
        AutoModelForCausalLM.from_pretrained(model_dir()).model.save_pretrained("damaged")
    assert main([*arguments, "model.path=damaged"]) == 2
    assert message in capsys.readouterr().err and not Path("run").exists()


def test_folder_that_another_process_has_claimed_is_refused():
    code = "import pathlib, ding_llm.storage.run_folder as module; module.claim(pathlib.Path('run'))"

    def attempt():
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)

    saver = CkptSaver(None, "run")
    assert "Another run is using" in attempt().stderr
    del saver
    assert attempt().returncode == 0


@pytest.mark.parametrize(
    ("error", "message"), [("torch.OutOfMemoryError", "train.tokens_per_microbatch"), ("FloatingPointError", "why")]
)
def test_failure_of_the_machine_or_the_numbers_is_brief(error, message, arguments, capsys):
    Path("fail.py").write_text(f"import torch\ndef fail(completions):\n    raise {error}('why')")
    assert main([*arguments, "reward=fail.py:fail"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.name=dapo train.schedule=linear", "set only train.steps"),
        ("algorithm.name=dapo train.groups_per_batch=2", "may collect 3 groups and train on 2"),
        ("algorithm.name=jsd algorithm.teacher_path=x algorithm.max_refills=1", "algorithm.max_refills has no effect"),
        ("algorithm.name=dapo rollout.samples_per_prompt=1", "Raise rollout.samples_per_prompt"),
        ("algorithm.name=sft algorithm.loss=ppo", "has no advantages"),
        ("algorithm.name=jsd algorithm.teacher_path=x buffer.operators=[{name:\treward_filter}]", "Set reward"),
        ("algorithm.advantage=bad.py:bare", "must return (experiences, metrics)"),
        ("algorithm.advantage=bad.py:scalar", "as long as `tokens`"),
        ("data.selector=bad.py:Short", "must return 2 indices"),
        ("lora.rank=2 lora.target_modules=q_proj,v_prj", "Did you mean 'v_proj'?"),
        ("algorithm.name=dpo algorithm.loss=sft data.path=pairs.jsonl", "does not fit dpo"),
    ],
)
def test_settings_that_do_not_go_together(settings, message, arguments, capsys):
    tiny.write_jsonl("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    Path("bad.py").write_text(
        "from ding_llm.buffer import BaseSelector\n"
        "def bare(rows): return rows\n"
        "def scalar(rows): return [setattr(row, 'advantages', 1.0) or row for row in rows], {}\n"
        "class Short(BaseSelector):\n    def choose(self, size): return [0]\n"
    )
    given = [word.replace("\t", " ") for word in settings.split(" ")]
    assert main([*arguments, *given]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("critic.lr=1 eval.every=1", "critic, eval have no effect"),
        ("algorithm.name=sft reward=mine.py:count", "reward, rollout have no effect"),
        ("algorithm.loss=sft", "good and bad replies alike"),
    ],
)
def test_doubtful_settings_run_with_a_warning(settings, message, arguments, caplog):
    assert main([*arguments, "train.steps=1", *settings.split()]) == 0 and message in caplog.text


def test_a_run_without_an_update_fails(arguments, capsys):
    assert main([*arguments, "train.steps=1", "train.groups_per_batch=64"]) == 1
    assert "made no update" in capsys.readouterr().err


def test_saved_config_does_not_cap_a_longer_run(arguments):
    assert main(arguments) == main(["train", "run/config.yaml", "out=longer", "data.epochs=2"]) == 0
    assert [len(tiny.read_jsonl(f"{name}/metrics.jsonl")) for name in ("run", "longer")] == [3, 5]


def test_evaluation_and_distillation_use_the_reward_of_the_task_sets(arguments, model_dir):
    Path("seven.py").write_text("def f(completions):\n    return [7, None] * (len(completions) // 2)")
    data = ["data.path=null", "data.tasksets=[{path: data.jsonl, reward: 'seven.py:f'}]", "eval.path=data.jsonl"]
    distil = ["algorithm.name=jsd", f"algorithm.teacher_path={model_dir(seed=1)}", "train.tokens_per_microbatch=1"]
    assert main([*arguments, *data, *distil, "eval.max_problems=2", "train.steps=1"]) == 0
    (metrics,) = tiny.read_jsonl("run/metrics.jsonl")
    assert (metrics["reward"], metrics["unscored"], metrics["microbatches"]) == (7, 4, 4)
    assert tiny.read_jsonl("run/evals.jsonl")[0]["reward"] == 7


def test_interrupted_run_does_not_exit_0(arguments):
    Path("stop.py").write_text("def stop(completions):\n    raise KeyboardInterrupt")
    assert main([*arguments, "reward=stop.py:stop"]) == 130
    Path("stop.py").write_text("def stop(rows):\n    raise SystemExit(0)")
    assert main([*arguments, "algorithm.advantage=stop.py:stop"]) == 1


def test_help_lists_the_keys_without_importing_torch():
    code = (
        "import sys; from ding_llm.cli import main\n"
        "try: main(['train', '-h'])\n"
        "finally: assert 'torch' not in sys.modules"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.returncode == 0 and "rollout.samples_per_prompt=8" in result.stdout


@pytest.mark.parametrize(
    ("lines", "allowed"),
    [
        (["", "--help", "--version", "trian", "demo --help", "studio --help"], set()),
        (
            ["train --help", "eval -h", "doctor --help", "train sede=1", "demo sede=1"],
            {"pydantic", "yaml", "ruamel", "filelock"},
        ),
    ],
)
def test_help_and_mistakes_import_nothing_heavy(lines, allowed):
    code = f"""
import contextlib, importlib, sys
for name in {allowed}:
    importlib.import_module(name)
if "pydantic" in sys.modules:
    type("Model", (sys.modules["pydantic"].BaseModel,), {{}})
before = set(sys.modules)
from ding_llm.cli import main
for line in {lines}:
    with contextlib.suppress(SystemExit):
        main(line.split())
print({{name.partition(".")[0] for name in sys.modules.keys() - before}} - sys.stdlib_module_names - {allowed})
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.stdout.splitlines()[-1] == "{'ding_llm'}", result.stderr


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "Start with `ding-llm demo`"),
        ("--help", 0, "studio  edit configs"),
        ("--version", 0, f"ding-llm {__version__}"),
        ("help eval", 0, "ding-llm eval runs/a"),
        ("doctor -h", 0, "rollout.samples_per_prompt=8"),
        ("docter", 2, "Did you mean 'doctor'?"),
        ("config.yaml", 2, "Put a command first"),
        ("train --train.steps=3", 2, "Settings have no dashes"),
        ("studio runs --port 70000 more", 2, "is no port"),
    ],
)
def test_help_and_mistakes_are_answered(line, status, message, capsys):
    with pytest.raises(SystemExit) as caught:
        main(line.split())
    assert caught.value.code == status and message in capsys.readouterr()[bool(status)]


@pytest.mark.parametrize("disable_rich", ["", "1"])
@pytest.mark.slow
def test_text_stays_text_in_the_console(disable_rich):
    code = (
        "import sys; from ding_llm._core.log import logger, show_logs; sys.stderr.isatty = lambda: True\n"
        "show_logs(); logger.info('said %s', 'x[i] [/INST] [bold]')"
    )
    environment = {**os.environ, "DISABLE_RICH": disable_rich}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment, timeout=60)
    assert "said x[i] [/INST] [bold]" in Text.from_ansi(result.stderr).plain
