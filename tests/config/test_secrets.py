import logging
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml

from ding_llm import InputError, scrub
from ding_llm._core.log import logger
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.config.changes import checked_changes
from ding_llm.config.environment import dumped
from ding_llm.runs import Run
from ding_llm.scrub import HIDDEN, scrubbed

OLD, NEW = "oldKey-7f3a91", "newKey-c04b55"
REWARD = """
def judge(completions, trainer_state, api_key=None, url=None, login=None):
    if trainer_state.global_step == 1:
        raise OSError(f"401 for {api_key} {login} at {url}")
    with open("seen.txt", "w") as file:
        file.write(f"{api_key} {url} {login}")
    return [text.count("a") for text in completions]
"""


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    for name in ("_known", "_variables", "_set_by_variables"):
        monkeypatch.setattr(scrub, name, set())


@pytest.fixture
def command(model_dir):
    tiny.write_jsonl("data.jsonl", tiny.rows(8))
    Path("mine.py").write_text(REWARD)
    sizes = ["rollout.prompts_per_step=2", "rollout.samples_per_prompt=4", "rollout.max_new_tokens=6"]
    return ["train", f"model.path={model_dir()}", "model.device=cpu", "out=run", "train.steps=3", *sizes]


def files_with(secret):
    return [str(file) for file in Path("run").rglob("*") if file.is_file() and secret.encode() in file.read_bytes()]


@pytest.mark.parametrize(
    "args",
    [
        *[{name: OLD} for name in ("api_key", "apiKey", "OPENAI_API_KEY", "key", "token", "hf_token", "db_password")],
        *[{name: OLD} for name in ("client_secret", "aws_secret_access_key", "pwd", "auth", "api_key_2", "judge_key")],
        {"api_keys": [OLD]},
        {"auth": ["me", OLD]},
        {"client": {"headers": {"X-Mine": OLD}}},
        {"url": f"https://me:{OLD}@host/v1"},
        {"url": f"redis://:p@ss/{OLD}@host"},
        {"url": f"https://{OLD}@host/v1"},
        {"url": f"https://host/v1?a=1&code={OLD}"},
        {"dsn": f"host=h password={OLD} user=me"},
        {"command": ["judge", "--api-key", OLD]},
        {"command": f"judge --token {OLD}"},
        {"header": f"Authorization: Bearer {OLD}"},
        {"judge": f"sk-proj-{OLD}"},
        *[{name: OLD} for name in ("jwt", "pw", "passcode", "key_openai", "token_github")],
        *[{"header": f"{start} {OLD}"} for start in ("X-Api-Key:", "Authorization: Token")],
        *[{"judge": f"{start}{OLD}"} for start in ("bearer ", "gsk_", "xai-", "sk_live_")],
        {"judge": f"-----BEGIN RSA PRIVATE KEY-----\n{OLD}\n-----END RSA PRIVATE KEY-----"},
        {"dsn": f"host=h password='a {OLD}'"},
        {"token": f"12|{OLD}"},
        {"keys": {"openai": OLD}},
        {"config": f'{{"api_key": "{OLD}"}}'},
        {"command": f'API_KEY="{OLD}" judge'},
        {"command": f"judge --api-key='{OLD}'"},
        {"command": f"curl -u me:{OLD} http://host"},
        {"command": ["curl", "-u", f"me:{OLD}"]},
        {"env": [{"name": "API_KEY", "value": OLD}]},
        {"url": f"redis://{OLD}@host"},
        {"url": f"me:{OLD}@host:5432/db"},
        {"url": f"https://hooks.slack.com/services/T0/B0/{OLD}abc"},
        {"api_key": OLD, "again": f"it is {OLD}"},
    ],
)
def test_a_secret_is_neither_dumped_nor_shown(args):
    cfg = load_config({"env_args": args, "data.tasksets": [{"reward": [{"name": "f", "args": args}]}]})
    assert cfg.env_args == args
    assert OLD not in f"{dumped(cfg)} {cfg!r} {cfg} {scrub.scrub(f'401 for {args}')}"


def test_what_only_looks_like_a_secret_is_kept():
    args = {"max_tokens": 5000, "stop_token": "END", "key": "answer", "answer_key": "Answer2"}
    args |= {"author": "me", "auth": False, "api_key": None, "api_key_env": "MY_KEY", "secret_word": "elephant"}
    args |= {"url": "https://host:80/a@b?api-version=2024-02-preview", "text": "Basic arithmetic, pass=1"}
    tree = {"env_args": args, "data": {"prompt_key": "Q1", "path": "postgresql://me@host/db"}}
    assert scrubbed(tree) == tree


@pytest.mark.parametrize("name", ["api_key", "password", "token", "secret", "authorization"])
@pytest.mark.parametrize("value", ["a", "two words", "<think>", 42])
def test_a_strong_name_hides_any_value_and_no_other(name, value):
    args = {name: value, "prompt": "a <think> 42"}
    assert scrubbed({"args": args}) == {"args": args | {name: HIDDEN}}


@pytest.mark.parametrize(
    ("key", "value", "other"),
    [
        ("model.path", "hf_model_step_1000_merged", "hf_model_step_2000_merged"),
        ("data.path", "hf_gsm8k_train_clean.jsonl", "sk-ablation-3f9a2c1b7d.jsonl"),
        ("data.system_prompt", "Use sorted(xs, key=str.lower)", "Write Basic SQL-92, with token=next"),
        ("env_args.prompt", "Use sorted(xs, key=str.lower)", "Guess the secret: apple"),
        ("env_args.metric_key", "f1", "rougeL"),
        ("env_args.gold_key", "meta.answer", "groundTruthAnswerText"),
        ("env_args.yes_token", "Yes", "Oui"),
        ("env_args.answer_pat", r"\d+", "[A-Za-z0-9]+"),
        ("env_args.required_headers", ["## Summary"], ["## Answer"]),
        ("env_args.secret_max", 10000, 9999),
        ("env_args.url", "http://h/score?dataset=math500", "http://h:80?dataset=gsm8k_v2&to=a@b.c"),
    ],
)
def test_an_ordinary_value_is_stored_and_may_not_change(key, value, other):
    configs = [load_config({"out": "run", key: own}) for own in (value, other)]
    for cfg in configs:
        assert load_config(dumped(cfg)).model_dump() == cfg.model_dump()
    with pytest.raises(InputError, match=f"would change {key}"):
        checked_changes(configs[0].model_dump(mode="json"), dumped(configs[1], only_secrets=True))


def test_only_a_secret_takes_the_place_of_a_hidden_value():
    old, new = (dumped(load_config({"out": "run", "env_args.cache_key": key})) for key in (OLD, "v2"))
    for pair in ((old, new), (new, old)):
        with pytest.raises(InputError, match=r"env_args\.cache_key from"):
            checked_changes(*pair)


@pytest.mark.parametrize(("old", "new"), [("4", "9"), ("/data/tasks", "/data/other"), ("hunter2", "hunter3")])
def test_a_variable_in_args_may_not_change_and_hides_no_other_value(old, new, monkeypatch):
    def stored(size):
        return dumped(load_config({"out": "run", "env_args": {"size": size, "file": f"{old}/a.txt"}}), True)

    literal = stored(old)
    monkeypatch.setenv("A", old)
    before = stored("${env:A}")
    assert before["env_args"]["file"] == f"{old}/a.txt" and "hunter" not in before["env_args"]["size"]
    assert checked_changes(before, stored("${env:A}")) == checked_changes(literal, before) == {}
    monkeypatch.setenv("A", new)
    with pytest.raises(InputError, match=r"would change env_args\.size") as refusal:
        checked_changes(before, stored("${env:A}"))
    assert "hunter" not in f"{refusal.value} {scrubbed({'env_args': {'size': new}})} {scrub.scrub(new)}"


def test_the_working_directory_is_no_password(monkeypatch):
    monkeypatch.setenv("PWD", "/home/me")
    cfg = load_config({"out": "${env:PWD}/run", "env_args.file": "/home/me/a.txt"})
    stored = dumped(cfg, only_secrets=True)
    assert (stored["out"], stored["env_args"]) == ("/home/me/run", {"file": "/home/me/a.txt"})


def test_a_variable_is_read_and_stored_as_typed(monkeypatch):
    for name, value in {"JUDGE": OLD, "PIN": "0123", "LR": "1e-4", "TOOL": "a.py:f"}.items():
        monkeypatch.setenv(name, value)
    typed = {"login": "${env:JUDGE}", "pin": "${env:PIN}", "url": "https://me:${env:JUDGE}@host"}
    cfg = load_config({"env_args": typed}, ["train.lr=${env:LR}", "tools=${env:TOOL}"])
    cfg = load_config(cfg.model_copy(deep=True), ["seed=1"])
    assert cfg.env_args == {"login": OLD, "pin": "0123", "url": f"https://me:{OLD}@host"} and cfg.train.lr == 1e-4
    stored = dumped(cfg)
    assert (stored["env_args"], stored["train"]["lr"], stored["tools"]) == (typed, "${env:LR}", ["${env:TOOL}"])
    assert OLD not in repr(cfg)

    monkeypatch.setenv("LR", "1e-3")
    with pytest.raises(InputError, match=r"train.lr from 0.0001 to 0.001"):
        checked_changes(dumped(cfg, only_secrets=True), dumped(load_config(stored), only_secrets=True))
    monkeypatch.delenv("JUDGE")
    with pytest.raises(InputError, match=r"env_args.login needs the environment variable JUDGE"):
        load_config(stored)


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ({"env_args.api_key": OLD}, {"env_args.api_key": NEW}),
        ({"env_args.login": OLD}, {"env_args.login": "${env:JUDGE}"}),
        ({"env_args.url": f"https://me:{OLD}@a"}, {"env_args.url": "https://me:${env:JUDGE}@a"}),
        ({"buffer.path": "postgresql://me@a/db"}, {"buffer.path": f"postgresql://me:{NEW}@a/db"}),
        ({"buffer.path": "postgresql://a/db?"}, {"buffer.path": f"postgresql://a/db?password={NEW}"}),
    ],
)
def test_a_new_key_is_no_change_to_a_checkpoint_that_holds_the_old(before, now, monkeypatch):
    monkeypatch.setenv("JUDGE", NEW)
    stored = load_config({"out": "run", **before}).model_dump(mode="json")
    assert checked_changes(stored, dumped(load_config({"out": "run", **now}), only_secrets=True)) == {}
    with pytest.raises(InputError, match=r"would change env_args.size from None to 4\. ") as refusal:
        checked_changes(stored, dumped(load_config({"out": "run", "env_args.size": 4, **now}), only_secrets=True))
    assert OLD not in str(refusal.value) and NEW not in str(refusal.value)


def test_another_host_is_a_change():
    old, new = (dumped(load_config({"out": "run", "env_args.url": f"https://me:{OLD}@{host}"})) for host in "ab")
    with pytest.raises(InputError, match=r"env_args\.url from"):
        checked_changes(old, new)


@pytest.mark.parametrize(
    "word",
    [
        f"reward=[{{name: f, args: {{api_key: {OLD}}}",
        f"reward=[{{args: {{api_key: {OLD}, api_key: {OLD}}}}}]",
        f"reward.api_key={OLD}",
        f"reward=[{{name: f, args: [{{api_key: {OLD}}}]}}]",
        f"env_args.api_key:{OLD}",
        f"env_args=api_key={OLD}",
        f"api_key={OLD}",
        f"seed=https://me:{OLD}@host",
    ],
)
def test_a_mistake_is_refused_without_its_secret(word, capsys):
    assert main(["train", "seed=1", word]) == 2 and OLD not in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("store", ["queue", "sql"])
def test_no_file_or_line_holds_a_key_and_a_resume_asks_for_it(store, command, capsys, caplog, monkeypatch):
    monkeypatch.setenv("JUDGE", OLD + "x")
    args = f"{{api_key: {OLD}, url: 'https://me:{OLD}y@host', login: '${{env:JUDGE}}'}}"
    sets = f"data.tasksets=[{{path: data.jsonl, reward: [{{name: 'mine.py:judge', args: {args}}}]}}]"
    assert main([*command, sets, "buffer.replay.enable=true", f"buffer.storage_type={store}"]) == 0
    assert Path("seen.txt").read_text() == f"{OLD} https://me:{OLD}y@host {OLD}x" and "401 for" in caplog.text
    assert files_with(OLD) == [] and "${env:JUDGE}" in Path("run/config.yaml").read_text()

    resume, place = ["train", "out=run", "resume=true", "train.steps=4"], "data.tasksets.0.reward.0.args"
    assert main(resume) == 2
    asked = capsys.readouterr().err
    assert f"'{place}.url=https://me:${{env:NAME}}@host'" in asked
    monkeypatch.setenv("JUDGE", NEW + "x")
    resume += [f"{place}.api_key={NEW}", f"{place}.url=https://me:{NEW}y@host"]
    assert main([*resume, f"{place}.url=https://me:{NEW}y@other"]) == 2
    assert main(resume) == 0 and Path("seen.txt").read_text() == f"{NEW} https://me:{NEW}y@host {NEW}x"
    output = asked + "".join(capsys.readouterr()) + caplog.text
    assert OLD not in output and NEW not in output and files_with(OLD) == files_with(NEW) == []


def test_a_key_in_a_run_of_the_first_release_is_not_shown():
    from ding_llm.studio.config_draft import Draft

    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/loop/replay", "run")
    tree = yaml.safe_load(Path("run/config.yaml").read_text()) | {"env_args": {"api_key": OLD}}
    Path("run/config.yaml").write_text(yaml.safe_dump(tree))
    assert Run("run").config["env_args"] == Draft("run/config.yaml").get("env_args") == {"api_key": HIDDEN}


def test_the_studio_saves_a_variable_as_typed(monkeypatch):
    from ding_llm.studio.config_draft import Draft

    monkeypatch.setenv("JUDGE", OLD)
    args = {"login": "${env:JUDGE}", "other": "${env:NOT_SET_HERE}", "api_key": NEW}
    resolved = Draft({"env": "x", "env_args": args}).resolve()
    assert yaml.safe_load(resolved.as_yaml())["env_args"] == args
    assert yaml.safe_load(resolved.as_yaml(hide_secrets=True))["env_args"] == args | {"api_key": HIDDEN}


def test_a_log_holds_no_control_character(caplog):
    with caplog.at_level(logging.INFO, "ding_llm"):
        logger.info("said %s", "\x1b[31mred\r\x07\x9b\u202e\ud800\n\tend 100%")
    assert caplog.messages == ["said \\x1b[31mred\\r\\x07\\x9b\\u202e\\ud800\n\tend 100%"]


@pytest.mark.parametrize("start", ["show_logs()", "main(['train', 'sede=1'])"])
def test_the_last_traceback_holds_no_key_and_no_escape(start):
    code = (
        "from ding_llm.cli import main; from ding_llm.config import load_config\n"
        "from ding_llm._core.log import show_logs\n"
        f"cfg = load_config({{'env_args.token': '{OLD}'}}); {start}\n"
        "raise KeyError(cfg.env_args) from OSError('\\x1b[2J' + cfg.env_args['token'])"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and f"OSError: \\x1b[2J{HIDDEN}" in result.stderr and OLD not in result.stderr
