"""Scales the trial's times to the run's sizes."""

from collections.abc import Iterator
from math import ceil
from statistics import fmean
from typing import NamedTuple

from ding_llm.data import group_experiences
from ding_llm.model.gpu.parts import ON
from ding_llm.policies.presets import max_refills

from .record import Learner, Trial, TrialStep
from .report import Finding
from .shape import Shape, real_shape

_BACKWARD = 3
"""The cost of a pass with gradient, in passes without."""


class _Timed(NamedTuple):
    step: TrialStep
    shape: Shape


def step_time(trial: Trial) -> Iterator[Finding]:
    """How long a step, and the whole run, will take."""
    cfg = trial.cfg
    timed = [_Timed(step, shape) for step in trial.steps if (shape := Shape.of(group_experiences(step.rows)))]
    real = real_shape(trial)
    if len(timed) < 2 or not real or not trial.learner:
        return

    parts = {}
    rounds = _rounds_of_sampling(trial)
    if trial.samples:
        parts["sampling"] = rounds * _sampling_seconds(trial, trial.learner, timed, real)
    if not trial.is_offline:
        parts["scoring"] = rounds * _scoring_seconds(trial, timed[-1], real)
    collecting = sum(parts.values())
    trained_share = fmean(step.trained_share for step, _ in timed[1:])
    if max_refills(cfg):  # Refills go on until every group has a gradient.
        trained_share = max(trained_share, 1.0)
    parts["training"] = _training_seconds(trial, trial.learner, timed, real, trained_share)
    full_training = _training_seconds(trial, trial.learner, timed, real, max(trained_share, 1))
    if cfg.distributed.max_staleness:  # Collecting and training overlap.
        usual, most = max(collecting, parts["training"]), max(collecting, full_training)
    else:
        usual, most = collecting + parts["training"], collecting + full_training

    may_slow_down = most > 1.1 * usual
    listed = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in parts.items() if seconds >= 0.02 * usual)
    text = f"About {_duration(usual)} a step: {listed}."
    if may_slow_down:
        text += f" Up to {_duration(most)} once every group has a gradient."
    if trial.cut_by_trial:
        text += " Replies beyond the trial's limit add to that."
    yield Finding("Step time", "info", text, _speed_advice(trial, parts))
    if steps := cfg.train.steps:
        length = _duration(steps * usual) + (f" to {_duration(steps * most)}" if may_slow_down else "")
        yield Finding("Run time", "info", f"About {length} for {steps:,} steps, plus evaluations and saves.")


def _sampling_seconds(trial: Trial, learner: Learner, timed: list[_Timed], real: Shape) -> float:
    """Fits `seconds = per_pass * passes + per_token * tokens` to the trial's narrow first step and wide last one."""

    def work(shape: Shape) -> tuple[float, float]:
        """The decoding passes and the tokens of one engine."""
        engines = min(trial.cfg.distributed.collectors, shape.groups) or 1
        passes_if_queued = shape.episodes * shape.sampled / engines / trial.sizes.max_concurrent_samples
        return max(shape.most_sampled, passes_if_queued), shape.tokens(learner.shares_prefixes) / engines

    narrow, wide = timed[0], timed[-1]
    narrow_passes, narrow_tokens = work(narrow.shape)
    narrow_seconds = narrow.step.metrics["rollout_time"]
    passes, tokens = work(wide.shape)
    seconds = wide.step.metrics["rollout_time"]
    determinant = narrow_passes * tokens - passes * narrow_tokens
    per_pass = (narrow_seconds * tokens - seconds * narrow_tokens) / determinant if determinant > 0 else 0.0
    per_pass = min(max(per_pass, 0.0), seconds / passes)
    per_token = (seconds - per_pass * passes) / tokens
    real_passes, real_tokens = work(real)
    return float(per_pass * real_passes + per_token * real_tokens)


def _scoring_seconds(trial: Trial, last: _Timed, real: Shape) -> float:
    """All of a step that is neither sampling nor training, scaled by the episodes that each collector gets."""
    step, shape = last
    seconds = max(step.seconds - step.learning_seconds - step.metrics.get("rollout_time", 0), 0)
    collectors = trial.cfg.distributed.collectors or 1
    more_collectors = min(collectors, real.groups) / min(collectors, shape.groups)
    return float(seconds * (real.episodes / shape.episodes) / more_collectors)


def _training_seconds(trial: Trial, learner: Learner, timed: list[_Timed], real: Shape, share: float) -> float:
    """The training time of a real step in which `share` of the rows have a gradient."""
    train = trial.cfg.train
    critics = 1 if "critic" in learner.helpers else 0

    def work(shape: Shape, share: float, epochs: int) -> float:
        """In tokens of a pass without gradient."""
        passes_without_gradient = len(learner.helpers)
        if epochs * train.minibatches > 1:  # One more for the old log-probs.
            passes_without_gradient += 1
        passes = _BACKWARD * epochs * (share + critics) + passes_without_gradient
        return passes * shape.learner_tokens(learner.shares_prefixes, trial.sizes.tokens_per_microbatch)

    per_update = learner.optimizer_seconds * (1 + critics)
    per_token = trial.forward_seconds_per_token
    step, shape = max(timed[1:], key=lambda candidate: candidate.step.trained_share)
    if step.trained_share > 0:
        seconds = max(step.learning_seconds - per_update * step.updates, 0.1 * step.learning_seconds)
        per_token = seconds / work(shape, step.trained_share, trial.policy.cfg.train.epochs_per_batch)
    batch = train.groups_per_batch if train.groups_per_batch and not trial.is_offline else real.groups
    batches = train.batches_per_step if trial.cfg.buffer.replay.enable else real.groups / batch
    updates = batches * train.epochs_per_batch * train.minibatches
    return per_update * updates + per_token * work(real, share, train.epochs_per_batch) * batches * batch / real.groups


def _rounds_of_sampling(trial: Trial) -> int:
    """How often a step samples, with the refills that it takes to get enough groups with unequal rewards."""
    most = max_refills(trial.cfg) + 1
    return min(ceil(len(trial.groups) / trial.varied_groups), most) if trial.varied_groups else most


def _speed_advice(trial: Trial, parts: dict[str, float]) -> str:
    slowest = max(parts, key=lambda name: parts[name])
    if sum(parts.values()) < 1:
        return ""
    if slowest == "scoring":
        return (
            "Scoring takes longest, unless the reward scores many replies as fast as few. If it works through them "
            "one by one, raise reward_workers."
        )
    if slowest == "training":
        keys = ["train.rows_per_batch" if trial.is_offline else "rollout.prompts_per_step"]
        if trial.cfg.train.epochs_per_batch > 1:
            keys.append("train.epochs_per_batch")
        return f"For shorter steps, lower {' or '.join(keys)}."
    uses_graphs = trial.policy.gpu_parts.get("CUDA graphs") == ON
    if trial.engine == "torch" and trial.policy.device.type == "cuda" and not uses_graphs:
        return "Sampling takes longest. Try rollout.engine=vllm."
    return "For shorter steps, lower rollout.max_new_tokens or rollout.prompts_per_step."


def _duration(seconds: float) -> str:
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 1.5), ("min", 60, 2)):
        if seconds >= least * size:
            return f"{float(f'{seconds / size:.2g}'):g} {unit}"
    return f"{float(f'{seconds:.2g}'):g} s"
