"""The table of when each config key applies.

Training, scripts and the doctor report a key that is set and does not apply. The studio hides it.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from .schema import OPTIMIZERS, Config, all_keys, covers

DataKind = Literal["problems", "examples", "pairs"]
IfSet = Literal["refuse", "warn", "allow"]
_WORKFLOW_KEYS = ("env", "tools", "agent", "agent_command", "workflow", "data.workflow_key")


@dataclass(frozen=True)
class RunFacts:
    """What the rules need to know beside the config: of the preset, the loss and the chain."""

    data: DataKind
    inputs: Collection[str] = ()
    """The fields of a batch that the loss and the policy's advantage function read."""
    loss_inputs: Collection[str] = ()
    """Those that the loss names as its parameters."""
    builtin_loss: str | None = None
    """`algorithm.loss`, if that names a built-in."""
    advantage: str | None = None
    """The name of the advantage function."""
    uses_normalizer: bool = False
    """The loss aggregates by `seq-mean-token-sum-norm`."""
    max_refills: int = 0
    overlong_buffer_tokens: int = 0
    needs_rewards: bool = False
    """The advantages are computed from rewards. Those of distillation are not."""
    rewarded: bool = False
    """The chain scores the replies that it trains on."""
    adaptive_selector: bool = False
    """A selector chooses problems by their rewards."""
    given_workflow: bool = False
    """A script has passed an environment, tools, an agent or a workflow to its collector."""
    given_evaluator: bool = False
    """A script has an evaluator, which may have held-out problems that the config lacks."""
    step_collector: bool = False
    """The chain collects with `StepCollector`."""

    @property
    def online(self) -> bool:
        return self.data == "problems"


@dataclass(frozen=True)
class Rule:
    keys: tuple[str, ...]
    """Dotted keys, or whole sections."""
    applies: bool
    if_set: IfSet
    """What becomes of a key that differs from its default, where the rule does not apply."""
    switches: tuple[str, ...] = ()
    """Keys within those sections that make the rule apply, and that the studio therefore still offers."""
    advice: str = "Unset it, or change that."


def _refuse(*keys: str, unless: object, switches: tuple[str, ...] = (), advice: str = Rule.advice) -> Rule:
    """For keys without whose effect the run would not be the one that was asked for."""
    return Rule(keys, bool(unless), "refuse", switches, advice)


def _warn(*keys: str, unless: object, switches: tuple[str, ...] = ()) -> Rule:
    """For keys that may be left over from a config that several algorithms share."""
    return Rule(keys, bool(unless), "warn", switches)


def _hide(*keys: str, unless: object) -> Rule:
    """For keys that do no harm, or that the part which reads them refuses in its own words."""
    return Rule(keys, bool(unless), "allow")


def training_rules(cfg: Config, facts: RunFacts) -> list[Rule]:
    """When each key applies to a training run. One that no rule names always does."""
    algorithm, buffer, roles = cfg.algorithm, cfg.buffer, cfg.distributed
    online = facts.online
    stored = online and bool(cfg.data.rollouts_path)
    samples = online and not stored
    mixes = online and "expert_mask" in facts.inputs
    shapes_rewards = facts.needs_rewards and facts.rewarded
    episodes = online and (facts.given_workflow or cfg.plays_episodes)
    eval_rows = bool(cfg.eval.path or cfg.eval.split)
    evaluates = facts.given_evaluator or eval_rows or (online and cfg.eval.sets) or (episodes and cfg.eval.seeds)
    eval_samples = online and evaluates
    remote_samplers = (samples and roles.collectors) or (eval_samples and roles.evaluator)
    uses_ray = remote_samplers or roles.learners > 1
    sql = buffer.storage_type == "sql"
    return [
        # Data
        _refuse("data.rollouts_path", unless=online),
        _refuse("data.tasksets", "data.selector", "data.feature_keys", "data.selector_args", unless=samples),
        _refuse("data.path", "data.pipeline", unless=not stored),
        _refuse("data.expert_path", unless=mixes),
        _warn("data.seeds", unless=episodes and not cfg.data.path),
        _warn("data.max_tokens", "data.train_on", unless=not online or mixes),
        _warn("data.chosen_key", "data.rejected_key", unless=facts.data == "pairs"),
        _warn("data.image_key", "data.chat_template_kwargs", unless=not stored or mixes or evaluates),
        _hide("data.split", unless="://" not in (cfg.data.path or "")),
        # Rewards and episodes
        _warn("reward", unless=online),
        _warn("reward_workers", "reward_timeout_s", "reward_concurrency", unless=facts.rewarded or eval_samples),
        _refuse(*_WORKFLOW_KEYS, unless=samples or eval_samples),
        _refuse("workflows", unless=online and cfg.data.workflow_key),
        _hide("env_args", "workflow_args", unless=episodes),
        _hide("max_failed_steps", unless=online),
        # Sampling
        _warn("rollout", unless=online),
        _warn("rollout.samples_per_prompt", unless=not stored),
        _warn("rollout.top_p", "rollout.top_k", "rollout.min_p", unless=not stored or eval_samples),
        _warn("rollout.stop", "rollout.thinking_tokens", unless=not stored or eval_samples),
        _warn("rollout.on_truncation", unless=facts.rewarded),
        _warn("rollout.max_turns", "rollout.max_episode_tokens", unless=episodes),
        _warn("rollout.episode_timeout_s", "rollout.step_timeout_s", unless=episodes),
        _warn("rollout.agent_sampling", "rollout.agent_history", unless=episodes),
        _warn("rollout.env_steps_per_collect", unless=facts.step_collector),
        _warn("vllm", unless=online and cfg.rollout.engine != "torch"),
        # Algorithm
        _hide("algorithm.advantage", "algorithm.advantage_args", unless=online),
        _refuse("algorithm.implicit_kl_coef", "algorithm.overlong_buffer_tokens", unless=shapes_rewards),
        _warn("algorithm.overlong_penalty", unless=shapes_rewards and facts.overlong_buffer_tokens),
        _refuse("algorithm.max_refills", unless=samples and facts.needs_rewards),
        _refuse("algorithm.teacher_path", unless="teacher_logprobs" in facts.inputs),
        _refuse("algorithm.teacher_hint", unless=online and "teacher_logprobs" in facts.inputs),
        _warn("algorithm.expert_data_ratio", unless=mixes),
        _warn("algorithm.normalizer", unless=facts.uses_normalizer),
        _warn("algorithm.kl_estimator", unless=algorithm.kl_coef),
        _warn("algorithm.kl_penalty_estimator", unless=algorithm.kl_penalty_coef),
        _warn("algorithm.importance_correction", unless=online),
        _warn("algorithm.importance_cap", unless=online and algorithm.importance_correction is not False),
        _warn("critic", unless="values" in facts.inputs),
        _hide("lora.alpha", "lora.target_modules", unless=cfg.lora.rank),
        # The optimizer
        _warn("train.betas", unless=cfg.train.optimizer != "sgd"),
        _refuse(
            "train.betas",
            "train.weight_decay",
            unless=cfg.train.optimizer in OPTIMIZERS,
            advice="Your own train.optimizer gets its settings from train.optimizer_args.",
        ),
        # Buffer and batches
        _warn("buffer", "train.groups_per_batch", unless=online),
        _refuse("buffer.operators", "buffer.replay", unless=online),
        _refuse("buffer.max_staleness", unless=samples),
        _refuse(
            "buffer.replay",
            unless=buffer.replay.enable,
            switches=("buffer.replay.enable",),
            advice="Set buffer.replay.enable=true.",
        ),
        _warn("buffer.lease_seconds", "buffer.wait_for_rewards", unless=sql),
        _warn("buffer.max_retry_times", "buffer.max_retry_interval", unless=sql),
        _warn("buffer.capacity_groups", unless=not sql),
        _warn("train.batches_per_step", unless=online and (buffer.replay.enable or cfg.train.groups_per_batch)),
        _warn("train.rows_per_batch", unless=not online),
        # Evaluation and logging
        _refuse("eval.sets", unless=online),
        _refuse("eval.seeds", unless=episodes and not eval_rows),
        _warn("eval", unless=evaluates, switches=("eval.path", "eval.split", "eval.sets", "eval.seeds")),
        _warn("eval.samples_per_prompt", "eval.greedy", unless=online),
        *_evaluation_sampling_rules(cfg, online),
        _hide("eval.pass_threshold", unless=online),
        _warn("wandb", unless=cfg.wandb.enable, switches=("wandb.enable",)),
        # Processes
        _refuse("distributed.collectors", "distributed.max_staleness", unless=samples),
        _refuse("distributed.evaluator", unless=eval_samples),
        _warn("distributed.gpus_per_collector", "distributed.max_restarts", unless=remote_samplers),
        _warn("distributed.address", "distributed.gpus_per_learner", "distributed.timeout_s", unless=uses_ray),
    ]


def evaluation_rules(cfg: Config, online: bool) -> list[Rule]:
    """When each key applies to an evaluation by itself. The keys of training may stay, and are not named."""
    split_of_data = cfg.eval.split and not cfg.eval.path
    return [
        _refuse("reward", *_WORKFLOW_KEYS, "eval.sets", "eval.seeds", unless=online),
        _warn("data.path", unless=split_of_data or not cfg.evaluates),
        _warn("data.split", "data.tasksets", unless=not cfg.evaluates),
        _warn("data.seeds", "data.rollouts_path", "eval.every", "eval.stop_value", "seed", unless=False),
        _warn("rollout", "reward_workers", "reward_timeout_s", "reward_concurrency", unless=online),
        _warn("eval.samples_per_prompt", "eval.greedy", "eval.pass_threshold", unless=online),
        *_evaluation_sampling_rules(cfg, online),
        _warn("rollout.samples_per_prompt", unless=False),
    ]


def _evaluation_sampling_rules(cfg: Config, online: bool) -> list[Rule]:
    samples = online and cfg.eval.samples_per_prompt
    return [
        _warn("eval.max_new_tokens", "eval.seed", unless=online),
        _warn("eval.temperature", "eval.top_p", "eval.top_k", "eval.min_p", unless=samples),
    ]


def keys_without_effect(rules: Iterable[Rule]) -> set[str]:
    """Each single key that does not apply, whether it is set or not."""
    unmet = [rule for rule in rules if not rule.applies]
    return {key for rule in unmet for key in _single_keys(rule.keys) if key not in rule.switches}


@cache
def _single_keys(keys_and_sections: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(key for key in all_keys() if covers(keys_and_sections, key))


def set_without_effect(
    cfg: Config, rules: Iterable[Rule], if_set: IfSet, accepted: Sequence[Config] = ()
) -> dict[str, Rule]:
    """The keys and sections that are set and do not apply, each with its rule, among the rules of one kind.

    A value that one of the `accepted` configs has too does not count as set. A section stands for its keys.
    """
    baselines = [Config(), *accepted]
    found: dict[str, Rule] = {}
    for rule in rules:
        if rule.applies or rule.if_set != if_set:
            continue
        for key in rule.keys:
            is_set = all(cfg.value_of(key) != baseline.value_of(key) for baseline in baselines)
            if is_set and not covers(found, key):
                found[key] = rule
    return found
