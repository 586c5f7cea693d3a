"""A short trial of a config, which says what would spoil a long run, and a plan of its memory on paper."""

from ding_llm.config import ConfigLike, load_config
from ding_llm.config.machine import Machine

from . import checks, replies
from .examples import examples
from .memory import memory
from .plan_report import Plan
from .planning import plan
from .report import Diagnosis, Finding
from .timing import step_time
from .trial import run_trial

__all__ = ["Diagnosis", "Finding", "Machine", "Plan", "diagnose", "plan"]


def diagnose(cfg: ConfigLike) -> Diagnosis:
    """Try the config at small sizes, and leave nothing behind. What `train` refuses at once is an `InputError`."""
    trial = run_trial(load_config(cfg))
    findings = (
        *checks.crash(trial),
        *replies.truncation(trial),
        *replies.failures(trial),
        *replies.reward(trial),
        *checks.gap(trial),
        *checks.weight_sync(trial),
        *checks.update(trial),
        *checks.fast_path(trial),
        *checks.gpu_path(trial),
        *memory(trial),
        *step_time(trial),
        *checks.outputs(trial),
        *checks.warnings(trial),
    )
    return Diagnosis(findings, trial.summary(), *examples(trial))
