"""Where a process stands among its peers."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from functools import partial
from math import inf
from typing import Any, ClassVar

from ding_llm._core.current_run import current_run
from ding_llm.errors import InputError

from .mail import Link


class Role(StrEnum):
    LEARNER = "learner"
    COLLECTOR = "collector"
    EVALUATOR = "evaluator"
    FETCHER = "fetcher"


class Parallel:
    """The process-wide router. It is active in the processes that `runner` starts, and in collectors."""

    _instance: ClassVar["Parallel | None"] = None
    node_id: int | None
    labels: set[str]
    link: Link | None

    def __new__(cls) -> "Parallel":
        if cls._instance is None:
            cls._instance = router = super().__new__(cls)
            router.node_id, router.labels, router.link = None, set(), None
        return cls._instance

    @property
    def is_active(self) -> bool:
        return current_run.is_among_peers

    @is_active.setter
    def is_active(self, value: bool) -> None:
        current_run.is_among_peers = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Parallel, ()

    @classmethod
    def runner(
        cls,
        n_parallel_workers: int,
        mq_type: str = "nng",
        attach_to: Sequence[int] | None = None,
        protocol: str = "ipc",
        address: str | None = None,
        ports: Any = None,
        topology: str = "mesh",
        labels: Iterable[str] | None = None,
        node_ids: Sequence[int] | int | None = None,
        auto_recover: bool = False,
        max_retries: float = inf,
        redis_host: str | None = None,
        redis_port: int | None = None,
        startup_interval: float = 1,
        *,
        gpus_per_worker: float = 0,
    ) -> Callable[..., list[Any]]:
        """`runner(n)(main, *args, **kwargs)` runs `main` in n Ray actors, waits, and returns their results.

        `address` is a Ray cluster's, as `auto` or `host:port`. Ray carries the messages, so DI-engine's choices of
        transport (`mq_type`, `protocol`, `ports`, `redis_*`, `startup_interval`, a bare host) are accepted and unused.
        """
        from .launch import attachments, launch

        first = node_ids if isinstance(node_ids, int) else 0
        nodes = node_ids if isinstance(node_ids, Sequence) else range(first, first + n_parallel_workers)
        if len(nodes) != n_parallel_workers:
            raise InputError(f"There are {n_parallel_workers} workers and {len(nodes)} node_ids. Give one for each.")
        attached = attachments(nodes, topology, attach_to or ())
        cluster = address if address == "auto" or ":" in (address or "") else None
        own = {labels} if isinstance(labels, str) else set(labels or ())

        def run(main: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
            retries = max_retries if auto_recover else 0
            return launch(partial(main, *args, **kwargs), attached, own, retries, cluster, gpus_per_worker)

        return run
