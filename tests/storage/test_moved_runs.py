import shutil
from pathlib import Path

import pytest
import tiny

from ding_llm import InputError
from ding_llm.cli import main
from ding_llm.config import load_config
from ding_llm.config.changes import checked_changes

RESUME = ["resume=true", "train.steps=3"]


def files(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def root(model_dir, monkeypatch):
    """It holds a project with a run in runs/a, all of whose paths are relative, and an unrelated directory."""
    root = Path.cwd()
    shutil.copytree(model_dir(), "project/base")
    Path("other").mkdir()
    Path("other/mine.py").write_text("raise AssertionError('the wrong file')")
    monkeypatch.chdir("project")
    tiny.write_jsonl("data.jsonl", tiny.rows(8))
    Path("mine.py").write_text("def count(completions):\n    return [text.count('a') for text in completions]\n")
    settings = "model.path=base model.device=cpu data.path=data.jsonl reward=mine.py:count out=runs/a train.steps=2"
    sizes = "rollout.prompts_per_step=2 rollout.samples_per_prompt=4 rollout.max_new_tokens=6"
    stores = "buffer.storage_type=sql buffer.path=sqlite:///runs/a/own.db buffer.input_save_path=runs/a/in.jsonl"
    assert main(["train", *f"{settings} {sizes} {stores}".split()]) == 0
    return root


@pytest.mark.parametrize(
    ("action", "source", "target", "directory", "run"),
    [
        (shutil.copytree, "project/runs/a", "project/runs/b", "project", "runs/b"),
        pytest.param(shutil.move, "project/runs/a", "far/away/b", "other", "../far/away/b", marks=pytest.mark.slow),
        pytest.param(shutil.move, "project", "moved", "other", "../moved/runs/a", marks=pytest.mark.slow),
        pytest.param(shutil.copytree, "project", "copy", "copy", "runs/a", marks=pytest.mark.slow),
    ],
)
def test_a_run_goes_on_where_it_lies(action, source, target, directory, run, root, monkeypatch):
    monkeypatch.chdir(root)
    action(source, target)
    monkeypatch.chdir(directory)
    original = files(root / "project/runs/a")
    assert main(["eval", run, "out=scores"]) == 0
    assert main(["train", f"{run}/config.yaml", *RESUME]) == 0
    monkeypatch.chdir(run)
    assert main(["train", "out=.", "resume=true", "train.steps=4"]) == 0
    assert [line["step"] for line in tiny.read_jsonl("metrics.jsonl")] == [1, 2, 3, 4]
    assert len(tiny.read_jsonl("in.jsonl")) == 32
    assert files(root / "project/runs/a") == original and (root / "project/runs/a").exists() == bool(original)


def test_a_run_of_the_first_release_goes_on_in_a_copy_from_another_directory(monkeypatch):
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "v1", "project")
    shutil.copytree(fixtures / "v2/loop", "project", dirs_exist_ok=True)
    shutil.copytree("project/replay", "project/copy")
    original = files("project/replay")
    assert main(["train", "project/copy/config.yaml", *RESUME]) == 0
    assert len(tiny.read_jsonl("project/copy/metrics.jsonl")) == 3 and files("project/replay") == original


def test_absolute_paths_follow_a_project_that_was_moved(root, monkeypatch):
    monkeypatch.chdir(root / "other")
    assert main(["train", "../project/runs/a/config.yaml", *RESUME]) == 0
    assert str(root / "project/data.jsonl") in (root / "project/runs/a/config.yaml").read_text()
    (root / "project").rename(root / "moved")
    assert main(["train", "out=../moved/runs/a", "resume=true", "train.steps=4"]) == 0


def test_a_users_own_config_keeps_its_out():
    Path("metrics.jsonl").touch()
    Path("config.yaml").write_text("out: runs/a\nversion: 1")
    assert load_config("config.yaml").out == "runs/a"


@pytest.mark.parametrize(("store", "is_local"), [("store.jsonl", True), ("postgresql://host/db", False)])
def test_a_store_that_the_original_may_need_is_not_cut_back(store, is_local):
    before, now = (load_config({"out": out, "buffer.path": store}).model_dump(mode="json") for out in "ab")
    Path("a").mkdir()
    with pytest.raises(InputError, match="the original may still need"):
        checked_changes(before, now)
    Path("a").rename("b")
    if is_local:
        assert checked_changes(before, now) == {}
    else:
        with pytest.raises(InputError, match="the original may still need"):
            checked_changes(before, now)
