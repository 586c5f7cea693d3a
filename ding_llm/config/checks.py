"""The checks of a config that need neither its model nor its data.

They yield `Finding`s, which a part of a run hands to `enforce`. `ding_llm.preflight` gathers them for a whole run.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from ding_llm._core.log import logger
from ding_llm.errors import InputError

from .applicability import RunFacts, evaluation_rules, set_without_effect, training_rules
from .schema import Config


@dataclass(frozen=True)
class Finding:
    text: str
    key: str | None = None
    blocks: bool = True
    """The run is refused. Otherwise, this is a warning."""
    of_machine: bool = False
    """The cause is this machine's packages, files or GPUs, so the config may do for another."""


def enforce(findings: Iterable[Finding]) -> None:
    """Log each warning, and raise `InputError` at the first finding that blocks."""
    for finding in findings:
        if finding.blocks:
            raise InputError(finding.text)
        logger.warning("%s", finding.text)


def training_findings(cfg: Config, facts: RunFacts) -> Iterator[Finding]:
    """What any chain that trains would ignore, lack, or fail to keep up with."""
    yield from _keys_without_effect(cfg, facts)
    yield from _algorithm(cfg, facts)
    yield from vision_findings(cfg)
    yield from optimizer_findings(cfg)
    if facts.online:
        yield from _throughput(cfg, facts)


def _keys_without_effect(cfg: Config, facts: RunFacts) -> Iterator[Finding]:
    rules = training_rules(cfg, facts)
    run = f"algorithm.name={cfg.algorithm.name}"
    if cfg.data.rollouts_path:
        run += " on stored rollouts"
    for key, rule in set_without_effect(cfg, rules, "refuse").items():
        yield Finding(f"{key} has no effect on {run}. {rule.advice}", key)
    if keys := set_without_effect(cfg, rules, "warn"):
        yield Finding(f"The settings of {', '.join(keys)} have no effect on this run of {run}.", blocks=False)


def _algorithm(cfg: Config, facts: RunFacts) -> Iterator[Finding]:
    name, loss = cfg.algorithm.name, cfg.algorithm.loss
    if not facts.online and "advantages" in facts.loss_inputs:
        yield Finding(f"{name} has no advantages, which algorithm.loss={loss} needs. Choose another.")
    filters_replies = facts.advantage == "raft" or cfg.buffer.operators
    reads_signal = {"advantages", "returns", "reward", "teacher_logprobs"}.intersection(facts.loss_inputs)
    if facts.online and not (filters_replies or reads_signal):
        text = "The loss reads neither advantages nor rewards, so it treats good and bad replies alike."
        yield Finding(text, blocks=False)
    if facts.max_refills and cfg.rollout.samples_per_prompt < 2 and _samples(cfg, facts):
        yield Finding("Refills keep only groups with unequal rewards. Raise rollout.samples_per_prompt above 1.")
    if cfg.rollout.top_k == 1 and _samples(cfg, facts):
        text = "With rollout.top_k=1 every token is certain, so there is no gradient. Raise it, or set eval.top_k."
        yield Finding(text, "rollout.top_k", blocks=False)
    budget = cfg.rollout.thinking_tokens
    if budget is not None and budget >= cfg.rollout.max_new_tokens and _samples(cfg, facts):
        text = (
            f"Replies end at rollout.max_new_tokens={cfg.rollout.max_new_tokens}, before rollout.thinking_tokens="
            f"{budget} can close their reasoning. Lower the budget, or raise the limit to leave room for an answer."
        )
        yield Finding(text, "rollout.thinking_tokens", blocks=False)
    if "teacher_logprobs" in facts.inputs and not (cfg.algorithm.teacher_path or cfg.algorithm.teacher_hint):
        yield Finding(
            f"algorithm.name={name} needs a teacher. Set algorithm.teacher_path to a Hub id or a folder, "
            "or algorithm.teacher_hint to a column."
        )
    if facts.builtin_loss and (facts.builtin_loss == "dpo") != (facts.data == "pairs"):
        yield Finding(f"The loss dpo needs pairs, and pairs need it, so algorithm.loss={loss} does not fit {name}.")


def vision_findings(cfg: Config) -> Iterator[Finding]:
    if cfg.model.train_vision and cfg.distributed.learners > 1:
        yield Finding(
            "model.train_vision needs one learner, as ranks whose rows have no image would skip the vision tower. "
            "Unset it, or set distributed.learners=1.",
            "model.train_vision",
        )


def optimizer_findings(cfg: Config) -> Iterator[Finding]:
    if cfg.distributed.learners > 1 and cfg.train.optimizer not in ("adamw", "sgd"):
        yield Finding(
            f"Each rank holds only some rows of a matrix, which would change what {cfg.train.optimizer} does. "
            "Set train.optimizer to adamw or sgd, or set distributed.learners=1.",
            "train.optimizer",
        )


def _throughput(cfg: Config, facts: RunFacts) -> Iterator[Finding]:
    """The learner must take groups as fast as they are collected, unless the buffer drops old ones."""
    collected = cfg.rollout.prompts_per_step
    if facts.max_refills and _samples(cfg, facts):
        collected += cfg.rollout.prompts_per_step - 1  # The last refill may be for one missing group.
    trained = (cfg.train.groups_per_batch or collected) * cfg.train.batches_per_step
    drops_old_groups = cfg.buffer.replay.enable or cfg.buffer.max_staleness is not None
    if trained < collected and not drops_old_groups:
        yield Finding(
            f"Each step may collect {collected} groups and train on {trained}, so data would pile up and go stale. "
            "Raise train.groups_per_batch or train.batches_per_step."
        )


def _samples(cfg: Config, facts: RunFacts) -> bool:
    return facts.online and not cfg.data.rollouts_path


def recipe_findings(cfg: Config, facts: RunFacts) -> Iterator[Finding]:
    """What `ding-llm train` needs of its config. A script may pass a reward to its middleware instead."""
    yield from training_findings(cfg, facts)
    name = cfg.algorithm.name
    reads_rewards = facts.adaptive_selector or cfg.buffer.operators or cfg.buffer.input_save_path
    if reads_rewards and _samples(cfg, facts) and not facts.rewarded:
        yield Finding(f"The curriculum and operators need rewards, which {name} lacks. Set reward.")


def schedule_findings(cfg: Config, refills: bool) -> Iterator[Finding]:
    """A learning-rate schedule needs the number of steps, which refills keep `data.epochs` from giving."""
    ends_by_epochs = cfg.data.epochs or not cfg.train.steps
    if refills and ends_by_epochs and (cfg.train.schedule != "constant" or cfg.train.warmup_ratio):
        yield Finding("With refills, an epoch has no known number of steps. For a schedule, set only train.steps.")


def staleness_findings(cfg: Config) -> Iterator[Finding]:
    if cfg.distributed.max_staleness and not cfg.distributed.collectors:
        text = "distributed.max_staleness has no effect in one process. Set distributed.collectors too."
        yield Finding(text, "distributed.max_staleness")


def data_source_findings(cfg: Config) -> Iterator[Finding]:
    if cfg.data.path and cfg.data.tasksets:
        yield Finding("data.path and data.tasksets are both set. Make the first an entry of the second.", "data.path")


def eval_source_findings(cfg: Config) -> Iterator[Finding]:
    if cfg.eval.sets and (cfg.eval.path or cfg.eval.split):
        yield Finding("eval.sets is set beside eval.path or eval.split. Make those an entry of the list.", "eval.sets")


def expert_source_findings(cfg: Config) -> Iterator[Finding]:
    """For an algorithm that mixes examples into its batches."""
    if not cfg.data.expert_path:
        yield Finding(
            "There are no expert rows to mix in. Set data.expert_path to a file of examples.", "data.expert_path"
        )


def chain_findings(cfg: Config, facts: RunFacts, middleware: Collection[str]) -> Iterator[Finding]:
    """Settings that change what is trained on, but only through a middleware that a script's chain lacks."""
    if not facts.online:
        return
    algorithm, buffer = cfg.algorithm, cfg.buffer
    selectors = {cfg.data.selector, *(taskset.selector for taskset in cfg.data.tasksets)}
    needs = [
        (facts.max_refills, "group_refiller", "Refills", "set algorithm.max_refills=0"),
        (facts.overlong_buffer_tokens, "reward_mapper", "Overlong penalties", "set algorithm.overlong_buffer_tokens=0"),
        (algorithm.implicit_kl_coef, "reward_mapper", "Implicit KL terms", "unset algorithm.implicit_kl_coef"),
        (cfg.reward, "reward_mapper", "Rewards", "unset reward"),
        (buffer.operators, "experience_operators", "Operators", "unset buffer.operators"),
        (buffer.input_save_path, "experience_operators", "Saved inputs", "unset buffer.input_save_path"),
        (cfg.data.rollouts_path, "rollout_replayer", "Stored rollouts", "unset data.rollouts_path"),
        (algorithm.teacher_hint, "hinted_teacher", "Hints", "unset algorithm.teacher_hint"),
        (cfg.data.expert_path, "expert_mixer", "Expert rows", "unset data.expert_path"),
        ("difficulty_based" in selectors, "selector_feedback", "Estimates of difficulty", "change data.selector"),
        (cfg.train.batches_per_step > 1, "OffPolicyLearner", "Several batches a step", "unset train.batches_per_step"),
    ]
    for is_set, needed, feature, alternative in needs:
        if is_set and needed not in middleware:
            yield Finding(f"{feature} need the middleware {needed}, which this chain lacks. Use it, or {alternative}.")


def chain_warnings(cfg: Config, facts: RunFacts, middleware: Collection[str]) -> Iterator[Finding]:
    """Settings for evaluating, saving or logging that no middleware of a script's chain reads."""
    unread = []
    if cfg.evaluates and not facts.given_evaluator:
        unread.append("eval.* (interaction_evaluator or offline_evaluator)")
    if cfg.checkpoint.every and "CkptSaver" not in middleware:
        unread.append("checkpoint.every (CkptSaver)")
    if cfg.wandb.enable and "wandb_logger" not in middleware:
        unread.append("wandb.enable (wandb_logger)")
    if unread:
        yield Finding(f"The chain has no middleware for {', '.join(unread)}.", blocks=False)


def evaluation_findings(cfg: Config, run: Config, online: bool) -> Iterator[Finding]:
    """For an evaluation by itself. What is still as in `run`, the config that trained the model, is not questioned."""
    rules = evaluation_rules(cfg, online)
    for key in set_without_effect(cfg, rules, "refuse", accepted=[run]):
        yield Finding(
            f"{key} has no effect on algorithm.name={cfg.algorithm.name}, which is evaluated by its loss. "
            "Unset it, or set algorithm.name=grpo to score sampled replies."
        )
    has_env = cfg.env or any(entry.env or not entry.path for entry in cfg.eval.sets)
    if cfg.eval.seeds and (cfg.eval.path or cfg.eval.split or not has_env):
        yield Finding(
            "eval.seeds has no effect: it needs an env, and neither eval.path nor eval.split. Unset it, or change that."
        )
    if keys := set_without_effect(cfg, rules, "warn", accepted=[run]):
        text = f"The settings of {', '.join(keys)} have no effect on this evaluation, which follows eval.*."
        yield Finding(text, blocks=False)
