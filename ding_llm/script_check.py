"""Gives a script's own chain the checks that `ding-llm train` makes of a config."""

from collections.abc import Sequence
from typing import Any

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.framework.chain import Declared, flatten
from ding_llm.policies import LLMPolicy
from ding_llm.policies.presets import max_refills, overlong_buffer_tokens, preset_of
from ding_llm.settings_check import check_settings, checked


def check_script(policy: LLMPolicy, chain: Sequence[Any]) -> None:
    """Refuses settings that no step of the chain would follow. A step of the user's might, so it then warns."""
    if policy in checked:
        return
    steps, cfg = _with_members(chain), policy.cfg
    kinds = {kind.__name__ for step in steps for kind in type(step).__mro__}
    online = preset_of(cfg).data == "problems"
    if not kinds & ({"rollout_collector", "rollout_replayer"} if online else {"offline_data_fetcher"}):
        return
    fields = {field for step in steps if isinstance(step, Declared) for field in step.reads}
    needs_rewards = "trajectories.reward" in fields or "advantage_estimator" not in kinds
    plays = any(getattr(step, "plays_episodes", False) for step in steps)
    evaluates = bool(kinds & {"interaction_evaluator", "offline_evaluator"})
    try:
        if online:
            _check_steps(cfg, kinds)
        check_settings(cfg, policy, online and needs_rewards, "reward_mapper" in kinds, plays, evaluates)
    except InputError as error:
        if all(type(step).__module__.startswith("ding_llm.") for step in steps):
            raise
        logger.warning("Unless a step of your own sees to it: %s", error)
    checked.add(policy)
    unserved = {
        "eval.* (interaction_evaluator or offline_evaluator)": cfg.evaluates and not evaluates,
        "checkpoint.every (CkptSaver)": cfg.checkpoint.every and "CkptSaver" not in kinds,
        "wandb.enable (wandb_logger)": cfg.wandb.enable and "wandb_logger" not in kinds,
    }
    if names := [name for name, is_unserved in unserved.items() if is_unserved]:
        logger.warning("The chain has no middleware for %s.", ", ".join(names))


def _check_steps(cfg: Config, kinds: set[str]) -> None:
    """Each of these settings changes what is trained on, but only through one middleware."""
    algorithm, buffer = cfg.algorithm, cfg.buffer
    selectors = {cfg.data.selector, *(taskset.selector for taskset in cfg.data.tasksets)}
    needs = [
        (max_refills(cfg), "group_refiller", "Refills", "set algorithm.max_refills=0"),
        (overlong_buffer_tokens(cfg), "reward_mapper", "Overlong penalties", "set algorithm.overlong_buffer_tokens=0"),
        (algorithm.implicit_kl_coef, "reward_mapper", "Implicit KL terms", "unset algorithm.implicit_kl_coef"),
        (cfg.reward, "reward_mapper", "Rewards", "unset reward"),
        (buffer.operators, "experience_operators", "Operators", "unset buffer.operators"),
        (buffer.input_save_path, "experience_operators", "Saved inputs", "unset buffer.input_save_path"),
        (cfg.data.rollouts_path, "rollout_replayer", "Stored rollouts", "unset data.rollouts_path"),
        (cfg.data.expert_path, "expert_mixer", "Expert rows", "unset data.expert_path"),
        ("difficulty_based" in selectors, "selector_feedback", "Estimates of difficulty", "change data.selector"),
        (cfg.train.batches_per_step > 1, "OffPolicyLearner", "Several batches a step", "unset train.batches_per_step"),
    ]
    for is_set, step, what, otherwise in needs:
        if is_set and step not in kinds:
            raise InputError(f"{what} need the middleware {step}, which this chain lacks. Use it, or {otherwise}.")


def _with_members(chain: Sequence[Any]) -> list[Any]:
    return [member for step in flatten(chain) for member in (step, *_with_members(getattr(step, "_inner", ())))]
