import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import tiny
import yaml

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm._core.log_files import rewind
from ding_llm.policies import LLMPolicy
from ding_llm.runs import lines as run_lines
from ding_llm.runs.run import Run, find_runs

V1 = Path(__file__).parent / "fixtures" / "v1"


def line(step, text="a", **more):
    return json.dumps({"step": step, "group": "0/0", "prompt": "p", "completion": text, "reward": 1.0, **more}) + "\n"


def write(name, text, mode="a", folder="run"):
    Path(folder).mkdir(exist_ok=True, parents=True)
    with open(f"{folder}/{name}.jsonl", mode, encoding="utf-8", newline="") as file:
        file.write(text)


def texts(rollouts):
    return [line["completion"] for line in rollouts]


def test_a_stored_run_opens_whole_without_torch():
    run, stored = Run(V1 / "run"), tiny.read_jsonl(V1 / "run/rollouts.jsonl")
    assert (run.name, run.steps, run.evals, run.notes) == ("run", [1, 2], [], [])
    assert run.config == yaml.safe_load((V1 / "run/config.yaml").read_text())
    assert run.metrics == tiny.read_jsonl(V1 / "run/metrics.jsonl")
    assert [*run.rollouts(1), *run.rollouts()] == stored
    assert repr(run) == "<Run run: model base, algorithm ppo, steps 2 of 2, reward 0.0833 → 0>"
    assert run.token_texts(stored[1]["tokens"])[-4:] == ["</s>", "<assistant>", "a", "</s>"]
    script = f"import sys, ding_llm.runs as r; r.Run({str(run.folder)!r})._repr_html_(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_lora_run_is_read_while_it_trains(make_cfg):
    cfg, seen = mw.ding_init(make_cfg("lora.rank=2")), []

    def look(ctx):
        if ctx.total_step:
            run = Run("run")
            seen.append([run.steps, [len(group) for group in run.groups()], run.notes])
            assert run.token_texts([4, 17]) == ["<user>", "a"]

    policy = LLMPolicy(cfg)
    evaluator = mw.interaction_evaluator(cfg, policy, tiny.rows(2), reward=tiny.share_of_a)
    tiny.run_loop(cfg, policy, steps=3, extra=[look, evaluator, mw.jsonl_logger(eval_replies=True)])
    assert seen == [[[1], [4, 4], []], [[1, 2], [4, 4], []]]
    run = Run("run")
    group = run.groups(2)[1]
    assert run.rollouts(2, group[0]["group"]) == group
    assert [line["train_iter"] for line in run.evals] == [1, 3]
    assert {line["train_iter"] for line in run.eval_rollouts()} == {3}
    assert "held-out reward" in run._repr_html_()


def test_the_tokenizer_is_the_bases_or_the_hubs_or_else_ids_are_shown(model_dir, monkeypatch):
    write("rollouts", line(1))
    run = Run("run")

    def with_model(path):
        Path("run/config.yaml").write_text(yaml.safe_dump({"model": {"path": path}}))
        return run.token_texts([17])

    assert with_model("some/model") == ["[17]"]
    assert run.notes == ["No tokenizer.json of some/model is on this machine, so tokens are shown by their ids."]
    shutil.copytree(model_dir(), "hub/models--some--model/snapshots/main")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub")
    assert with_model("some/model") == ["a"]
    assert with_model("/no/such/model") == ["[17]"]
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": model_dir()}))
    assert with_model("adapter") == ["a"]


@pytest.mark.parametrize("name", ["metrics", "rollouts"])
def test_half_written_lines_wait_and_rewound_ones_go(name):
    write(name, line(1) + line(2, "b") + line(3, "c")[:20])
    run = Run("run")

    def read():
        return texts(run.metrics if name == "metrics" else [row for step in run.steps for row in run.rollouts(step)])

    assert read() == ["a", "b"]
    write(name, line(3, "c")[20:-1])
    assert read() == ["a", "b", "c"]
    write(name, "\n")
    assert read() == ["a", "b", "c"]
    rewind(Path(f"run/{name}.jsonl"), len(line(1)))
    write(name, line(2, "x") + line(3, "y") + line(4, "z"))  # Past its old end before anyone looks.
    assert read() == ["a", "x", "y", "z"]
    rewind(Path(f"run/{name}.jsonl"), len(line(1)))
    assert read() == ["a"]
    assert not any("damaged" in note for note in run.notes)
    rewind(Path(f"run/{name}.jsonl"), 0)
    assert read() == []


def test_damage_is_counted_and_the_rest_is_read():
    text = "\ufeff" + line(1).replace("\n", "\r\n") + '\n[1]\n{"step": 2, "cut\n' + line(3, "é\u2028")
    write("metrics", text)
    write("rollouts", text)
    Path("run/config.yaml").write_text("a: [")
    run = Run("run")
    assert texts(run.metrics) == texts(run.search(""))[::-1] == ["a", "é\u2028"]
    assert run.notes[0].startswith("config.yaml cannot be read")
    assert run.notes[1:3] == [f"Left out 2 damaged lines of {name}.jsonl." for name in ("metrics", "rollouts")]
    assert "Left out 2 damaged lines" in run._repr_html_()


def test_a_large_file_is_neither_held_nor_read_again(monkeypatch):
    write("rollouts", "".join(line(step, "x" * 5000) * 20 for step in range(1, 101)))
    run, taken, take = Run("run"), [], run_lines.Indexed._take
    assert run.tokenizer is None
    tracemalloc.start()
    try:
        assert (len(run.rollouts(50)), len(run.search("y")), len(run.search("x", limit=3))) == (20, 0, 3)
        assert tracemalloc.get_traced_memory()[1] < os.path.getsize("run/rollouts.jsonl") / 10
    finally:
        tracemalloc.stop()
    monkeypatch.setattr(run_lines.Indexed, "_take", lambda self, *args: taken.append(args) or take(self, *args))
    write("rollouts", line(101))
    assert (run.steps[-1], len(taken)) == (101, 1)


def test_search_finds_whole_episodes_by_what_was_said():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {"a": 77}}}]}
    write("rollouts", line(1, 'Été "x"') + line(2, "one", continued=True) + line(2, "two", messages=[call]) + line(3))
    run = Run("run")
    assert texts(run.search('ÉTÉ "')) == ['Été "x"']
    assert texts(run.search("77")) == texts(run.search("one")) == texts(run.search("p", step=2)) == ["one", "two"]
    assert texts(run.search("p", limit=2)) == ["a", "one", "two"]
    assert run.search("assistant") == run.search("reward") == []


def test_runs_are_found_at_any_depth_and_a_wrong_folder_is_explained():
    for age, folder in enumerate(["runs/b", "runs/sweep/a", "runs/b/eval"]):
        write("metrics", line(1), folder=folder)
        os.utime(f"{folder}/metrics.jsonl", (100 - age, 100 - age))
    Path("runs/config.yaml").write_text("seed: 1")
    Path("runs/sweep/loop").symlink_to(Path("runs").absolute())
    assert [run.name for run in find_runs()] == ["b", "a", "eval"]
    assert find_runs("absent") == []
    with pytest.raises(InputError, match=r"holds no run\. Did you mean .*runs/b\?"):
        Run("runs")


@pytest.mark.parametrize("end", ["\r", "\r\n"])
def test_any_line_end_is_read(end):
    for name in ("metrics", "rollouts"):
        write(name, (line(1, "a") + line(1, "b") + "broken\n" + line(2, "c")).replace("\n", end))
    run = Run("run")
    assert texts(run.metrics) == ["a", "b", "c"]
    assert (texts(run.rollouts(1)), texts(run.rollouts())) == (["a", "b"], ["c"])
    assert run.notes[:2] == [f"Left out 1 damaged line of {name}.jsonl." for name in ("metrics", "rollouts")]
