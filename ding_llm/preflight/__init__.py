"""All that `ding-llm train` refuses without a model, data or the user's code. The studio and the doctor ask here too.

It has few rules of its own. It builds the run's real parts in a dry run, and reports what they refuse.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

from ding_llm._core.dry_run import dry_run
from ding_llm.config import Config
from ding_llm.config.checks import Finding, enforce
from ding_llm.policies.presets import preset_of

from .algorithm import algorithm_findings, recipe_facts
from .attempts import collected_warnings, key_in, refusal
from .machine import machine_findings
from .problems import episode_findings, evaluator_findings, reward_findings, selector_findings, source_findings
from .resources import model_findings, process_findings, store_findings
from .stand_ins import own_code, stand_in_configs, without_stand_ins

__all__ = ["check_config", "config_findings", "recipe_facts", "stand_in_configs"]

CHECKS: tuple[Callable[[Config], Iterable[Finding]], ...] = (
    model_findings,
    source_findings,
    algorithm_findings,
    reward_findings,
    episode_findings,
    selector_findings,
    store_findings,
    evaluator_findings,
    process_findings,
)


def check_config(cfg: Config) -> None:
    """Raise `InputError` for the first thing that the run would refuse. Its parts give the warnings when they start."""
    enforce(finding for finding in config_findings(cfg) if finding.blocks and not _may_be_registered(cfg, finding))


def config_findings(cfg: Config) -> list[Finding]:
    """What the run would refuse or warn of. This writes nothing, connects to nothing, and runs no code of the user's.

    The user's code is replaced by stand-ins of different kinds, and only what holds for each kind is reported.
    """
    if unknown_preset := refusal("algorithm.name", preset_of, cfg):
        return unknown_preset
    first, *others = map(_findings_by_text, stand_in_configs(cfg))
    certain = [finding for text, finding in first.items() if all(text in other for other in others)]
    findings = [*certain, *machine_findings(cfg)]
    return [
        replace(
            finding,
            text=without_stand_ins(finding.text),
            key=finding.key or key_in(finding.text),
            of_machine=finding.of_machine or _may_be_registered(cfg, finding),
        )
        for finding in findings
    ]


def _may_be_registered(cfg: Config, finding: Finding) -> bool:
    """Whether it is about an unknown name, which the user's code may yet register as the run imports it."""
    is_unknown = "For your own, write file.py:" in finding.text or "Unknown workflow" in finding.text
    return is_unknown and bool(own_code(cfg))


def _findings_by_text(cfg: Config) -> dict[str, Finding]:
    """Of several parts that refuse the same thing, the first counts, as the narrower checks come first."""
    with dry_run(), collected_warnings() as warnings:
        findings = [finding for check in CHECKS for finding in check(cfg)]
    by_text: dict[str, Finding] = {}
    for finding in [*findings, *warnings]:
        by_text.setdefault(finding.text, finding)
    return by_text
