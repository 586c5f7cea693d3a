"""Sampling controls hold in collectors, on the learner's ranks and in the evaluator's process."""

from pathlib import Path

import pytest
import tiny

from ding_llm import recipes

pytestmark = pytest.mark.ray


def test_each_role_follows_its_sampling_keys(make_cfg):
    Path("mine.py").write_text("def count(completions, **kwargs):\n    return [c.count('a') for c in completions]\n")
    data = f"data.path={tiny.write_jsonl('data.jsonl', tiny.rows(4))}", "eval.path=data.jsonl", "reward=mine.py:count"
    roles = "distributed.collectors=1", "distributed.learners=2", "distributed.evaluator=true"
    sampling = "rollout.top_p=0.9", "rollout.top_k=20", "rollout.stop=['b', '1']", "eval.temperature=0"
    recipes.train(make_cfg(*data, *roles, *sampling, "algorithm.kl_coef=0.1", "train.tokens_per_microbatch=20"))
    metrics, rollouts, evals = (tiny.read_jsonl(f"run/{name}.jsonl") for name in ("metrics", "rollouts", "evals"))
    assert len(metrics) == 2 and max(step["logprob_gap"] for step in metrics) < 1e-5
    assert all(row["kept"] for row in rollouts)
    assert any(row["completion"].endswith(("b", "1")) for row in rollouts)
    assert not any({"b", "1"} & set(row["completion"][:-1]) for row in rollouts)
    assert [result["reward"] for result in evals] == [result["greedy_reward"] for result in evals]
