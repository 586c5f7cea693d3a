"""Counts the failures of users' code over all collectors.

A collector sees only its part of a step, so it reports them, and the learner decides whether the code is broken.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ding_llm._core.failures import FailureWatch
from ding_llm.cluster.failure import Failure


class FailureReport(NamedTuple):
    """How one reward or workflow fared in one job."""

    watch_arguments: tuple[Any, ...]
    """Those of its `FailureWatch`, which are the same in every process."""
    last_failure: Failure | None
    failed: int
    attempts: int
    whole_job: bool
    """Nothing else was attempted in the job."""


def failure_reports(records: Mapping[FailureWatch, Any], where: str) -> list[FailureReport]:
    """In a collector: what `withheld` has gathered, ready to be sent."""
    reports = []
    for watch, (errors, attempts, whole_job) in records.items():
        last_failure = Failure.of(errors[-1], where) if errors else None
        reports.append(FailureReport(watch.arguments, last_failure, len(errors), attempts, whole_job))
    return reports


class FailureTally:
    """On the learner: adds up the collectors' reports, step by step."""

    def __init__(self) -> None:
        self._watches: dict[tuple[Any, ...], FailureWatch] = {}

    def record_step(self, reports_by_job: Sequence[Sequence[FailureReport]]) -> None:
        """Raises if a single process would have, on the same step."""
        by_watch = defaultdict(list)
        for job_reports in reports_by_job:
            for report in job_reports:
                by_watch[report.watch_arguments].append(report)
        for arguments, reports in by_watch.items():
            errors: list[BaseException] = []
            for report in reports:
                if report.last_failure:  # Only the last was sent, and it stands for the others.
                    errors += [report.last_failure.error()] * report.failed
            attempts = sum(report.attempts for report in reports)
            whole_step = sum(report.whole_job for report in reports) >= len(reports_by_job)
            watch = self._watches.setdefault(arguments, FailureWatch(*arguments))
            watch.record(errors, attempts, whole_step)
