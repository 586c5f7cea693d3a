"""Checks the loss, the advantages, the optimizer, and the keys that apply to them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ding_llm._core.dry_run import DryRunStop, dry_run
from ding_llm.checks import facts_of, scores_replies
from ding_llm.config import Config
from ding_llm.config.applicability import RunFacts
from ding_llm.config.checks import Finding, expert_source_findings, recipe_findings, schedule_findings
from ding_llm.data.hints import HintTemplate
from ding_llm.errors import InputError
from ding_llm.middleware import advantage_estimator
from ding_llm.policies import LLMPolicy
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.learner.optimizer_choice import check_optimizer
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import build_advantage, build_loss, max_refills, preset_of

from .attempts import refusal

_NAMED = {
    "algorithm.loss": POLICY_LOSS_FN,
    "algorithm.advantage": ADVANTAGE_FN,
    "algorithm.kl_estimator": KL_FN,
    "algorithm.kl_penalty_estimator": KL_FN,
}


def algorithm_findings(cfg: Config) -> Iterator[Finding]:
    for key, registry in _NAMED.items():
        if name := cfg.value_of(key):
            yield from refusal(key, registry.get, name)
    yield from refusal("algorithm.loss_args", build_loss, cfg)
    yield from refusal("algorithm.advantage_args", build_advantage, cfg)
    if cfg.algorithm.teacher_hint:
        yield from refusal("algorithm.teacher_hint", HintTemplate, cfg.algorithm.teacher_hint)
    yield from refusal(
        "train.optimizer_args" if cfg.train.optimizer_args else "train.optimizer", check_optimizer, cfg.train
    )
    yield from schedule_findings(cfg, refills=samples(cfg) and max_refills(cfg) > 0)
    facts: list[RunFacts] = []
    yield from refusal(None, lambda: facts.append(recipe_facts(cfg)))
    for known in facts:
        yield from recipe_findings(cfg, known)
        if known.online and "expert_mask" in known.inputs:
            yield from expert_source_findings(cfg)


def recipe_facts(cfg: Config) -> RunFacts:
    """The facts of the run that `ding-llm train` would make. It raises `DryRunStop` rather than run the user's code."""
    with dry_run():
        needs_rewards = _needs_rewards(cfg)
        rewarded = is_online(cfg) and scores_replies(cfg, needs_rewards)
        facts = facts_of(unloaded_policy(cfg), needs_rewards, rewarded)
        selectors = [entry.selector or cfg.data.selector for entry in cfg.data.tasksets] or [cfg.data.selector]
        return replace(facts, adaptive_selector=samples(cfg) and "difficulty_based" in selectors)


def unloaded_policy(cfg: Config) -> LLMPolicy:
    """A policy that is only asked what it reads, and so needs no GPU, no Ray and not the length of the data."""
    changes = {"model.device": "cpu", "distributed.learners": 1, "train.steps": cfg.train.steps or 1}
    return LLMPolicy(cfg.replace(changes))


def is_online(cfg: Config) -> bool:
    return preset_of(cfg).data == "problems"


def samples(cfg: Config) -> bool:
    """Whether the run samples the replies that it trains on."""
    return is_online(cfg) and not cfg.data.rollouts_path


def is_rewarded(cfg: Config) -> bool:
    """Whether the run is known to score the replies that it trains on."""
    with suppress(InputError, DryRunStop):
        return is_online(cfg) and scores_replies(cfg, _needs_rewards(cfg))
    return False


def _needs_rewards(cfg: Config) -> bool:
    return is_online(cfg) and "trajectories.reward" in advantage_estimator(cfg).reads
