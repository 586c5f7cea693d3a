"""Starts Ray on this machine with no outside contact, or joins a cluster."""

import logging
import math
import os
import pickle
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from ding_llm.errors import InputError, first_line, import_extra

_REACH_S = 20
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Otherwise Ray finds its own address by way of a public DNS server's, and listens on it.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


_lock = threading.RLock()
_users = 0
_connection = ExitStack()


@contextmanager
def ray_session(address: str | None = None) -> Iterator[Any]:
    """Yields the `ray` module, connected until its last user here leaves. A connection of the program's own stays."""
    global _users
    with _lock:
        if not ((ray := sys.modules.get("ray")) and ray.is_initialized()):
            ray = _connection.enter_context(_connected(address))
        _users += 1
    try:
        yield ray
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


def check_gpus(ray: Any, needed: float) -> None:
    """Ray would wait for them for ever."""
    if needed > (found := ray.cluster_resources().get("GPU", 0)):
        raise InputError(
            f"The run needs {needed:g} GPUs, and Ray has {found:g}. Use fewer processes, or shares of a GPU."
        )


def on_this_node(ray: Any) -> Any:
    """A scheduling strategy."""
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)


def spread(ray: Any, kind: type, gpus: float) -> Any:
    """An actor class whose instances go to the nodes in turn. One that asked for nothing would be placed by chance."""
    return ray.remote(num_cpus=0.01, num_gpus=gpus, scheduling_strategy="SPREAD")(kind)


def per_node(ray: Any, processes: int) -> int:
    return math.ceil(processes / sum(bool(each["Alive"]) for each in ray.nodes()))


def share_of_cores(sharers: int) -> int:
    """More threads than cores would slow every process down many times."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // sharers, 1)


class Failure(NamedTuple):
    """An exception on its way from another process, to be raised again with its own type if that survives."""

    pickled: bytes | None
    summary: str
    where: str
    trace: str

    @classmethod
    def of(cls, error: BaseException, where: str) -> "Failure":
        try:
            pickled = cloudpickle.dumps(error)
        except Exception:
            pickled = None
        return cls(
            pickled,
            f"{type(error).__name__}: {first_line(error)}",
            where,
            "".join(traceback.format_exception(error)).rstrip(),
        )

    def error(self) -> BaseException:
        try:
            error: BaseException = pickle.loads(self.pickled or b"")
        except Exception:
            error = RuntimeError(self.summary)
        error.__notes__ = [f"In {self.where}:\n{self.trace}"]
        return error


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    with ExitStack() as stack:
        stack.enter_context(_environment(_NO_REPORTS))
        ray = import_extra("ray", "ray", "A run of several processes")
        stack.callback(lambda: _set_sigterm(at_end))
        at_end = on_sigterm = signal.getsignal(signal.SIGTERM)
        if address in (None, "local"):
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ding-llm-ray-"))
            stack.enter_context(local_only(ray))
            stack.callback(ray.shutdown)
            # Workers get the real home back, for the caches and logins in it.
            runtime = {"env_vars": {"HOME": str(Path.home())}}
            with _environment(private_home(home)):
                _init(ray, "local", include_dashboard=False, runtime_env=runtime)
        else:
            stack.callback(ray.shutdown)
            try:
                if address != "auto":  # Ray would keep trying for a quarter of an hour.
                    socket.create_connection(_host_and_port(str(address)), _REACH_S).close()
                _init(ray, str(address))
            except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise InputError(
                    f"Cannot join the Ray cluster at {address}: {first_line(error)}\n"
                    "Check distributed.address, and that RAY_AUTH_TOKEN or ~/.ray/auth_token holds the cluster's token."
                ) from error
        _set_sigterm(on_sigterm)  # Ray has set a handler of its own, which would end the run unsaved.
        try:
            yield ray
        finally:
            at_end = signal.getsignal(signal.SIGTERM)


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdigit():
        raise ValueError("that is neither `auto` nor host:port.")
    return host.strip("[]"), int(port)


def _init(ray: Any, address: str, **settings: Any) -> None:
    """Ray's processes die with the thread that started them, so any but the main one is replaced by one that stays."""
    if threading.current_thread() is threading.main_thread():
        ray.init(address, logging_level=logging.WARNING, **settings)
        return

    def start_and_stay() -> None:
        try:
            done.set_result(ray.init(address, logging_level=logging.WARNING, **settings))
        except BaseException as error:
            return done.set_exception(error)
        threading.Event().wait()

    done: Future[Any] = Future()
    threading.Thread(target=start_and_stay, name="ding-ray", daemon=True).start()
    done.result()


def _set_sigterm(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)


@contextmanager
def local_only(ray: Any) -> Iterator[None]:
    """Settings under which a new Ray node stays on loopback, sends no reports, and wants a token that is new too."""
    constants, tokens = ray._private.ray_constants, ray._raylet.AuthenticationTokenLoader.instance()
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # The first was read when Ray was imported, and the second is cached.
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        with _environment(_NO_REPORTS | _LOOPBACK_ONLY | token):
            tokens.reset_cache()
            yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before
        tokens.reset_cache()


def private_home(folder: str) -> dict[str, str]:
    """Variables for starting a head node. It asks cloud-metadata addresses, unless its home has this file."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
