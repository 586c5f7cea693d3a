"""The thread pool of async mode."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any


class Workers:
    """Runs submitted work, and remembers the first failure for `join`."""

    def __init__(self, size: int, on_error: Callable[[], None]) -> None:
        self._local = threading.local()
        self._pool = ThreadPoolExecutor(size, "ding-worker", lambda: setattr(self._local, "is_worker", True))
        self._on_error = on_error
        self._pending: list[Future[None]] = []
        self._errors: list[BaseException] = []

    def submit(self, work: Callable[[], Any], after: Sequence[Future[None]] = ()) -> Future[None]:
        """Run `work` once the earlier work in `after` is done, unless something has failed by then."""

        def run() -> None:
            wait(after)
            if after and self._errors:
                return
            try:
                work()
            except BaseException as error:
                self._errors.append(error)
                self._on_error()

        future = self._pool.submit(run)
        self._pending.append(future)
        return future

    def pending(self) -> list[Future[None]]:
        """What new work has to follow. Work on the pool follows nothing, as its own caller may be in the list."""
        return [] if self._in_worker else list(self._pending)

    def wait(self) -> None:
        if self._in_worker:
            raise RuntimeError("Work on the pool cannot call sync() or stop(): it would wait for itself.")
        while self._pending:
            self._pending[0].result()
            self._pending.pop(0)

    def join(self) -> None:
        self.wait()
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    def close(self) -> None:
        try:
            self.join()
        finally:
            self._pool.shutdown(wait=False)

    @property
    def _in_worker(self) -> bool:
        return getattr(self._local, "is_worker", False)
