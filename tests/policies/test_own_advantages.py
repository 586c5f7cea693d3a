"""A user's advantage function on padded batches, and the parts of a weighted reward."""

from pathlib import Path

import pytest
import tiny
import torch

from ding_llm import InputError, recipes
from ding_llm.data import Experience, collate
from ding_llm.data.batch import reward_parts_of
from ding_llm.policies import LLMPolicy
from ding_llm.policies.advantages import TokenAdvantageFn

PLUGIN = """
from ding_llm.policies.advantages import TokenAdvantageFn

def one(completions):
    return [1.0] * len(completions)

def place(completions):
    return list(range(len(completions)))

class ByPart(TokenAdvantageFn):
    def __init__(self, part):
        self.part = part

    def compute(self, reward_parts, reward, not_in_any_batch=None):
        part = reward_parts[self.part]
        return {"advantages": part[:, None]}, {"part": part.mean(), "sum": reward.mean()}
"""


@pytest.mark.parametrize("store", ["queue", pytest.param("sql", marks=pytest.mark.slow)])
def test_a_class_that_the_config_names_reads_the_parts_before_their_weights(make_cfg, store):
    Path("mine.py").write_text(PLUGIN)
    settings = [
        f"data.path={tiny.write_jsonl('data.jsonl', tiny.rows(2))}",
        "reward=[{name: 'mine.py:one'}, {name: 'mine.py:place', weight: 10}]",
        "algorithm.advantage=mine.py:ByPart",
        "algorithm.advantage_args.part=place",
        f"buffer.storage_type={store}",
    ]
    recipes.train(make_cfg(*settings))
    [metrics] = tiny.read_jsonl("run/metrics.jsonl")
    assert (metrics["part"], metrics["sum"]) == (3.5, 36) and metrics["grad_norm"] > 0


def test_a_part_that_gave_no_number_is_absent_and_a_plain_reward_is_its_own_part():
    summed = Experience([1, 2], [0, 1], reward=4.0, info={"reward_parts": {"format": 2.0, "tests": None}})
    plain = Experience([1, 2], [0, 1], reward=3.0)
    assert (summed.reward_parts, plain.reward_parts) == ({"format": 2.0}, {"reward": 3.0})
    assert reward_parts_of(collate([plain])) == {"reward": 3.0}
    parts = reward_parts_of(collate([summed, plain]))
    assert {name: values.nan_to_num(-1).tolist() for name, values in parts.items()} == {
        "format": [2, -1],
        "reward": [-1, 3],
    }


def test_it_can_reshape_the_advantages_that_the_batch_has(make_cfg):
    class Doubled(TokenAdvantageFn):
        def compute(self, advantages, **unused):
            return {"advantages": 2 * advantages}, {}

    doubled, _ = tiny.gradient_of(LLMPolicy(make_cfg(), advantage_fn=Doubled()), tiny.experiences())
    plain, _ = tiny.gradient_of(LLMPolicy(make_cfg()), tiny.experiences())
    tiny.assert_close(doubled, 2 * plain)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (torch.ones(2, 2), "must return"),
        ((torch.ones(2, 2), {}), "must return"),
        (({"advantages": torch.ones(2)}, {}), r"values\[:, None\]"),
        (({"advantages": torch.ones(2, 2), "returns": torch.ones(2)}, {}), "gives returns of shape"),
    ],
)
def test_a_result_of_another_form_is_refused(result, message):
    class Mistaken(TokenAdvantageFn):
        def compute(self):
            return result

    with pytest.raises(InputError, match=message):
        Mistaken()({"action_mask": torch.ones(2, 2)})
