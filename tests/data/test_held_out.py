"""What is held out is not trained on, and a score on training data says so."""

import json
from pathlib import Path

import pytest
import tiny

from ding_llm import InputError, recipes
from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.data import load_problems
from ding_llm.data.overlap import HeldOut
from ding_llm.display.eval_table import as_table
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy

ROWS = tiny.rows()
PROMPTS = [row["prompt"] for row in ROWS]


@pytest.fixture
def cfg_of(make_cfg):
    tiny.write_jsonl("a.jsonl", ROWS)
    return lambda *settings: make_cfg("data.path=a.jsonl", "data.shuffle=false", *settings)


def prompts_of(cfg):
    return [problem.prompt for problem in mw.problem_fetcher(cfg).scheduler.tasksets[0].dataset]


def test_held_out_slice_is_never_sampled_and_is_counted(cfg_of):
    recipes.train(cfg_of("eval.split=train[-2:]"))
    assert {line["prompt"] for line in tiny.read_jsonl("run/rollouts.jsonl")} == set(PROMPTS[:-2])
    assert {line["held_out_rows"] for line in tiny.read_jsonl("run/metrics.jsonl")} == {2}
    assert {line["in_training_data"] for line in tiny.read_jsonl("run/evals.jsonl")} == {0}
    run = load_config("run/config.yaml")
    assert recipes.evaluate(cfg_of("eval.split=[-3:]", "out=scores"), run)["in_training_data"] == 1


@pytest.mark.parametrize("setting", ["eval.path=b.jsonl", "eval.sets=[{path: a.jsonl}, {path: b.jsonl}]"])
def test_same_problem_in_another_file_and_form_is_taken_out(cfg_of, setting):
    asked = [{"role": "system", "content": "h"}, {"role": "user", "content": f" {PROMPTS[0]}\n"}]
    tiny.write_jsonl("b.jsonl", [{"question": asked, "answer": "0.0"}, {"question": "a", "answer": "1"}])
    assert prompts_of(cfg_of(setting)) == PROMPTS[1:]


@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_examples_and_pairs_are_taken_out(cfg_of, algorithm):
    turns = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": "a"}] for prompt in PROMPTS]
    pairs = [{"prompt": prompt, "chosen": "a", "rejected": "b"} for prompt in PROMPTS]
    tiny.write_jsonl("a.jsonl", pairs if algorithm == "dpo" else [{"messages": talk} for talk in turns])
    tiny.write_jsonl("b.jsonl", [pairs[0] | {"chosen": "c", "response": "c"}])
    dataset = mw.offline_dataset(cfg_of(f"algorithm.name={algorithm}", "eval.path=b.jsonl"))
    assert (len(dataset), dataset.held_out) == (7, 1) and dataset[0][0].problem.index == 1


def test_seed_counts_only_for_environments_and_workflows(cfg_of):
    rows = [row | {"seed": seed} for seed, row in enumerate(ROWS)]
    tiny.write_jsonl("a.jsonl", rows)
    for held_out in (ROWS[0], rows[0] | {"seed": 99}):
        tiny.write_jsonl("b.jsonl", [held_out])
        assert prompts_of(cfg_of("eval.path=b.jsonl")) == PROMPTS[1:]
    played = HeldOut(load_problems({}, [rows[0] | {"seed": 99}, rows[1]]), plays=True)
    assert played.found_in(load_problems({}, rows)) == {1}


@pytest.mark.parametrize(("column", "prompts"), [("level", 1), ("system", 1), ("system", 2)])
def test_slice_of_rows_that_share_prompts_takes_only_its_own(cfg_of, column, prompts):
    rows = [ROWS[number % prompts] | {column: "a" * (number + 1)} for number in range(6)]
    tiny.write_jsonl("a.jsonl", rows)
    cfg = cfg_of("eval.split=train[-2:]", "train.steps=1")
    assert [problem.row for problem in mw.problem_fetcher(cfg).scheduler.tasksets[0].dataset] == rows[:-2]
    assert recipes.train(cfg).eval_output["in_training_data"] == 0


def test_repeat_of_a_held_out_problem_under_another_id_is_taken_out(cfg_of):
    tiny.write_jsonl("a.jsonl", [row | {"id": number} for number, row in enumerate([*ROWS, ROWS[0]])])
    assert prompts_of(cfg_of("eval.split=train[-1:]")) == PROMPTS[1:]


def test_score_on_the_training_data_is_labelled(cfg_of, caplog):
    caplog.set_level("INFO", "ding_llm")
    recipes.train(cfg_of("eval.path=a.jsonl", "train.steps=1"))
    assert {line["in_training_data"] for line in tiny.read_jsonl("run/evals.jsonl")} == {8}
    assert "not held out: 8 of 8 are training data" in caplog.text
    assert "not held out: 8 of 8 are training data" in as_table(recipes.evaluate(cfg_of("out=scores")))


def test_overlap_of_the_problems_that_a_script_gives_is_labelled(make_cfg):
    cfg = make_cfg()
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, LLMPolicy(cfg), ROWS[5:]))
        task.use(mw.problem_fetcher(cfg, ROWS[:6]))
        task.run(max_step=1)
    assert task.ctx.eval_output["in_training_data"] == 1


def test_run_of_the_first_release_keeps_its_rows_when_resumed(cfg_of):
    cfg = cfg_of("eval.split=[-2:]", "resume=true")
    Path("run").mkdir()
    for counts, expected in (({"in_training_data": 0}, PROMPTS[:-2]), ({}, PROMPTS)):
        Path("run/evals.jsonl").write_text(json.dumps({"train_iter": 0, "problems": 2} | counts) + "\n")
        assert prompts_of(cfg) == expected


def test_resume_refuses_other_held_out_data(cfg_of):
    tiny.write_jsonl("b.jsonl", [{"prompt": "a", "answer": 1}])
    recipes.train(cfg_of("eval.path=b.jsonl", "train.steps=1"))
    tiny.write_jsonl("b.jsonl", [{"prompt": "a", "answer": 2}])
    with pytest.raises(InputError, match="held-out data has changed"):
        recipes.train(cfg_of("eval.path=b.jsonl", "train.steps=2", "resume=true"))


def test_stored_rollouts_of_held_out_problems_are_not_trained_on(cfg_of):
    recipes.train(cfg_of("out=first"))
    stored = "data.path=null", "data.rollouts_path=first", "eval.path=a.jsonl"
    recipes.train(cfg_of(*stored, "eval.split=[-2:]"))
    steps = tiny.read_jsonl("run/metrics.jsonl")
    assert len(steps) == len(tiny.read_jsonl("first/metrics.jsonl")) - 1 and steps[0]["held_out_rows"] == 2
    assert recipes.train(cfg_of(*stored, "out=all")).eval_output["in_training_data"] == 8
