"""The task: the chain of middleware, how their halves are run, and the API that DI-engine gives it."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from math import inf
from typing import Any, Self

from ding_llm._core import signals, waits
from ding_llm._core.current_run import RunStatus, current_run
from ding_llm._core.log import logger
from ding_llm._core.names import name_of
from ding_llm.errors import InputError

from . import groups, state, undo
from .chain import Declared, check_chain, declared_writes, flatten, offer_take_over
from .context import Context
from .events import Events, Payload
from .halves import Half, Stack, Step, current_stack, discard, push, unwind
from .host import Host, current_host
from .loop import Loop
from .registry import Entry, Lock, Registry, VoidMiddleware, locked
from .router import Parallel, Role
from .workers import Workers

_ENDLESS = 10**12


@dataclass
class LookAhead:
    """Stands for the task while middleware run early, for a later step."""

    finish: bool = False


_look_ahead: ContextVar[LookAhead | None] = ContextVar("look_ahead", default=None)


class Task:
    """Use the process-wide `task`: `with task.start(ctx=...):`, then `use` for each middleware, then `run`."""

    role = Role

    def __init__(self, status: RunStatus | None = None) -> None:
        self.status = status or RunStatus()
        self.router = Parallel()
        self.running = False
        self._finish = False
        self.async_mode = False
        self.ctx: Context = Context()
        self.labels: set[str] = set()
        self.max_step: int | None = None
        self.last_step = _ENDLESS
        """The `total_step` after which `run` returns at the latest."""
        self._n_workers = 3
        self._lock = threading.RLock()
        self._began = time.perf_counter()
        self._clear()

    def __reduce__(self) -> str:
        return "task"  # A function that is sent to another process means the task there.

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """A cell that ends on `task.use` shows the chain."""
        chain = " → ".join(map(name_of, self.chain)) or "no middleware"
        printer.text(f"Task: {chain}" if self.running else "Task: not started")

    @property
    def finish(self) -> bool:
        """Set it to end the run after this step."""
        ahead = _look_ahead.get()
        return ahead.finish if ahead else self._finish

    @finish.setter
    def finish(self, value: bool) -> None:
        if ahead := _look_ahead.get():
            ahead.finish = value
        else:
            self._finish = value

    @contextmanager
    def looking_ahead(self) -> Iterator[LookAhead]:
        """Run middleware for a later step: if they set `finish`, that only marks the yielded object."""
        ahead = LookAhead()
        token = _look_ahead.set(ahead)
        try:
            yield ahead
        finally:
            _look_ahead.reset(token)

    @property
    def chain(self) -> list[Step]:
        """The middleware as they were given to `use`."""
        return self._registry.chain

    @property
    def has_run(self) -> bool:
        """Whether `run` has begun a loop since `start`."""
        return self._last_run_ctx is not None

    @property
    def host(self) -> Host:
        return current_host()

    def _clear(self) -> None:
        self.roles: set[Role] = set()
        self._registry = Registry()
        self.origin: Any = None
        """Where `start` was called, as the host tells it."""
        self.progress = state.Progress()
        self.status.resumed = self.status.is_skipping = False
        self._resuming: Mapping[str, Any] | None = None
        self._stack: Stack = []
        self._events = Events()
        self._workers: Workers | None = None
        self.is_looping = False
        """Whether `run` is under way, as opposed to middleware being called by hand."""
        self._last_run_ctx: Context | None = None
        self.rest_time = time.monotonic()
        """When the last step ended, or `run` began. It is one clock for all savers, so they save the same steps."""
        waits.forget_durations()

    def start(
        self,
        async_mode: bool = False,
        n_async_workers: int = 3,
        ctx: Context | None = None,
        labels: Iterable[str] | None = None,
    ) -> Self:
        """Begin afresh. Leaving the `with` block calls `stop`."""
        self.stop()
        self._clear()
        self.running = True
        self.finish = False
        self.async_mode = async_mode
        self._n_workers = n_async_workers
        self.origin = self.host.origin()
        self.ctx = Context() if ctx is None else ctx
        self.labels = {labels} if isinstance(labels, str) else set(labels or ())
        if self.router.is_active:
            self.labels |= {"distributed", f"node.{self.router.node_id}", *self.router.labels}
        else:
            self.labels.add("standalone")
        if async_mode:
            self.labels.add("async")
            self._pool()
        self.on("finish", lambda value=True: setattr(self, "finish", value))
        if self.router.link:
            self.finish = self.router.link.listen(self._from_peer)
        return self

    def stop(self) -> None:
        """Tell any peers to finish, join the background work, close the middleware, and forget all."""
        self._stop(tell_peers=True)

    def _stop(self, tell_peers: bool) -> None:
        if not self.running:
            return
        with ExitStack() as steps:  # Runs bottom to top, and goes on after an error.
            steps.callback(self._clear)
            steps.callback(setattr, self, "running", False)
            for middleware in self._registry.hooked.values():
                steps.callback(middleware.close)
            steps.callback(self._registry.close_removed)
            steps.callback(discard, self._stack)
            steps.callback(self._events.close)
            if self._workers:
                steps.callback(self._workers.close)
            steps.callback(self._events.interrupt)
            if self.router.link and tell_peers:
                steps.callback(self.router.link.emit, "finish", ((True,), {}))
            self._events.drain()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *details: object) -> None:
        self._stop(tell_peers=error is None)  # A failure is no finish: the runner ends the peers, or starts this again.

    # Building the chain

    def use(self, fn: Step, lock: bool | Lock = False) -> Self:
        """Append a middleware. `lock` is held during each of its halves; True means the task's own lock.

        In a notebook, a cell that is run again replaces what it added before.
        """
        if self._admit([fn]):
            self._registry.add(fn, self._lock_for(lock))
        return self

    def replace(self, fn: Step, old: Step | None = None) -> Self:
        """Between runs, put `fn` in the place of `old`, by default of the one middleware of its name."""
        if self.is_looping:
            raise RuntimeError("task.replace() cannot change a chain that is running. Call it between two runs.")
        self._registry.replace(fn, old)
        return self

    def use_wrapper(self, wrapper: Callable[[Step], Step]) -> Self:
        """Apply `wrapper(middleware) -> middleware` to present and future middleware."""
        self._registry.add_wrapper(wrapper)
        return self

    def wrap(self, fn: Step, lock: bool | Lock = False) -> Callable[[Context], Callable[[], None]]:
        """For nesting: `back = f(ctx)` runs the forward half, and `back()`, or else the task, the backward half."""
        self._admit([fn])
        step = locked(fn, self._lock_for(lock))
        return groups.Nest(fn, lambda ctx: push(current_stack.get(self._stack), step, ctx))

    def serial(self, *fns: Step) -> Step:
        """One middleware that runs these in order, even in async mode."""
        return groups.Serial(self._admit(fns))

    def parallel(self, *fns: Step) -> Step:
        """One middleware that runs these forward halves at the same time, even in sync mode."""
        self._pool()
        return groups.Parallel(self._admit(fns), on_error=lambda: self._events.interrupt())

    def void(self) -> VoidMiddleware:
        return VoidMiddleware()

    def _admit(self, fns: Iterable[Step]) -> list[Step]:
        return self._registry.admit(fns, self.is_looping)

    def as_used(self, fn: Step) -> Step:
        """The middleware with its wrappers and lock, if it is in the chain."""
        return next((entry.step for entry in self._registry.entries if entry.given is fn), fn)

    def _lock_for(self, lock: bool | Lock) -> Lock | None:
        if lock is True:
            return self._lock
        return lock or None

    # Running it

    def run(self, max_step: int | None = _ENDLESS) -> None:
        """Iterate until `finish` is set, at most `max_step` times. Calling it again carries on."""
        self._require_running("run")
        steps = _ENDLESS if max_step is None else max_step
        if self.chain and steps > 0:
            self._registry.close_removed()
            if self.has_run:
                self.finish = False
                if self._last_run_ctx is self.ctx:
                    self.renew()
            check_chain(self.chain, self.ctx)
            with self.host.around_run(self.chain):
                self._run_with_hooks(steps)
        self.finish = True

    def _run_with_hooks(self, steps: int) -> None:
        self.max_step = steps if steps < _ENDLESS else None
        self.progress = state.Progress(self.progress.runs)
        self.rest_time = time.monotonic()
        entries = [self._registry.entries[index] for index in offer_take_over(self.chain)]
        with ExitStack() as hooks:
            for middleware in list(self._registry.hooked.values()):
                hooks.enter_context(middleware.around_run(self.ctx))
            if self._catch_up():
                self._run(entries, steps)
            self.progress.runs += 1

    def _catch_up(self) -> bool:
        """Take on the state that was loaded, if it is of this call of `run`. False if it is of a later one."""
        if self._resuming is None:
            return True
        if self._resuming["progress"]["runs"] > self.progress.runs:
            logger.info("The checkpoint has this call of task.run behind it, so it is skipped.")
            return False
        saved = self._resuming
        self._resuming = None
        self.finish = False
        self.progress = state.restore(saved, self.ctx, self._registry.stateful.values())
        self.status.is_skipping = False
        self.status.resumed = bool(self.progress.steps or self.progress.runs)
        return True

    def _run(self, entries: list[Entry], steps: int) -> None:
        self.is_looping = True
        try:
            Loop(self, self._registry, partial(self._step, entries), self._abandon_iteration).run(steps)
        except BaseException:
            self._abandon_iteration()
            raise
        finally:
            self.is_looping = False
            self._last_run_ctx = self.ctx

    def _step(self, entries: list[Entry], is_last: bool) -> bool:
        """Run the forward halves, and then the backward halves. Returns whether a middleware has set `finish`."""
        self._began = time.perf_counter()
        if self.async_mode:
            self._submit_chain(entries)
        else:
            for entry in entries:
                push(self._stack, entry.step, self.ctx)
        self._join()
        signals.commit()  # Backward halves write the logs.
        ended = self.finish
        if is_last:
            self.finish = True  # For the backward halves to see.
        unwind(self._stack)
        self._join()
        return ended if is_last else self.finish

    def _submit_chain(self, entries: list[Entry]) -> None:
        """Overlap the forward halves, except that those with one lock, and the declared ones, keep their order."""
        latest: dict[Any, Future[None]] = {}
        for entry in entries:
            queues: list[Any] = [] if entry.lock is None else [entry.lock]
            if any(declared_writes(step) is not None for step in flatten([entry.given])):
                queues.append("declared")
            after = [latest[queue] for queue in [*queues, "parallel"] if queue in latest]
            if isinstance(entry.given, groups.Parallel):
                queues.append("parallel")
            future = self._submit(entry.step, self.ctx, after)
            latest |= dict.fromkeys(queues, future)

    def _submit(self, fn: Step, ctx: Context, after: Iterable[Future[None]] = ()) -> Future[None]:
        place: Stack = []
        current_stack.get(self._stack).append(place)

        def forward() -> None:
            signals.wait_if_rescued()
            push(place, fn, ctx)

        return self._pool().submit(forward, list(after))

    def _abandon_iteration(self) -> None:
        self._events.interrupt()
        if self._workers:
            with suppress(Exception):  # The error in flight came first.
                self._workers.join()
        self._events.rearm()
        discard(self._stack)

    def forward(self, fn: Step, ctx: Context | None = None, async_mode: bool | None = None) -> Half | Self | None:
        """Run a forward half and stack the rest, which is returned. In async mode, submit it and return the task."""
        self._require_running("forward")
        self._admit([fn])
        ctx = self.ctx if ctx is None else ctx
        if self._is_async(async_mode):
            self._submit(fn, ctx)
            return self
        return push(current_stack.get(self._stack), fn, ctx)

    def backward(self, backward_stack: Stack | dict[Any, Half] | None = None, async_mode: bool | None = None) -> Self:
        """Run and remove the stacked backward halves, last first."""
        self._require_running("backward")
        if isinstance(backward_stack, dict):
            stack: Stack = [*backward_stack.values()]
            backward_stack.clear()
        else:
            stack = current_stack.get(self._stack) if backward_stack is None else backward_stack
        if self._is_async(async_mode):
            self._pool().submit(partial(unwind, stack), self._pool().pending())
        else:
            unwind(stack)
        return self

    def _is_async(self, override: bool | None) -> bool:
        return self.async_mode if override is None else override

    def renew(self) -> Self:
        self._require_running("renew")
        self.ctx = undo.renewed(self.ctx)
        self._began = time.perf_counter()
        return self

    def sync(self) -> Self:
        """Wait for submitted work and for listeners, and raise the first error of either."""
        self._join()
        self._events.drain()
        self._events.raise_error()
        return self

    def async_executor(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Submit work that the next `sync` joins."""
        if self._workers is None:
            raise RuntimeError("The task has no thread pool. Start it with async_mode=True.")
        self._workers.submit(partial(fn, *args, **kwargs))

    @property
    def iteration_seconds(self) -> float:
        """Time since this iteration began."""
        return time.perf_counter() - self._began

    def notify(self, hook: str, argument: Context | Declared) -> None:
        """Call a hook of every `Middleware` that the task knows, now and in order of use."""
        with ExitStack() as hooks:  # Goes on after an error: a failed last evaluation must not cost the last save.
            for middleware in reversed(self._registry.hooked.values()):
                hooks.callback(_call_hook, middleware, hook, argument)

    def ensure_finish(self, middleware: Declared, ctx: Context) -> None:
        """Make sure of `on_finish` for a middleware that may have been called by hand rather than through `use`."""
        if self.is_looping:
            self._registry.hooked.setdefault(id(middleware), middleware)
        elif self.finish:
            middleware.on_finish(ctx)

    def _pool(self) -> Workers:
        if self._workers is None:
            self._workers = Workers(self._n_workers, on_error=self._events.interrupt)
        return self._workers

    def _join(self) -> None:
        if self._workers:
            self._workers.wait()
            self._events.rearm()
            self._workers.join()
        self._events.raise_error()

    def _require_running(self, method: str) -> None:
        if not self.running:
            raise RuntimeError(f"task.{method}() needs a started task. Call it inside `with task.start():`.")

    # State

    def state_dict(self) -> dict[str, Any]:
        """The loop's place, the context's kept fields, and the state of each middleware that has a `state_dict`."""
        self._registry.warn_of_unsaved()
        return state.collect(self.progress, self.ctx, self._registry.stateful.values())

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Takes effect in `run`, which leaves out the steps that the state has behind it."""
        if self._resuming and self._resuming["progress"] != saved["progress"]:
            raise InputError("Two checkpoints of this chain are of different steps. Give its savers one train_freq.")
        self._resuming = saved
        self.status.is_skipping = True

    # Events

    def on(self, event: str, fn: Callable[..., Any]) -> None:
        self._events.on(event, fn)

    def once(self, event: str, fn: Callable[..., Any]) -> None:
        self._events.on(event, fn, once=True)

    def off(self, event: str, fn: Callable[..., Any] | None = None) -> None:
        """Remove one listener, or all. `event` may be a glob."""
        self._events.off(event, fn)

    def emit(self, event: str, *args: Any, only_remote: bool = False, only_local: bool = False, **kwargs: Any) -> None:
        """Hand the event to the listeners' thread. Raises the error of a listener of an earlier event."""
        self._require_running("emit")
        try:
            self._events.raise_error()
        finally:
            if not only_remote:
                self._events.emit(event, (args, kwargs))
            if self.router.link and not only_local:
                self.router.link.emit(event, (args, kwargs))

    def _from_peer(self, event: str, payload: Payload) -> None:
        if self.running:
            with suppress(RuntimeError):  # The task is stopping, and its listeners' thread has ended.
                self._events.emit(event, payload)

    def wait_for(self, event: str, timeout: float = inf, ignore_timeout_exception: bool = True) -> Payload | None:
        """Block until the next emit and return its `(args, kwargs)`. Raises if the task fails or stops meanwhile."""
        self._require_running("wait_for")
        try:
            return self._events.wait_for(event, timeout)
        except TimeoutError:
            if ignore_timeout_exception:
                return None
            raise

    # Roles and labels

    def add_role(self, role: Role | str) -> None:
        self.roles.add(Role(role))

    def has_role(self, role: Role | str) -> bool:
        """A task that was given no role has them all."""
        return not self.roles or role in self.roles

    def match_labels(self, patterns: str | Iterable[str]) -> bool:
        globs = [patterns] if isinstance(patterns, str) else patterns
        return any(fnmatchcase(label, glob) for glob in globs for label in self.labels)


def _call_hook(middleware: Declared, hook: str, argument: Context | Declared) -> None:
    with waits.waiting_for(f"{name_of(middleware)}.{hook}"):
        getattr(middleware, hook)(argument)


task = Task(current_run)
