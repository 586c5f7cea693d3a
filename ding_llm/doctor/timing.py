"""Scales the trial's times to the run's sizes."""

from collections.abc import Iterator
from math import ceil
from statistics import fmean

from ding_llm.data import group_experiences
from ding_llm.data.episodes import last_rows
from ding_llm.model.gpu.parts import ON
from ding_llm.policies.presets import max_refills

from .record import Learner, Round, Trial
from .report import Finding
from .sizes import Shape, real_shape, token_budget

_BACKWARD = 3
"""A pass with gradient, in passes without."""


def step_time(trial: Trial) -> Iterator[Finding]:
    timed = [(each, shape) for each in trial.rounds if (shape := Shape.of(group_experiences(each.rows)))]
    real, cfg = real_shape(trial), trial.cfg
    if not (timed[1:] and real and trial.learner):
        return
    (last, shape), rounds = timed[-1], _rounds_of_sampling(trial)
    parts = {}
    if trial.samples:
        parts["sampling"] = rounds * _sampling(trial, trial.learner, timed, real)
    if not trial.is_offline:
        rest = max(last.seconds - last.learning_seconds - last.metrics.get("rollout_time", 0), 0)
        parts["scoring"] = rounds * rest * (real.episodes / shape.episodes) / _helped(trial, real, shape)
    shares = [each.trained_share for each, _ in timed[1:]]
    share = max(fmean(shares), 1.0 if max_refills(cfg) else 0.0)
    parts["training"], full = (_learning(trial, trial.learner, timed, real, each) for each in (share, max(share, 1)))

    collecting = sum(parts.values()) - parts["training"]
    combine = max if cfg.distributed.max_staleness else sum
    usual, most = (combine((collecting, each)) for each in (parts["training"], full))
    listed = ", ".join(f"{name} {_duration(each)}" for name, each in parts.items() if each >= 0.02 * usual)
    text = f"About {_duration(usual)} a step: {listed}."
    if most > 1.1 * usual:
        text += f" Up to {_duration(most)} once every group has a gradient."
    if trial.was_cut_short:
        text += " Replies beyond the trial's limit add to that."
    yield Finding("Step time", "info", text, _faster(trial, parts))
    if steps := cfg.train.steps:
        length = _duration(steps * usual) + (f" to {_duration(steps * most)}" if most > 1.1 * usual else "")
        text = f"About {length} for {steps:,} steps, plus evaluations and saves."
        yield Finding("Run time", "info", text)


def _sampling(trial: Trial, learner: Learner, timed: list[tuple[Round, Shape]], real: Shape) -> float:
    """Sampling costs so much a pass and so much a token. A narrow step and a wide one tell the two apart."""

    def work(shape: Shape) -> tuple[float, float]:
        engines = min(trial.cfg.distributed.collectors, shape.groups) or 1
        crowded = shape.episodes * shape.sampled / engines / trial.sizes.max_concurrent_samples
        return max(shape.most_sampled, crowded), shape.tokens(learner.shares_prefixes) / engines

    (narrow, few), (wide, many) = timed[0], timed[-1]
    (passes_0, tokens_0), (passes, tokens) = work(few), work(many)
    seconds_0, seconds = (each.metrics["rollout_time"] for each in (narrow, wide))
    determinant = passes_0 * tokens - passes * tokens_0
    per_pass = (seconds_0 * tokens - seconds * tokens_0) / determinant if determinant > 0 else 0.0
    per_pass = min(max(per_pass, 0.0), seconds / passes)
    real_passes, real_tokens = work(real)
    return float(per_pass * real_passes + (seconds - per_pass * passes) * real_tokens / tokens)


def _learning(trial: Trial, learner: Learner, timed: list[tuple[Round, Shape]], real: Shape, share: float) -> float:
    """`share` of the rows have a gradient."""
    train, budget, critic = trial.cfg.train, token_budget(trial), "critic" in learner.helpers

    def work(shape: Shape, share: float, epochs: int) -> float:
        without_gradient = len(learner.helpers) + (epochs * train.minibatches > 1)
        passes = _BACKWARD * epochs * (share + critic) + without_gradient
        return passes * shape.learner_tokens(learner.shares_prefixes, budget)

    per_update = learner.optimizer_seconds * (1 + critic)
    per_token = trial.forward_seconds_per_token
    step, shape = max(timed[1:], key=lambda each: each[0].trained_share)
    if step.trained_share > 0:
        seconds = max(step.learning_seconds - per_update * step.updates, 0.1 * step.learning_seconds)
        per_token = seconds / work(shape, step.trained_share, trial.policy.cfg.train.epochs_per_batch)
    replays = trial.cfg.buffer.replay.enable
    batch = train.groups_per_batch if train.groups_per_batch and not trial.is_offline else real.groups
    batches = train.batches_per_step if replays else real.groups / batch
    updates = batches * train.epochs_per_batch * train.minibatches
    return per_update * updates + per_token * work(real, share, train.epochs_per_batch) * batches * batch / real.groups


def _helped(trial: Trial, real: Shape, tried: Shape) -> float:
    """How many times more collectors share the work in the run."""
    collectors = trial.cfg.distributed.collectors or 1
    return min(collectors, real.groups) / min(collectors, tried.groups)


def _rounds_of_sampling(trial: Trial) -> int:
    groups = trial.groups
    varied = sum(len({each.raw_reward for each in last_rows(group) if each.scored}) > 1 for group in groups)
    most = max_refills(trial.cfg) + 1
    return min(ceil(len(groups) / varied), most) if varied else most


def _faster(trial: Trial, parts: dict[str, float]) -> str:
    cfg, slowest = trial.cfg, max(parts, key=lambda name: parts[name])
    if sum(parts.values()) < 1:
        return ""
    if slowest == "scoring":
        return (
            "Scoring takes longest, unless the reward scores many replies as fast as few. If it works through them "
            "one by one, raise reward_workers."
        )
    if slowest == "training":
        keys = ["train.rows_per_batch" if trial.is_offline else "rollout.prompts_per_step"]
        keys += ["train.epochs_per_batch"] * (cfg.train.epochs_per_batch > 1)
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
