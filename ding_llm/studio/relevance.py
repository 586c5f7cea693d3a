"""Which keys apply to a config. The form hides the others."""

from typing import Any

from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.policies import LLMPolicy
from ding_llm.policies.advantages import ADVANTAGE_FN
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses import POLICY_LOSS_FN
from ding_llm.policies.presets import PRESETS, corrects_importance

from .config_fields import covers, settings


def data_kind(algorithm: Any) -> str:
    """`problems`, `examples` or `pairs`."""
    return PRESETS.get(algorithm, PRESETS["grpo"]).data


def names_own_code(cfg: Config) -> bool:
    """The studio never runs the user's code, so it cannot tell what such an algorithm needs."""
    own = cfg.algorithm
    named = (own.loss, POLICY_LOSS_FN), (own.advantage, ADVANTAGE_FN), (own.kl_estimator, KL_FN)
    return any(name and name not in known for name, known in (*named, (own.kl_penalty_estimator, KL_FN)))


def idle_policy(cfg: Config) -> LLMPolicy:
    """A policy that is only asked what it reads. The run may be meant for another machine than this."""
    cfg = cfg.model_copy(deep=True)
    cfg.model.device, cfg.distributed.learners, cfg.train.steps = "cpu", 1, 1
    return LLMPolicy(cfg)


def hidden_keys(cfg: Config) -> set[str]:
    kind, roles, algorithm, buffer = data_kind(cfg.algorithm.name), cfg.distributed, cfg.algorithm, cfg.buffer
    online = kind == "problems"
    stored = online and bool(cfg.data.rollouts_path)
    samples = online and not stored
    entries = [cfg, *cfg.data.tasksets, *cfg.eval.sets]
    plays = online and (bool(cfg.data.workflow_key) or any(each.env or each.tools or each.workflow for each in entries))
    has_eval_rows = bool(cfg.eval.path or cfg.eval.split)
    evaluates = has_eval_rows or bool(online and cfg.eval.sets) or bool(plays and cfg.eval.seeds)
    has_samplers = bool((samples and roles.collectors) or (online and evaluates and roles.evaluator))
    try:
        inputs = {"expert_mask", "teacher_logprobs", "values"} if names_own_code(cfg) else idle_policy(cfg).inputs
    except InputError:  # The checks report it. Until it is fixed, nothing that the algorithm may need is left out.
        inputs = {"expert_mask", "teacher_logprobs", "values"}
    mixes = online and "expert_mask" in inputs
    applies = {
        "reward reward_workers reward_timeout_s max_failed_steps rollout buffer train.groups_per_batch": online,
        "train.batches_per_step data.rollouts_path eval.sets eval.samples_per_prompt eval.greedy": online,
        "algorithm.advantage algorithm.advantage_args algorithm.importance_correction eval.pass_threshold": online,
        "algorithm.implicit_kl_coef algorithm.overlong_buffer_tokens algorithm.overlong_penalty": online,
        "train.rows_per_batch": not online,
        "data.chosen_key data.rejected_key": kind == "pairs",
        "data.max_tokens data.train_on": not online or mixes,
        "data.expert_path algorithm.expert_data_ratio": mixes,
        "algorithm.teacher_path": "teacher_logprobs" in inputs,
        "critic": "values" in inputs,
        "data.tasksets data.selector data.feature_keys data.selector_args buffer.max_staleness": samples,
        "distributed.collectors distributed.max_staleness algorithm.max_refills": samples,
        "data.path data.pipeline": not stored,
        "data.split": "://" not in (cfg.data.path or ""),
        "env tools workflow data.workflow_key": samples or (online and evaluates),
        "workflows": online and bool(cfg.data.workflow_key),
        "env_args workflow_args rollout.max_turns rollout.max_episode_tokens rollout.episode_timeout_s": plays,
        "rollout.step_timeout_s": plays,
        "data.seeds": plays and not cfg.data.path,
        "eval.seeds": plays and not has_eval_rows,
        "eval.subset eval.every eval.max_problems eval.samples_per_prompt eval.greedy": evaluates,
        "eval.pass_threshold eval.stop_value": evaluates,
        "distributed.evaluator": online and evaluates,
        "distributed.gpus_per_collector distributed.max_restarts": has_samplers,
        "distributed.address distributed.gpus_per_learner distributed.timeout_s": has_samplers or roles.learners > 1,
        "vllm": online and cfg.rollout.engine != "torch",
        "algorithm.kl_estimator": algorithm.kl_coef > 0,
        "algorithm.kl_penalty_estimator": algorithm.kl_penalty_coef > 0,
        "algorithm.importance_cap": online and corrects_importance(cfg),
        "lora.alpha lora.target_modules": cfg.lora.rank is not None,
        "buffer.lease_seconds buffer.wait_for_rewards": buffer.storage_type == "sql",
        "buffer.max_retry_times buffer.max_retry_interval": buffer.storage_type == "sql",
        "buffer.capacity_groups": buffer.storage_type == "queue",
        "buffer.replay.priority_fn buffer.replay.priority_fn_args": buffer.replay.enable,
        "buffer.replay.reuse_cooldown_time": buffer.replay.enable,
        "wandb.project wandb.entity wandb.name wandb.mode wandb.replies_every": cfg.wandb.enable,
    }
    unused = " ".join(keys for keys, used in applies.items() if not used)
    return {key for key in settings() if covers(unused, key)}
