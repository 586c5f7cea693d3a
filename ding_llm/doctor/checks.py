"""Findings about the learner, the engine and the run's surroundings."""

import math
import re
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from ding_llm.errors import InputError, is_out_of_memory
from ding_llm.model.gpu.parts import ON
from ding_llm.policies.learner.gap import ROUNDING_GAP
from ding_llm.storage.run_folder import check_unused

from .gap import CLEAR_UPDATE
from .memory import LESS_MEMORY
from .record import Trial
from .report import Finding
from .tracebacks import explain

_NO_SHARING = "no shared prefixes: "
# What the findings say themselves, or what only the trial's sizes cause.
_COVERED_ELSEWHERE = re.compile(
    rf"no learning signal|have no score|log-probs differ|{_NO_SHARING}|too few groups for|have unequal rewards"
    r"|operators dropped all|gradient is not finite|^Cut \d+ of|^Turned off |were still in the buffer"
)
_LOW_LORA_LR = 1e-5


def crash(trial: Trial) -> Iterator[Finding]:
    """Whatever ended the trial early."""
    error = trial.error
    if error is None:
        return
    if is_out_of_memory(error):
        yield Finding("Trial", "fail", "It ran out of memory, even at its small sizes.", LESS_MEMORY)
    elif isinstance(error, InputError | FloatingPointError):
        yield Finding("Trial", "fail", "It stopped, as the run would.", str(error))
    else:
        yield Finding("Trial", "fail", "It stopped, as the run would.", "Correct this error.", explain([error]))


def gap(trial: Trial) -> Iterator[Finding]:
    """Whether the sampler's and the learner's log-probs agree before any update. NaN fails each comparison."""
    if not (trial.gap and trial.learner):
        return
    size = trial.gap.size
    limit = ROUNDING_GAP[trial.learner.dtype]
    text = f"Sampler and learner differ by {size:.2g} per token; up to {limit:g} is rounding."
    if size <= limit:
        yield Finding("Log-prob gap", "ok", text)
    elif not trial.samples:
        text = f"The stored log-probs differ from this model's by {size:.2g} per token, so training is off-policy."
        yield Finding(
            "Log-prob gap", "warn", text, "If it is not meant, set model.path to the model that sampled them."
        )
    else:
        advice = "They should agree, as no weight has changed yet. "
        if trial.engine == "vllm":
            advice += "Take quantisation and dtype out of vllm.args, or set rollout.engine=torch."
        else:
            advice += "Try model.fast_path=false, and on a GPU model.autocast=false."
        yield Finding("Log-prob gap", "fail", text, advice)


def weight_sync(trial: Trial) -> Iterator[Finding]:
    """Whether the engine follows an update of the weights."""
    if not (trial.samples and trial.gap and trial.learner) or trial.error:
        return
    before, after = trial.gap.size, trial.gap_after_update
    limit = ROUNDING_GAP[trial.learner.dtype]
    if after is None:
        yield Finding("Weight sync", "skip", "No episode got as far as a reply after the update.")
        return
    text = f"After an update that moved log-probs by {after.moved:.2g}, the gap is {after.size:.2g}."
    if not before <= limit:
        yield Finding("Weight sync", "skip", f"{text} It was large before, so correct that first.")
    elif not after.size <= max(limit, 3 * before):  # Rounding, too, grows somewhat in a model that has been spoilt.
        ways = []
        if trial.engine == "vllm":
            ways.append("rollout.engine=torch")
        if trial.cfg.distributed.collectors:
            ways.append("distributed.collectors=0")
        advice = "Its replies would stay those of the starting model. "
        if ways:
            advice += f"Try {' or '.join(ways)} to find the part that drops the update."
        else:
            advice += "The built-in engine shares the learner's model, so look for code of yours that replaces either."
        yield Finding("Weight sync", "fail", f"The engine samples from stale weights. {text}", advice)
    elif not after.moved >= CLEAR_UPDATE / 2:
        yield Finding("Weight sync", "skip", f"{text} That update is too small to tell.")
    else:
        yield Finding("Weight sync", "ok", text)


def update(trial: Trial) -> Iterator[Finding]:
    """Whether there is a finite gradient, and a learning rate to follow it with."""
    trained = [step.metrics for step in trial.steps if step.updates]
    if not trained or not trial.learner:
        return
    metrics = max(trained, key=itemgetter("grad_norm"))
    lr = trial.cfg.train.lr
    text = f"Loss {metrics['loss']:.3g}, gradient norm {metrics['grad_norm']:.3g}, "
    text += f"on {trial.learner.trained_parameters / 1e6:.3g}M trained parameters."
    norms = [logged.get(name, 0) for logged in trained for name in ("grad_norm", "critic/grad_norm")]
    if not all(map(math.isfinite, norms)):
        advice = "Look in algorithm.loss for a log, root or division at 0, and at the scale of `reward`."
        yield Finding("Update", "fail", "The gradient is not finite, so the run would skip its updates.", advice)
    elif lr == 0:
        yield Finding("Update", "fail", "The learning rate is 0, so no weight would change.", "Raise train.lr.")
    elif metrics["grad_norm"] and trial.cfg.lora.rank and lr < _LOW_LORA_LR:
        advice = f"An adapter wants 10 to 30 times the rate of whole weights. Raise train.lr (now {lr:g})."
        yield Finding("Update", "warn", text, advice)
    elif metrics["grad_norm"]:
        yield Finding("Update", "ok", text)
    elif trial.needs_rewards and not trial.can_learn:
        yield Finding("Update", "skip", "The gradient is 0, as the rewards give no signal.")
    else:
        key = "algorithm.teacher_path" if "teacher" in trial.learner.helpers else "algorithm.loss and its arguments"
        yield Finding(
            "Update", "fail", "The gradient is 0 in every step, so nothing would be learned.", f"Check {key}."
        )


def fast_path(trial: Trial) -> Iterator[Finding]:
    """Whether prefixes are shared."""
    if trial.learner is None:
        return
    if not trial.cfg.model.fast_path:
        yield Finding(
            "Fast path", "warn", "It is off, so a prompt is computed once for each reply.", "Set model.fast_path=true."
        )
    elif reasons := [message for message in dict.fromkeys(trial.warnings) if _NO_SHARING in message]:
        yield Finding("Fast path", "warn", " ".join(reasons), "For speed, choose another architecture in model.path.")
    elif trial.learner.shares_prefixes:
        yield Finding("Fast path", "ok", "It applies: no padding, and shared prefixes are computed once.")


def gpu_path(trial: Trial) -> Iterator[Finding]:
    """Which of the GPU's optimisations have passed their start-up checks."""
    if trial.learner is None or not trial.policy.gpu_parts:
        return
    parts = trial.policy.gpu_parts
    working = [name for name, state in parts.items() if state == ON]
    sentences = [f"On: {', '.join(working)}."] if working else []
    failed = [f"Off: {name}, as {state.removeprefix('off: ')}." for name, state in parts.items() if state != ON]
    advice = "The results are the same, but the run is slower. If a check failed, please report it." if failed else ""
    yield Finding("GPU path", "warn" if failed else "ok", " ".join(sentences + failed), advice)


def outputs(trial: Trial) -> Iterator[Finding]:
    """Whether the run folder and the buffer could take what the run writes. Nothing is written."""
    cfg = trial.cfg
    try:
        folder = Path(cfg.out).expanduser().absolute()
        if cfg.resume:
            check_unused(folder, ())
        else:
            check_unused(folder)
    except InputError as error:
        yield Finding("Run folder", "warn", "`ding-llm train` would refuse it.", str(error))
    groups = trial.groups_per_step
    room = cfg.buffer.capacity_groups
    if not trial.is_offline and cfg.buffer.storage_type == "queue" and not cfg.buffer.replay.enable and groups > room:
        text = f"A step's {groups:,} groups do not fit a queue of {room:,}."
        yield Finding("Buffer", "fail", text, "Raise buffer.capacity_groups.")


def warnings(trial: Trial) -> Iterator[Finding]:
    """What the run would warn of, once each."""
    seen = set()
    for message in trial.warnings:
        kind = re.sub(r"\d+|^Collector \d+: | \(\d+ times so far\.\)", "", message)[:60]
        if kind not in seen and not _COVERED_ELSEWHERE.search(message):
            seen.add(kind)
            yield Finding("Log", "warn", message)
