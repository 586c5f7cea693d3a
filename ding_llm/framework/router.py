"""Where a process stands among its peers."""

from enum import StrEnum
from typing import ClassVar


class Role(StrEnum):
    LEARNER = "learner"
    COLLECTOR = "collector"
    EVALUATOR = "evaluator"
    FETCHER = "fetcher"


class Parallel:
    """The process-wide router. It is inactive in a run of one process."""

    _instance: ClassVar["Parallel | None"] = None
    is_active: bool
    node_id: int | None
    labels: set[str]

    def __new__(cls) -> "Parallel":
        if cls._instance is None:
            cls._instance = router = super().__new__(cls)
            router.is_active, router.node_id, router.labels = False, None, set()
        return cls._instance
