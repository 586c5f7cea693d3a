"""The table of when each key applies."""

from ding_llm.config import Config, load_config
from ding_llm.config.applicability import (
    RunFacts,
    evaluation_rules,
    keys_without_effect,
    set_without_effect,
    training_rules,
)
from ding_llm.config.schema import all_keys, covers

GRPO = RunFacts("problems", needs_rewards=True, rewarded=True)


def test_every_rule_names_keys_that_exist():
    for rule in [*training_rules(Config(), GRPO), *evaluation_rules(Config(), online=True)]:
        for prefix in rule.keys:
            assert any(covers([prefix], key) for key in all_keys()), prefix
        assert all(switch in all_keys() and covers(rule.keys, switch) for switch in rule.switches)


def test_the_key_that_turns_a_section_on_applies_while_the_rest_do_not():
    idle = keys_without_effect(training_rules(Config(), GRPO))
    assert {"eval.every", "wandb.project", "buffer.replay.priority_fn"} <= idle
    assert not idle & {"eval.path", "wandb.enable", "buffer.replay.enable"}
    assert "buffer.replay.enable" in keys_without_effect(training_rules(Config(), RunFacts("examples")))


def test_a_section_is_reported_in_place_of_its_keys():
    cfg = load_config({"rollout.max_turns": 3, "rollout.on_truncation": "zero"})
    assert list(set_without_effect(cfg, training_rules(cfg, RunFacts("examples")), "warn")) == ["rollout"]
    assert list(set_without_effect(cfg, training_rules(cfg, GRPO), "warn")) == ["rollout.max_turns"]
    assert not set_without_effect(cfg, training_rules(cfg, GRPO), "warn", accepted=[cfg])
