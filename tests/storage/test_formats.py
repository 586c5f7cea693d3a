"""What earlier releases stored still opens. A fixture is never changed: a new format version gets a new folder."""

import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import yaml

from ding_llm import InputError
from ding_llm.buffer import StoredRollouts, get_buffer_reader
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.policies import LLMPolicy
from ding_llm.storage import load_state, loop_format, save_state

# The checkpoint of v1's run, loaded into two ranks and saved by them.
SHARDED = Path(__file__).parents[1] / "fixtures/v2/checkpoint"


@pytest.fixture
def stored(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", tmp_path, dirs_exist_ok=True)
    sqlite3.connect("run/buffer.db").executescript(Path("buffer.sql").read_text())


def leaves(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: value for name, branch in tree.items() for key, value in leaves(branch, (*path, name)).items()}


def test_config_keeps_every_value_and_runs(stored):
    saved = leaves(yaml.safe_load(Path("run/config.yaml").read_text()))
    now = leaves(load_config("run/config.yaml").model_dump(mode="json"))
    assert {key: now[key] for key in saved} == saved
    assert main(["train", "run/config.yaml", "out=again"]) == 0
    old, new = (tiny.read_jsonl(f"{name}/metrics.jsonl")[0] for name in ("run", "again"))
    assert old.keys() <= new.keys() and json.loads(Path("run/result.json").read_text())["train_iter"] == 2


@pytest.mark.parametrize("folder", ["run/checkpoints/final", SHARDED], ids=["whole", "sharded"])
def test_checkpoint_loads_and_trains_on(folder, stored):
    policy, state = LLMPolicy("run/config.yaml"), load_state(folder)
    start = policy.model.lm_head.weight.clone()
    policy.load_state_dict(state)
    assert policy.version == 2 and not torch.equal(policy.model.lm_head.weight, start)
    assert tiny.run_loop(load_config(policy.cfg, ["buffer.storage_type=queue"]), policy)[0]["critic/value_mean"] != 0


def test_loop_state_resumes(stored, caplog):
    """Two steps of a run with replay and a curriculum, and of one whose collector was two steps ahead."""
    shutil.copytree(SHARDED.with_name("loop"), Path(), dirs_exist_ok=True)
    collector = loop_format.read(Path("ahead/checkpoints/iteration_2"))["task"]["middleware"]["rollout_collector"]
    assert [order["fields"]["problems"][0].draw for order in collector["remote"]["orders"]] == [2, 3]
    assert main(["train", "out=replay", "resume=true", "train.steps=3"]) == 0 and "checkpoint has no" not in caplog.text
    *old, new = tiny.read_jsonl("replay/metrics.jsonl")
    assert (new["step"], new["train_iter"]) == (3, 6) and new["buffer/reused_groups"] > old[-1]["buffer/reused_groups"]


def test_a_run_without_loop_state_is_not_resumed_and_stays_as_it_is(stored, capsys):
    before = Path("run/metrics.jsonl").read_bytes()
    assert main(["train", "out=run", "resume=true", "train.steps=3"]) == 2
    assert "holds the policy but not the loop" in capsys.readouterr().err
    assert Path("run/metrics.jsonl").read_bytes() == before


def test_shards_join_to_the_whole_tensors(stored):
    whole, joined = leaves(load_state("run/checkpoints/final")), leaves(load_state(SHARDED))
    assert joined.keys() == whole.keys()
    for key, value in whole.items():
        assert torch.equal(joined[key].flatten(), value.flatten()) if torch.is_tensor(value) else joined[key] == value


@pytest.mark.parametrize("stand_in", [None, "0-rank0.safetensors"])
def test_missing_or_foreign_shard_is_refused(stand_in):
    shards = shutil.copytree(SHARDED, Path("state")) / "shards"
    (shards / "1-rank1.safetensors").unlink()
    if stand_in:
        shutil.copy(shards / stand_in, shards / "1-rank1.safetensors")
    with pytest.raises(InputError, match="not a whole"):
        load_state("state")


@pytest.mark.parametrize("source", ["run", "store.jsonl", "sqlite:///run/buffer.db"])
def test_rollouts_open_whole(source, stored):
    groups, logged = list(StoredRollouts(source)), tiny.read_jsonl("run/rollouts.jsonl")
    assert list(map(len, groups)) == [4, 4]
    for row, record in zip(groups[0] + groups[1], logged, strict=True):
        assert (row.tokens.tolist(), row.logprobs.tolist(), row.reward) == (
            record["tokens"],
            record["logprobs"],
            record["reward"],
        )
        assert (row.problem.prompt, row.completion, row.temperature) == (record["prompt"], record["completion"], 1)


def test_tables_of_problems_examples_and_pairs_open(stored):
    tasks, examples, pairs = (
        get_buffer_reader(
            {"name": schema or "tasks", "storage_type": "sql", "path": "sqlite:///run/buffer.db", "schema_type": schema}
        ).read(1)
        for schema in (None, "sft", "dpo")
    )
    assert (tasks[0].prompt, tasks[0].answer) == ("a", "b")
    assert [row.completion_ids for row in examples + pairs] == [[*tiny.ids(text), tiny.EOS] for text in "bbc"]


def test_state_keeps_its_types():
    state = {
        "a": [1, 2.5, None, "x", float("inf")],
        3: (np.arange(3), 2**100),
        "t": torch.ones(2, dtype=torch.bfloat16),
    }
    save_state(state, "state")
    save_state(state, "state")
    assert repr(load_state("state")) == repr(state)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("state.json", '{"version": 3}', "Upgrade"),
        ("state.json", "[", "not a whole"),
        ("tensors.safetensors", "", "not a whole"),
    ],
)
def test_damaged_or_newer_checkpoint_is_refused(name, text, words):
    save_state({"t": torch.ones(2)}, "state")
    Path("state", name).write_text(text)
    with pytest.raises(InputError, match=words):
        load_state("state")
