"""mean@k and pass@k, several sets, the best checkpoint, and `ding-llm eval`."""

import itertools
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
from agents import Countdown
from scipy import stats

from ding_llm import middleware as mw
from ding_llm.cli import main
from ding_llm.framework import OnlineRLContext, task
from ding_llm.intervals import pass_at, summarise
from ding_llm.policies import LLMPolicy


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


@pytest.fixture
def settings(model_dir):
    tiny.write_jsonl("sums.jsonl", tiny.rows(12))
    Path("mine.py").write_text(
        "from agents import Countdown\n"
        "def has_a(completions):\n    return [float('a' in each) for each in completions]\n"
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
