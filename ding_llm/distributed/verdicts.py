"""A collector sees only its share of a step, so the learner judges whether users' code is broken."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ding_llm._core.failures import FailureWatch
from ding_llm.cluster.connection import Failure


class Report(NamedTuple):
    watch: tuple[str, str, int, str]
    last: Failure | None
    failed: int
    attempts: int
    whole_share: bool


def reports(records: Mapping[FailureWatch, Any], where: str) -> list[Report]:
    return [
        Report(watch.arguments, Failure.of(errors[-1], where) if errors else None, len(errors), attempts, whole)
        for watch, (errors, attempts, whole) in records.items()
    ]


class Judge:
    def __init__(self) -> None:
        self._watches: dict[tuple[str, str, int, str], FailureWatch] = {}

    def __call__(self, shares: Sequence[Sequence[Report]]) -> None:
        """Raises if one process would have, on the same step."""
        by_watch = defaultdict(list)
        for share in shares:
            for report in share:
                by_watch[report.watch].append(report)
        for key, alike in by_watch.items():
            errors = [error for each in alike if each.last for error in [each.last.error()] * each.failed]
            whole = sum(each.whole_share for each in alike) >= len(shares)
            watch = self._watches.setdefault(key, FailureWatch(*key))
            watch.record(errors, sum(each.attempts for each in alike), whole)
