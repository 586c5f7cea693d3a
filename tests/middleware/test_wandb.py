"""The real wandb, offline. What it wrote is read back from its transaction log."""

import json
import os
import struct
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tiny
import yaml

from ding_llm import middleware as mw
from ding_llm import recipes
from ding_llm.errors import InputError
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.scrub import HIDDEN

REWARD = """
def score(completions, api_key=None, judge=None, client=None, **kwargs):
    return [text.count("a") / 6 for text in completions]
"""


@pytest.fixture(scope="module", autouse=True)
def wandb(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [each for each in os.environ if each.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("CONFIG", "CACHE", "DATA"):
            patch.setenv(f"WANDB_{name}_DIR", str(home))
        patch.setenv("NETRC", str(home / "netrc"))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setattr(sys, "argv", ["ding-llm", "train", "buffer.path=postgresql://me:hunter2@db/runs"])
        import wandb

        yield wandb
        wandb.teardown()


@pytest.fixture
def own_service(wandb):
    """For a test that ends the service, so that the next one starts another."""
    yield
    with suppress(ConnectionError):
        wandb.teardown()


@pytest.fixture
def cfg_of(make_cfg):
    Path("reward.py").write_text(REWARD)
    data = f"data.path={tiny.write_jsonl('data.jsonl', tiny.rows())}"
    return lambda *more: make_cfg(data, "reward=reward.py:score", "wandb.enable=true", "wandb.mode=offline", *more)


def records(file):
    """The file has a 7-byte header, then LevelDB's log format: chunks in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def written():
    return [record for file in sorted(Path("run/wandb").glob("offline-run-*/*.wandb*")) for record in records(file)]


def values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def history():
    return [values(each.history.item) for each in written() if each.HasField("history")]


def test_it_gets_the_metrics_the_evaluations_some_replies_and_no_secret(cfg_of):
    client = dict.fromkeys(["openai_key", "accessToken", "pwd", "headers"], "hunter2-7f3a91") | {"max_tokens": 5}
    args = {"api_key": "hunter2", "judge": "https://me:hunter2@j/v1?k=hunter2-7f3a91", "client": client}
    reward = f"reward=[{{name: 'reward.py:score', args: {json.dumps(args)}}}]"
    recipes.train(cfg_of(reward, "train.steps=3", "eval.path=data.jsonl", "wandb.replies_every=3", "wandb.project=p"))

    rows, lines = history(), tiny.read_jsonl("run/metrics.jsonl")
    steps = [row for row in rows if "loss" in row]
    assert len(steps) == len(lines) == 3
    for row, line in zip(steps, lines, strict=True):
        assert row.pop("step_time") > 0
        assert {name: row[name] for name in row if name[0] != "_"} == {k: line[k] for k in line if k != "step_time"}
    evaluations = [(row["train_iter"], row["eval/reward"]) for row in rows if "eval/reward" in row]
    assert evaluations == [(each["train_iter"], each["reward"]) for each in tiny.read_jsonl("run/evals.jsonl")]
    assert len(evaluations) == 2
    axes = {each.metric.name: each.metric.step_metric for each in written() if each.HasField("metric")}
    assert (axes["reward"], axes["eval/reward"]) == ("step", "train_iter")

    tables = [json.loads(each.read_text()) for each in sorted(Path("run/wandb").glob("offline*/files/media/table/*"))]
    assert sorted(row for table in tables for row in table["data"]) == sorted(
        [each[name] for name in tables[0]["columns"]]
        for each in tiny.read_jsonl("run/rollouts.jsonl")
        if each["step"] in (1, 3)
    )

    run = next(each.run for each in written() if each.HasField("run"))
    config = values(run.config.update)
    assert (run.project, run.display_name, config["rollout"]["max_new_tokens"]) == ("p", "run", 6)
    assert (config["data"]["prompt_key"], config["train"]["tokens_per_microbatch"]) == (None, None)
    assert config["reward"][0]["args"] == {
        "api_key": HIDDEN,
        "judge": f"https://me:{HIDDEN}@j/v1?k={HIDDEN}",
        "client": dict.fromkeys(client, HIDDEN) | {"max_tokens": 5},
    }
    assert not [each for each in Path("run/wandb").rglob("*") if each.is_file() and b"hunter2" in each.read_bytes()]
    assert [each.exit.exit_code for each in written() if each.HasField("exit")] == [0]


def test_a_resumed_run_is_the_same_run_and_may_turn_it_on_and_off(cfg_of, caplog):
    recipes.train(cfg_of("train.steps=1", "wandb.enable=false"))
    assert not Path("run/wandb").exists()
    for steps, enable in ((2, "true"), (3, "false"), (4, "true")):
        recipes.train(cfg_of(f"train.steps={steps}", f"wandb.enable={enable}", "resume=true", "wandb.replies_every=0"))
    assert [each["step"] for each in tiny.read_jsonl("run/metrics.jsonl")] == [1, 2, 3, 4]
    assert sorted(row["step"] for row in history()) == [2, 4]
    assert {each.run.run_id for each in written() if each.HasField("run")} == {Path("run/wandb/run_id").read_text()}
    assert not list(Path("run/wandb").glob("*/files/media"))
    assert "state of" not in caplog.text


def test_in_a_notebook_a_rebuilt_chain_keeps_its_run_and_a_new_policy_gets_another(cfg_of, monkeypatch):
    monkeypatch.setattr("ding_llm.framework.host.in_kernel", lambda: True)
    monkeypatch.setattr("ding_llm.notebook.kernel_host.session", None)
    cfg = mw.ding_init(cfg_of("wandb.replies_every=0"))
    first = LLMPolicy(cfg)
    for policy in (first, first, LLMPolicy(cfg)):
        tiny.run_loop(cfg, policy, extra=[mw.jsonl_logger(), mw.wandb_logger()])
    assert sorted(row["step"] for row in history()) == [1, 2]
    ids = {each.run.run_id for each in written() if each.HasField("run")}
    assert ids == {Path("run/wandb/run_id").read_text()} != {Path("run-2/wandb/run_id").read_text()}


def test_a_config_from_before_the_section_may_be_resumed_with_it():
    from ding_llm.config import load_config
    from ding_llm.config.changes import checked_changes

    before = yaml.safe_load((Path(__file__).parents[1] / "fixtures/v2/loop/replay/config.yaml").read_text())
    assert "wandb" not in before
    now = load_config(before, ["wandb.enable=true"]).model_dump(mode="json")
    assert list(checked_changes(before, now)) == ["wandb.enable"]


def test_no_package_or_no_login_is_an_error_before_the_model_loads(cfg_of, monkeypatch, caplog):
    with pytest.raises(InputError, match=r"no login\. Run `wandb login`"):
        recipes.train(cfg_of("wandb.mode=online"))
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install .*\[wandb\]"):
        recipes.train(cfg_of())
    assert "Loaded" not in caplog.text
    assert not Path("run").exists()


def test_a_run_that_fails_is_marked_so(cfg_of):
    def broken(ctx):
        raise KeyError("ours")

    with pytest.raises(KeyError), task.start(ctx=OnlineRLContext()):
        task.use(mw.wandb_logger(cfg_of())).use(broken).run(1)
    assert [each.exit.exit_code for each in written() if each.HasField("exit")] == [1]


def test_training_outlives_the_death_of_wandbs_service(cfg_of, caplog, own_service):
    seen = []

    def kill(ctx):
        seen.append(ctx.total_step)
        if ctx.total_step == 1:
            (service,) = [each for each in psutil.Process().children() if each.name() == "wandb-core"]
            service.kill()
            service.wait()

    with task.start(ctx=OnlineRLContext()):
        task.use(kill).use(mw.wandb_logger(cfg_of())).run(4)
    assert seen == [0, 1, 2, 3]
    assert "Weights & Biases failed, and training goes on" in caplog.text
    assert "so it lacks some of this run" in caplog.text
