"""Reports the settings that a recipe would ignore, lacks, or cannot keep up with."""

from operator import attrgetter
from weakref import WeakSet

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.policies import LLMPolicy
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.losses.base import named_inputs
from ding_llm.policies.presets import max_refills, overlong_buffer_tokens, preset_of

checked: WeakSet[LLMPolicy] = WeakSet()
"""The policies whose settings have passed."""


def check_settings(
    cfg: Config, policy: LLMPolicy, needs_rewards: bool, rewarded: bool, plays: bool = False, evaluates: bool = False
) -> None:
    """`plays` and `evaluates`: a script has passed an environment or held-out problems that the config lacks."""
    name, kind, inputs = cfg.algorithm.name, preset_of(cfg).data, policy.inputs
    online, stored = kind == "problems", bool(cfg.data.rollouts_path)
    samples, mixes = online and not stored, online and "expert_mask" in inputs
    shapes, evaluates = needs_rewards and rewarded, evaluates or cfg.evaluates
    entries = [cfg, *cfg.data.tasksets, *cfg.eval.sets]
    plays = plays or bool(cfg.data.workflow_key) or any(each.workflow_settings() for each in entries)
    modes = {getattr(policy.loss, "loss_agg_mode", None), *map(str, cfg.algorithm.loss_args.values())}
    roles = cfg.distributed
    uses_ray = bool(roles.collectors or roles.evaluator or roles.learners > 1)
    # Without these, the run would not be the one that was asked for.
    essential = {
        "data.rollouts_path buffer.operators": online,
        "data.tasksets data.selector data.feature_keys data.selector_args buffer.max_staleness": samples,
        "data.path data.pipeline": not stored,
        "env tools workflow data.workflow_key": samples or (online and evaluates),
        "workflows": bool(cfg.data.workflow_key),
        "eval.sets": online,
        "distributed.collectors distributed.max_staleness": samples,
        "distributed.evaluator": online and evaluates,
        "eval.seeds": online and plays and not (cfg.eval.path or cfg.eval.split),
        "algorithm.implicit_kl_coef algorithm.overlong_buffer_tokens": shapes,
        "algorithm.max_refills": needs_rewards and samples,
        "algorithm.teacher_path": "teacher_logprobs" in inputs,
        "data.expert_path": mixes,
        "buffer.replay": online and cfg.buffer.replay.enable,
    }
    # These may be left over from a config that several algorithms share.
    incidental = {
        "reward buffer train.groups_per_batch": online,
        "reward_workers reward_timeout_s": rewarded or (online and evaluates),
        "data.seeds": plays and not cfg.data.path,
        "rollout": online,
        "rollout.max_turns rollout.max_episode_tokens rollout.episode_timeout_s rollout.step_timeout_s": plays,
        "rollout.env_steps_per_collect": False,
        "rollout.samples_per_prompt": not stored,
        "rollout.on_truncation": rewarded or not online,
        "train.batches_per_step": online and bool(cfg.buffer.replay.enable or cfg.train.groups_per_batch),
        "train.rows_per_batch": not online,
        "data.max_tokens data.train_on": not online or mixes,
        "data.chosen_key data.rejected_key": kind == "pairs",
        "algorithm.expert_data_ratio": mixes,
        "algorithm.overlong_penalty": shapes and overlong_buffer_tokens(cfg) > 0,
        "algorithm.normalizer": "seq-mean-token-sum-norm" in modes,
        "algorithm.kl_estimator": cfg.algorithm.kl_coef > 0,
        "algorithm.kl_penalty_estimator": cfg.algorithm.kl_penalty_coef > 0,
        "algorithm.importance_correction": online,
        "algorithm.importance_cap": online and cfg.algorithm.importance_correction is not False,
        "distributed.gpus_per_collector distributed.max_restarts": bool(roles.collectors or roles.evaluator),
        "distributed.address distributed.gpus_per_learner distributed.timeout_s": uses_ray,
        "vllm": online and cfg.rollout.engine != "torch",
        "critic": "values" in inputs,
        "buffer.lease_seconds buffer.wait_for_rewards": cfg.buffer.storage_type == "sql",
        "buffer.max_retry_times buffer.max_retry_interval": cfg.buffer.storage_type == "sql",
        "buffer.capacity_groups": cfg.buffer.storage_type == "queue",
        "eval": evaluates,
        "eval.samples_per_prompt eval.greedy": online or not evaluates,
        "wandb": cfg.wandb.enable,
    }
    context = f"algorithm.name={name}{' on stored rollouts' * stored}"
    for key in _set_but_unused(cfg, essential):
        fix = "Set buffer.replay.enable=true." if online and key == "buffer.replay" else "Unset it, or change that."
        raise InputError(f"{key} has no effect on {context}. {fix}")
    if unused := _set_but_unused(cfg, incidental):
        logger.warning("The settings of %s have no effect on this run of %s.", ", ".join(unused), context)

    loss_inputs = set(named_inputs(policy.loss))
    if not online and "advantages" in loss_inputs:
        raise InputError(f"{name} has no advantages, which algorithm.loss={cfg.algorithm.loss} needs. Choose another.")
    filters = (cfg.algorithm.advantage or preset_of(cfg).advantage) == "raft" or cfg.buffer.operators
    if online and not filters and not loss_inputs & {"advantages", "returns", "reward", "teacher_logprobs"}:
        logger.warning("The loss reads neither advantages nor rewards, so it treats good and bad replies alike.")
    if samples and max_refills(cfg) and cfg.rollout.samples_per_prompt < 2:
        raise InputError("Refills keep only groups with unequal rewards. Raise rollout.samples_per_prompt above 1.")
    if "teacher_logprobs" in inputs and cfg.algorithm.teacher_path is None:
        raise InputError(f"algorithm.name={name} needs a teacher. Set algorithm.teacher_path to a Hub id or a folder.")
    if (loss := cfg.algorithm.loss) in POLICY_LOSS_FN and (loss == "dpo") != (kind == "pairs"):
        raise InputError(f"The loss dpo needs pairs, and pairs need it, so algorithm.loss={loss} does not fit {name}.")
    collected = cfg.rollout.prompts_per_step
    collected += (collected - 1) * bool(samples and max_refills(cfg))
    bounded = cfg.buffer.replay.enable or cfg.buffer.max_staleness is not None
    trained = (cfg.train.groups_per_batch or collected) * cfg.train.batches_per_step
    if online and trained < collected and not bounded:
        raise InputError(
            f"Each step may collect {collected} groups and train on {trained}, so data would pile up and go stale. "
            "Raise train.groups_per_batch or train.batches_per_step."
        )
    checked.add(policy)


def check_evaluation(cfg: Config, run: Config) -> None:
    """For an evaluation by itself. What is still as in `run`, the config that trained the model, is not questioned."""
    online, settings = preset_of(cfg).data == "problems", cfg.eval
    has_rows = bool(settings.path or settings.split)
    plays = bool(cfg.env) or any(each.env or not each.path for each in settings.sets)
    for key in _set_but_unused(cfg, {"reward env tools workflow data.workflow_key eval.sets eval.seeds": online}, run):
        raise InputError(
            f"{key} has no effect on algorithm.name={cfg.algorithm.name}, which is evaluated by its loss. "
            "Unset it, or set algorithm.name=grpo to score sampled replies."
        )
    if settings.seeds and (has_rows or not plays):
        raise InputError(
            "eval.seeds has no effect: it needs an env, and neither eval.path nor eval.split. Unset it, or change that."
        )
    incidental = {
        "data.path": not cfg.evaluates or bool(settings.split and not settings.path),
        "data.split data.tasksets": not cfg.evaluates,
        "data.seeds data.rollouts_path eval.every eval.stop_value": False,
        "rollout reward_workers reward_timeout_s eval.samples_per_prompt eval.greedy eval.pass_threshold": online,
        "rollout.samples_per_prompt": not online,
    }
    if unused := _set_but_unused(cfg, incidental, run):
        logger.warning("The settings of %s have no effect on this evaluation, which follows eval.*.", ", ".join(unused))


def _set_but_unused(cfg: Config, uses: dict[str, bool], *accepted: Config) -> list[str]:
    unused = [key for keys, used in uses.items() if not used for key in keys.split()]
    return [key for key in unused if attrgetter(key)(cfg) not in map(attrgetter(key), [Config(), *accepted])]
