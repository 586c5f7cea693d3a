"""Priority functions, estimators, selectors and the scheduler."""

import asyncio
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
from datasets import Dataset
from test_algorithms import OTHER_CASES, cases, same

from ding_llm import InputError, buffer
from ding_llm import middleware as mw
from ding_llm.buffer import SELECTORS, InterpolationBetaPREstimator, TaskSelectorConfig, TasksetScheduler
from ding_llm.cli import main
from ding_llm.data import Experience
from ding_llm.framework import OnlineRLContext
from ding_llm.storage import load_state, save_state

FEATURES = {"weak": [0.0, 0.1, 0.2, 0.4, 0.6, 0.8], "strong": [0.2, 0.4, 0.5, 0.7, 0.9, 1.0]}


def selector(name, columns=FEATURES, **kwargs):
    source = SimpleNamespace(dataset=columns, dataset_size=len(columns["weak"]))
    return SELECTORS.get(name)(source, TaskSelectorConfig(feature_keys=list(columns), kwargs=kwargs))


@cases(OTHER_CASES, lambda case: case["kind"] == "priority")
def test_priority_matches_reference(case):
    fn = getattr(buffer, case["class"])(**case["args"])
    results = [fn([Experience([1], [0], info=info)]) for info in case["inputs"]["infos"]]
    same([result[0] for result in results], case["outputs"]["priority"])
    assert [result[1] for result in results] == case["outputs"]["put_into_queue"]
    assert fn.default_config()["decay"] == 2 and buffer.PRIORITY_FUNC.get(case["registry"]) is type(fn)


@cases(OTHER_CASES, lambda case: case["kind"] == "beta_estimator")
def test_estimator_matches_reference(case):
    estimator = getattr(buffer, case["class"])(case["inputs"]["features"], **case["args"])
    for update, expected in zip(case["inputs"]["updates"], case["outputs"]["after_each_update"], strict=True):
        estimator.update(**update)
        for name, values in expected.items():
            same(getattr(estimator, name)() if callable(getattr(estimator, name)) else getattr(estimator, name), values)


@cases(OTHER_CASES, lambda case: case["kind"] == "selector")
def test_selector_matches_reference(case):
    dataset = Dataset.from_dict(case["inputs"]["dataset"])
    config = TaskSelectorConfig(**case["args"])
    if case["class"] == "DifficultyBasedSelector":  # Trinity-RFT's default.
        config.kwargs = {"do_sample": False} | config.kwargs
    chosen = getattr(buffer, case["class"])(SimpleNamespace(dataset=dataset, dataset_size=len(dataset)), config)
    for update in case["inputs"]["updates"]:
        chosen.update(update["ref_indices"], update["ref_pass_rates"])
    assert [chosen.get_indices(size) for size in case["inputs"]["batch_sizes"]] == case["outputs"]["indices"]


def test_equal_models_leave_the_estimate_finite():
    estimator = InterpolationBetaPREstimator([[0.5, 0.5], [0.2, 0.6]])
    estimator.update([1], [0.4])
    estimator.update([0], [1.0])
    assert estimator.cap_coef == pytest.approx(0.5, abs=1e-4)
    with pytest.raises(InputError, match="between 0 and 1"):
        estimator.update([0], [2.0])


@pytest.mark.parametrize("name", list(SELECTORS))
def test_selector_continues_from_its_state(name):
    args = {"do_sample": True, "tau": 0.1, "adaptive_rho": True} if name == "difficulty_based" else {}
    first, second = selector(name, **args), selector(name, **args)
    first.update(first.get_indices(4), [1, 0, 0.5, 0])
    save_state(first.state_dict(), "state")
    second.load_state_dict(load_state("state"))
    for _ in range(4):
        drawn = [chooser.get_indices(3, return_extra_info=True) for chooser in (first, second)]
        assert drawn[0] == drawn[1] and drawn[0][1]["indices"] == drawn[0][0]
        for chooser in (first, second):
            chooser.update(drawn[0][0], [0.2, 0.9, 0.4])


def test_draw_beyond_the_task_set_goes_round_or_is_refused():
    assert Counter(selector("shuffle").get_indices(18)) == dict.fromkeys(range(6), 3)
    for name in ("random", "difficulty_based"):
        with pytest.raises(InputError, match="7 different problems from 6"):
            selector(name).get_indices(7)


def test_difficulty_draws_follow_the_softmax():
    chosen = selector("difficulty_based", tau=0.2, do_sample=False)
    chosen.update([0, 5], [0, 1])
    odds = np.exp(chosen.get_scores() / 0.2)
    shares = np.bincount([chosen.get_indices(1)[0] for _ in range(3000)], minlength=6) / 3000
    np.testing.assert_allclose(shares, odds / odds.sum(), atol=0.03)


def test_features_that_are_text_sort_as_numbers():
    assert selector("offline_easy2hard", {"weak": ["9", "10", "0,5", "60 %"]}).get_indices(4) == [1, 0, 3, 2]
    for value in ("1,234", "NA", ""):
        with pytest.raises(InputError, match="row 0: 'weak'"):
            selector("offline_easy2hard", {"weak": [value]})


def two_tasksets(**more):
    tasksets = [
        {"path": tiny.write_jsonl(f"{name}.jsonl", tiny.rows(size))} for name, size in (("big", 7), ("small", 3))
    ]
    return {"data": {"tasksets": tasksets, "epochs": 2}, "rollout.prompts_per_step": 3, **more}


def test_scheduler_mixes_task_sets_by_size_and_resumes():
    scheduler, batches = TasksetScheduler({}, two_tasksets()), []
    expected = [0] * 7 + [1] * 3
    np.random.default_rng(1).shuffle(expected)
    assert scheduler.build_orders(1) == expected
    for step in range(6):
        if step == 2:
            state = scheduler.state_dict()
        batches.append(asyncio.run(scheduler.read_async()))
    with pytest.raises(StopAsyncIteration):
        asyncio.run(scheduler.read_async())
    drawn = [problem for batch in batches for problem in batch]
    assert len({(problem.taskset, problem.index) for problem in drawn}) == 10 and [
        problem.draw for problem in drawn
    ] == list(range(18))
    assert max(Counter((problem.taskset, problem.index) for problem in drawn).values()) == 2
    resumed = TasksetScheduler(state, two_tasksets())
    assert list(iter(resumed.read, None)) == batches[2:]


def test_each_task_set_has_its_own_reward_and_selector(model_dir):
    tiny.write_jsonl("math.jsonl", tiny.rows(4))
    Path("words.csv").write_text("Prompt;Easy\nab;1\ncd;3\nef;2\ngh;0\n")
    Path("mine.py").write_text("def easy(Easy):\n    return [10 + int(ease) for ease in Easy]")
    Path("c.yaml").write_text(
        "data:\n  tasksets:\n  - path: math.jsonl\n"
        "  - {path: words.csv, reward: 'mine.py:easy', selector: offline_easy2hard, feature_keys: [Easy]}\n"
    )
    sizes = ["rollout.prompts_per_step=4", "rollout.samples_per_prompt=1", "rollout.max_new_tokens=2"]
    assert main(["train", "c.yaml", f"model.path={model_dir()}", "model.device=cpu", "out=run", *sizes]) == 0
    rollouts = tiny.read_jsonl("run/rollouts.jsonl")
    assert [line["reward"] for line in rollouts if line["taskset"] == 1] == [13, 12, 11, 10]
    assert all(line["reward"] in (0, 1) for line in rollouts if line["taskset"] == 0)
    assert sum(line["problems/words"] for line in tiny.read_jsonl("run/metrics.jsonl")) == 4


def test_curriculum_learns_from_the_running_loop_which_problems_have_signal(model_dir):
    # The features are the same for all, so only the pass rates can tell the 6 good problems from the 18 others.
    tiny.write_jsonl("data.jsonl", [{"prompt": "a", "kind": index % 4, "w": 0.4, "s": 0.6} for index in range(24)])
    Path("mine.py").write_text("def f(kind):\n    return [n % 2 if k == 0 else k % 2 for n, k in enumerate(kind)]")
    common = [
        f"model.path={model_dir()}",
        "model.device=cpu",
        "data.path=data.jsonl",
        "reward=mine.py:f",
        "train.steps=16",
    ]
    common += ["rollout.prompts_per_step=4", "rollout.samples_per_prompt=4", "rollout.max_new_tokens=1"]
    curriculum = ["data.feature_keys=w,s", "data.selector_args={rho: 0, lamb: 0}"]
    shares = {}
    for name, more in (("random", []), ("difficulty_based", curriculum)):
        assert main(["train", *common, f"out={name}", f"data.selector={name}", *more]) == 0
        shares[name] = np.mean([line["groups_with_signal"] for line in tiny.read_jsonl(f"{name}/metrics.jsonl")[8:]])
    assert shares["random"] < 0.45 and shares["difficulty_based"] > 0.8


def test_selector_without_its_feedback_is_refused():
    cfg = {"data": {"selector": "difficulty_based", "feature_keys": "w,s"}, "rollout.prompts_per_step": 1}
    with pytest.raises(InputError, match="selector_feedback"):
        mw.problem_fetcher(cfg, [{"prompt": "a", "w": 0, "s": 1}])(OnlineRLContext())


def test_small_task_set_supplies_only_its_share():
    cfg = two_tasksets(**{"data.selector": "random", "rollout.prompts_per_step": 20})
    assert Counter(problem.taskset for problem in mw.problem_fetcher(cfg).scheduler.draw(20)) == {0: 14, 1: 6}
