"""mean@k and pass@k, several sets, the best checkpoint, and `ding-llm eval`."""

import itertools
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
from playing import Countdown
from scipy import stats

from ding_llm import middleware as mw
from ding_llm._core.shipping import pack
from ding_llm.cli import main
from ding_llm.framework import OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.runs.intervals import pass_at, summarise


@pytest.mark.parametrize(("k", "right"), list(itertools.product([1, 2, 5], [0, 2, 5])))
def test_pass_at_k_is_the_share_of_subsets_with_a_right_sample(k, right):
    subsets = itertools.combinations([1] * right + [0] * (5 - right), k)
    assert pass_at(k, 5, right) == pytest.approx(fmean(map(any, subsets)))


def test_intervals_match_scipys():
    values = [0.2, 3.0, -1.0, 0.7]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert summarise([[each] for each in values], 1, 1)["mean@1"] == pytest.approx((0.725, *expected))
    for right in (0, 300, 2000):
        expected = stats.binomtest(right, 2000).proportion_ci(method="wilson")
        found = summarise([[float(at < right)] for at in range(2000)], 1, 1)["pass@1"]
        assert found == pytest.approx((right / 2000, *expected), abs=2e-5)
    assert summarise([[1.0, 0.0], []], 2, 1) == {
        "mean@2": (0.5, None, None),
        "pass@1": (0.5, None, None),
        "pass@2": (1, None, None),
    }


@pytest.mark.parametrize(("alpha", "beta"), [(0.2, 0.2), (1, 9), (30, 30)])
def test_intervals_cover_the_truth_however_much_problems_differ(alpha, beta):
    rng, hits = np.random.default_rng(0), []
    truth = {"mean@4": alpha / (alpha + beta), "pass@4": 1 - stats.beta(beta, alpha).moment(4)}
    for _ in range(400):
        found = summarise((rng.random((30, 4)) < rng.beta(alpha, beta, (30, 1))).astype(float).tolist(), 4, 1)
        hits.append([found[name].low <= value <= found[name].high for name, value in truth.items()])
    assert np.all((np.mean(hits, 0) > 0.92) & (np.mean(hits, 0) < 0.995))


def test_environment_is_played_on_seeds_that_training_never_has(make_cfg):
    cfg = make_cfg("eval.seeds=3")
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, LLMPolicy(cfg), Countdown)).run(1)
    assert task.ctx.eval_output["episode_return"] == [6] * 3
    assert min(each.problem.row["seed"] for each in task.ctx.eval_output["sampled"]) > cfg.data.seeds


def test_one_evaluation_is_one_step_and_counts_all_its_failures(make_cfg):
    def reward(completions, trainer_state):
        return [1 / (trainer_state.global_step == 0)] * len(completions)

    cfg, ctx = make_cfg("rollout.max_new_tokens=1", "max_failed_steps=2", "eval.every=1"), OnlineRLContext()
    evaluator = mw.interaction_evaluator(cfg, LLMPolicy(cfg), reward=reward, sets=dict.fromkeys("ab", tiny.rows(1)))
    for ctx.train_iter in (0, 1):
        evaluator(ctx)
    assert (ctx.eval_output["failed_rewards"], ctx.eval_output["a/failed_rewards"]) == (4, 2)
    ctx.train_iter, evaluator._scorer = 2, pack(evaluator._scorer, "It", "").open()
    with pytest.raises(ZeroDivisionError, match="kept failing for 2 steps"):
        evaluator(ctx)


def test_unscored_replies_make_no_model_the_best(make_cfg):
    def reward(completions, trainer_state):
        return [1, None, None, None] if trainer_state.global_step else [1, 1, 0, 0]

    cfg = make_cfg("rollout.max_new_tokens=1", "eval.greedy=false", "eval.every=1", "eval.stop_value=0.9")
    policy, ctx = LLMPolicy(cfg), OnlineRLContext()
    evaluator, saver = mw.interaction_evaluator(cfg, policy, tiny.rows(4), reward=reward), mw.CkptSaver(policy, "run")
    for ctx.train_iter in (0, 1):
        evaluator(ctx), saver.on_evaluation(ctx)
    assert (ctx.eval_value, ctx.eval_output["reward_floor"], saver.state_dict()["best"]) == (1, 0.25, 0.5)
    assert not task.finish


@pytest.fixture
def settings(model_dir):
    tiny.write_jsonl("sums.jsonl", tiny.rows(12))
    Path("mine.py").write_text(
        "from playing import Countdown\n"
        "def has_a(completions):\n    return [float('a' in each) for each in completions]\n"
        "def seven(completions, trainer_state):\n    return [7 / trainer_state.max_steps] * len(completions)\n"
        "def lacks_a(completions):\n    return [float('a' not in each) for each in completions]\n"
    )
    return [f"model.path={model_dir()}", "model.device=cpu", "rollout.max_new_tokens=6", "eval.samples_per_prompt=4"]


def test_command_reports_each_set(settings, capsys):
    sets = "eval.sets=[{path: sums.jsonl, reward: 'mine.py:has_a'}, {name: game, env: 'mine.py:Countdown', seeds: 2}]"
    assert main(["eval", *settings, sets, "out=run"]) == 0
    (line,), replies = tiny.read_jsonl("run/evals.jsonl"), tiny.read_jsonl("run/eval_rollouts.jsonl")
    own = [each for each in replies if each["set"] == "sums" and not each["greedy"]]
    right = np.array(["a" in each["completion"] for each in own]).reshape(12, 4)
    assert 0 < right.mean() < right.any(1).mean() and len(replies) == 70
    assert (line["sums/mean@4"], line["sums/pass@4"]) == pytest.approx((right.mean(), right.any(1).mean()))
    assert line["reward"] == pytest.approx((right.mean() + 6) / 2) and not Path("run/model").exists()
    output = capsys.readouterr().out
    assert "game: 2 problems" in output and f"{line['sums/pass@2_low']:.3f} to {line['sums/pass@2_high']:.3f}" in output


def test_reward_of_the_task_sets_is_not_added_to_an_environments(settings):
    sets = "eval.sets=[{path: sums.jsonl}, {name: game, env: 'mine.py:Countdown', seeds: 1}]"
    tasksets = "data.tasksets=[{path: sums.jsonl, reward: 'mine.py:seven'}]"
    assert main(["eval", *settings, sets, tasksets, "eval.max_problems=1", "out=run"]) == 0
    (line,) = tiny.read_jsonl("run/evals.jsonl")
    assert (line["sums/reward"], line["game/reward"]) == (7, 6)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2", "lora.alpha=8"]])
def test_dpo_run_is_evaluated_against_the_model_that_it_began_with(lora, settings, caplog):
    tiny.write_jsonl("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    dpo = ["algorithm.name=dpo", "eval.path=pairs.jsonl", settings[1]]
    assert main(["train", settings[0], *dpo, *lora, "data.path=pairs.jsonl", "train.lr=0.01", "out=run"]) == 0
    assert main(["eval", "run", "out=again"]) == 0 and "WARNING" not in caplog.text
    first, last = (each["loss"] for each in tiny.read_jsonl("run/evals.jsonl"))
    assert tiny.read_jsonl("again/evals.jsonl")[0]["loss"] == pytest.approx(last, abs=1e-5) != first
    assert main(["eval", "model.path=run/model", *dpo]) == 0 and "its own reference" in caplog.text


@pytest.mark.parametrize(
    ("more", "status", "words"),
    [
        ("algorithm.name=sft reward=numeric", 2, "set algorithm.name=grpo"),
        ("algorithm.name=sft env=mine.py:Countdown", 2, "env has no effect"),
        ("env=mine.py:Countdown eval.seeds=2", 2, "eval.seeds has no effect"),
        ("data.path=other.jsonl eval.max_problems=1", 0, "data.path have no effect"),
    ],
)
def test_command_reports_settings_that_it_would_ignore(more, status, words, settings, capsys, caplog):
    assert main(["eval", *settings, "eval.path=sums.jsonl", *more.split()]) == status
    assert words in capsys.readouterr().err + caplog.text


def test_command_tells_a_model_from_its_run(capsys):
    Path("run/model").mkdir(parents=True)
    Path("run/config.yaml").touch()
    assert main(["eval", "run/model"]) == 2 and "ding-llm eval run model.path=run/model" in capsys.readouterr().err


def test_best_checkpoint_is_kept_and_scores_the_same_again(settings):
    # Training works against the evaluation, so the last model is not the best.
    sets = "eval.sets=[{path: sums.jsonl, reward: 'mine.py:lacks_a'}]"
    training = ["data.path=sums.jsonl", "reward=mine.py:has_a", "train.steps=6", "train.lr=0.01", "eval.every=2"]
    assert main(["train", *settings, *training, sets, "out=run"]) == 0
    scores = [each["reward"] for each in tiny.read_jsonl("run/evals.jsonl")]
    assert main(["eval", "run", "out=last"]) == 0
    assert main(["eval", "run/config.yaml", "model.path=run/checkpoints/eval"]) == 0
    last, best = (
        tiny.read_jsonl(each / "evals.jsonl")[0]["reward"] for each in (Path("last"), *Path("runs").iterdir())
    )
    assert last == scores[-1] < best == max(scores) and len(scores) == 4


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (["data.path=sums.jsonl"], "Evaluation: 12 problems"),
        (["env=mine.py:Countdown", "eval.max_problems=5"], "Evaluation: 5 problems"),
        (["eval.path=sums.jsonl", "algorithm.name=sft", "data.answer_key=prompt"], "loss"),
    ],
)
def test_command_takes_the_training_data_if_there_is_no_other(more, words, settings, capsys):
    assert main(["eval", *settings, *more]) == 0 and words in capsys.readouterr().out
