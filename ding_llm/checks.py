"""Applies the checks of `config/checks.py` to a policy and its chain, and checks their data before the weights load."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ding_llm._core.log import logger
from ding_llm.buffer.curriculum.scheduler import Taskset
from ding_llm.buffer.stores.store import Store
from ding_llm.config import Config
from ding_llm.config.applicability import RunFacts
from ding_llm.config.checks import chain_findings, chain_warnings, enforce, training_findings
from ding_llm.data.hints import HintTemplate
from ding_llm.errors import InputError
from ding_llm.framework.chain import Declared, walk
from ding_llm.framework.halves import Step
from ding_llm.policies import LLMPolicy
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.losses.base import named_inputs
from ding_llm.policies.presets import max_refills, overlong_buffer_tokens, preset_of
from ding_llm.rewards import Scorer
from ding_llm.rollout import Workflows

_checked: WeakSet[LLMPolicy] = WeakSet()


def facts_of(policy: LLMPolicy, needs_rewards: bool, rewarded: bool) -> RunFacts:
    """What the config's checks need to know of a policy. Nothing of it is loaded."""
    cfg = policy.cfg
    preset = preset_of(cfg)
    online = preset.data == "problems"
    aggregations = {getattr(policy.loss, "loss_agg_mode", None), *map(str, cfg.algorithm.loss_args.values())}
    return RunFacts(
        data=preset.data,
        inputs=policy.inputs,
        loss_inputs=set(named_inputs(policy.loss)),
        builtin_loss=cfg.algorithm.loss if cfg.algorithm.loss in POLICY_LOSS_FN else None,
        advantage=cfg.algorithm.advantage or preset.advantage,
        uses_normalizer="seq-mean-token-sum-norm" in aggregations,
        max_refills=max_refills(cfg),
        overlong_buffer_tokens=overlong_buffer_tokens(cfg) if online else 0,
        needs_rewards=online and needs_rewards,
        rewarded=rewarded,
    )


def scores_replies(cfg: Config, needs_rewards: bool) -> bool:
    """Whether the online recipe has a reward step. Stored rollouts are scored again only by a reward that is named."""
    if cfg.reward or any(taskset.reward for taskset in cfg.data.tasksets):
        return True
    return needs_rewards and not cfg.data.rollouts_path


def check_problems(cfg: Config, tasksets: Sequence[Taskset], rewarded: bool) -> None:
    """Refuse problems that their workflow could not play, or their reward could not score."""
    scorer, workflows = Scorer(cfg), Workflows(cfg)
    for taskset in tasksets:
        unrewarded = workflows.check(taskset.dataset)
        if rewarded:
            scorer.check(taskset.dataset, unrewarded)
    if cfg.algorithm.teacher_hint:
        HintTemplate(cfg.algorithm.teacher_hint).check([problem for taskset in tasksets for problem in taskset.dataset])


def check_store_is_new(cfg: Config, store: Store) -> None:
    """Refuse a database that holds the groups of another run."""
    resumes = cfg.resume and Path(cfg.out, "checkpoints").expanduser().exists()
    if cfg.buffer.path and not resumes and store.count(min_version=1):
        raise InputError(
            f"{store.name} holds groups of an earlier run, whose versions would pass for this one's. "
            "Choose another buffer.name, or train on them through data.rollouts_path."
        )


def mark_checked(policy: LLMPolicy) -> None:
    """Note that a policy's settings have passed, so that `check_script` does not repeat the warnings."""
    _checked.add(policy)


def check_script(policy: LLMPolicy, chain: Sequence[Step]) -> None:
    """Refuse settings that no step of a script's chain would follow. With a step of the user's, which might, warn."""
    if policy in _checked:
        return
    cfg = policy.cfg
    steps = walk(chain)
    # By name, as the middleware import this module.
    middleware = {cls.__name__ for step in steps for cls in type(step).__mro__}
    online = preset_of(cfg).data == "problems"
    data_sources = {"rollout_collector", "rollout_replayer"} if online else {"offline_data_fetcher"}
    if not middleware & data_sources:  # The script makes its own batches.
        return
    facts = _facts_of_chain(policy, steps, middleware)
    try:
        enforce(chain_findings(cfg, facts, middleware))
        enforce(training_findings(cfg, facts))
    except InputError as error:
        if all(type(step).__module__.startswith("ding_llm.") for step in steps):
            raise
        logger.warning("Unless a step of your own sees to it: %s", error)
    mark_checked(policy)
    enforce(chain_warnings(cfg, facts, middleware))


def _facts_of_chain(policy: LLMPolicy, steps: Sequence[Any], middleware: set[str]) -> RunFacts:
    reads = {field for step in steps if isinstance(step, Declared) for field in step.reads}
    needs_rewards = "trajectories.reward" in reads or "advantage_estimator" not in middleware
    return replace(
        facts_of(policy, needs_rewards, rewarded="reward_mapper" in middleware),
        given_workflow=any(getattr(step, "plays_episodes", False) for step in steps),
        given_evaluator=bool(middleware & {"interaction_evaluator", "offline_evaluator"}),
        step_collector="StepCollector" in middleware,
    )
