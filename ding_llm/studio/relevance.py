"""Asks the table of `config/applicability.py` which keys apply to a draft. The form hides the others."""

from dataclasses import replace
from typing import Any

from ding_llm.checks import facts_of, scores_replies
from ding_llm.config import Config
from ding_llm.config.applicability import DataKind, RunFacts, keys_without_effect, training_rules
from ding_llm.errors import InputError
from ding_llm.middleware import advantage_estimator
from ding_llm.policies import LLMPolicy
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS


def data_kind(algorithm: Any) -> DataKind:
    """What an algorithm trains on. For a name that is no preset's, problems."""
    return PRESETS.get(algorithm, PRESETS["grpo"]).data


def names_own_code(cfg: Config) -> bool:
    """Whether a part of the algorithm is the user's. The studio never runs that, so it cannot tell what it needs."""
    algorithm = cfg.algorithm
    parts = [
        (algorithm.loss, POLICY_LOSS_FN),
        (algorithm.advantage, ADVANTAGE_FN),
        (algorithm.kl_estimator, KL_FN),
        (algorithm.kl_penalty_estimator, KL_FN),
    ]
    return any(name and name not in builtins for name, builtins in parts)


def recipe_facts(cfg: Config) -> RunFacts:
    """The facts of the run that `ding-llm train` would make, for a config that names none of the user's code."""
    online = data_kind(cfg.algorithm.name) == "problems"
    needs_rewards = online and "trajectories.reward" in advantage_estimator(cfg).reads
    # This policy is only asked what it reads. The run may be meant for another machine.
    policy = LLMPolicy(cfg.replace({"model.device": "cpu", "distributed.learners": 1, "train.steps": 1}))
    return facts_of(policy, needs_rewards, rewarded=online and scores_replies(cfg, needs_rewards))


def hidden_keys(cfg: Config) -> set[str]:
    try:
        facts = _widest_facts(cfg) if names_own_code(cfg) else recipe_facts(cfg)
    except InputError:  # The checks report it.
        facts = _widest_facts(cfg)
    # The file may be for a script, which can collect with StepCollector.
    return keys_without_effect(training_rules(cfg, replace(facts, step_collector=True)))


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
