"""Asks the table of `config/applicability.py` which keys apply to a draft. The form hides the others."""

from contextlib import suppress
from dataclasses import replace

from ding_llm._core.dry_run import DryRunStop
from ding_llm.config import Config
from ding_llm.config.applicability import DataKind, RunFacts, keys_without_effect, training_rules
from ding_llm.errors import InputError
from ding_llm.policies.presets import PRESETS
from ding_llm.preflight import recipe_facts, stand_in_configs


def data_kind(algorithm: str) -> DataKind:
    """What an algorithm trains on. For a name that is no preset's, problems."""
    return PRESETS.get(algorithm, PRESETS["grpo"]).data


def hidden_keys(cfg: Config) -> set[str]:
    """The keys that have no effect, whatever the user's own code reads."""
    # The file may be for a script, which can collect with StepCollector.
    all_facts = [replace(_facts(variant), step_collector=True) for variant in stand_in_configs(cfg)]
    return set.intersection(*(keys_without_effect(training_rules(cfg, facts)) for facts in all_facts))


def _facts(cfg: Config) -> RunFacts:
    """Those of the run. If it is refused, which the checks report, those of its loss and advantage function alone."""
    with suppress(InputError, DryRunStop):
        return recipe_facts(cfg)
    names = cfg.algorithm.model_dump(include={"name", "loss", "advantage"})
    with suppress(InputError, DryRunStop):
        facts = recipe_facts(Config.model_validate({"algorithm": names, "reward": cfg.reward}))
        return replace(
            facts,
            uses_normalizer=facts.uses_normalizer or cfg.algorithm.normalizer is not None,
            overlong_buffer_tokens=cfg.algorithm.overlong_buffer_tokens or facts.overlong_buffer_tokens,
        )
    return _widest_facts(cfg)


def _widest_facts(cfg: Config) -> RunFacts:
    """For an algorithm whose needs are unknown, so that no key which it may read is hidden."""
    data = data_kind(cfg.algorithm.name)
    online = data == "problems"
    return RunFacts(
        data,
        inputs={"expert_mask", "teacher_logprobs", "values"},
        uses_normalizer=True,
        overlong_buffer_tokens=1,
        needs_rewards=online,
        rewarded=online,
    )
