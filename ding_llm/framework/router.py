"""Where a process stands among its peers."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from functools import partial
from importlib import import_module
from math import inf
from typing import Any, ClassVar, Protocol

from ding_llm._core.current_run import current_run
from ding_llm.errors import InputError

# Imported only by `runner`, as the framework knows nothing of Ray.
_LAUNCH_MODULE = "ding_llm.distributed.launch"


class Role(StrEnum):
    LEARNER = "learner"
    COLLECTOR = "collector"
    EVALUATOR = "evaluator"
    FETCHER = "fetcher"


class PeerLink(Protocol):
    """What a task needs of the connection to its peers."""

    def emit(self, event: str, payload: Any) -> None:
        """Send an event to the peers' tasks."""

    def listen(self, on_event: Callable[[str, Any], None]) -> bool:
        """Pass the peers' events to `on_event`. Returns whether a peer had finished before the first call of this."""


class Parallel:
    """The process-wide router. It is active in the processes that `runner` starts, and in collectors."""

    _instance: ClassVar["Parallel | None"] = None
    node_id: int | None
    labels: set[str]
    link: PeerLink | None
    """Only the processes of `runner` have one."""

    def __new__(cls) -> "Parallel":
        if cls._instance is None:
            router = super().__new__(cls)
            router.node_id = None
            router.labels = set()
            router.link = None
            cls._instance = router
        return cls._instance

    @property
    def is_active(self) -> bool:
        return current_run.is_among_peers

    @is_active.setter
    def is_active(self, value: bool) -> None:
        current_run.is_among_peers = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Parallel, ()  # In another process, it is the router there.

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
        launch = import_module(_LAUNCH_MODULE)
        is_cluster = address is not None and (address == "auto" or ":" in address)
        launcher = launch.Launcher(
            attachments=launch.attachments(_node_ids(n_parallel_workers, node_ids), topology, attach_to or ()),
            labels={labels} if isinstance(labels, str) else set(labels or ()),
            retries=max_retries if auto_recover else 0,
            address=address if is_cluster else None,
            gpus_per_worker=gpus_per_worker,
        )

        def run(main: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
            results: list[Any] = launcher.run(partial(main, *args, **kwargs))
            return results

        return run


def _node_ids(count: int, given: Sequence[int] | int | None) -> Sequence[int]:
    """An id for each worker. `given` is all of them, or the first."""
    if not isinstance(given, Sequence):
        first = given if isinstance(given, int) else 0
        given = range(first, first + count)
    if len(given) != count:
        raise InputError(f"There are {count} workers and {len(given)} node_ids. Give one for each.")
    return given
