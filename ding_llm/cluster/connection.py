"""Starts Ray on this machine with no outside contact, or joins a cluster."""

import logging
import os
import secrets
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ding_llm.errors import InputError, first_line, import_extra

_CONNECT_TIMEOUT_S = 20
_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Otherwise Ray finds its own address by way of a public DNS server's, and listens on it.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# A process has one connection, which all open sessions share.
_lock = threading.RLock()
_open_sessions = 0
_connection = ExitStack()


def is_connected() -> bool:
    """Whether this process is connected to Ray. Asking does not import it."""
    ray = sys.modules.get("ray")
    return ray is not None and ray.is_initialized()


@contextmanager
def ray_session(address: str | None = None) -> Iterator[Any]:
    """Yield the `ray` module, connected until the last session ends. A connection that the program made stays open."""
    global _open_sessions
    with _lock:
        ray = sys.modules["ray"] if is_connected() else _connection.enter_context(_connected(address))
        _open_sessions += 1
    try:
        yield ray
    finally:
        with _lock:
            _open_sessions -= 1
            if not _open_sessions:
                _connection.close()


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    """Connect and disconnect. Ray changes the SIGTERM handler at both, which would end the run unsaved."""
    with environment(_NO_REPORTS):
        ray = import_extra("ray", "ray", "A run of several processes")
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            with _started(ray) if address is None or address == "local" else _joined(ray, address):
                _set_sigterm(on_sigterm)
                try:
                    yield ray
                finally:
                    on_sigterm = signal.getsignal(signal.SIGTERM)
        finally:
            _set_sigterm(on_sigterm)


@contextmanager
def _started(ray: Any) -> Iterator[None]:
    """Start a cluster of this one machine, and end it afterwards."""
    # Workers get the real home back, for the caches and logins in it.
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    with tempfile.TemporaryDirectory(prefix="ding-llm-ray-") as home, local_only(ray):
        try:
            with environment(private_home(home)):
                _init(ray, "local", include_dashboard=False, runtime_env=runtime_env)
            yield
        finally:
            ray.shutdown()


@contextmanager
def _joined(ray: Any, address: str) -> Iterator[None]:
    """Join a cluster that is running, and leave it afterwards."""
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            if address != "auto":  # Ray would keep trying for a quarter of an hour.
                socket.create_connection(host_and_port(address), _CONNECT_TIMEOUT_S).close()
            _init(ray, address)
        except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
            raise InputError(
                f"Cannot join the Ray cluster at {address}: {first_line(error)}\n"
                "Check distributed.address, and that RAY_AUTH_TOKEN or ~/.ray/auth_token holds the cluster's token."
            ) from error
        yield


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdigit():
        raise ValueError("that is neither `auto` nor host:port.")
    return host.strip("[]"), int(port)


def _init(ray: Any, address: str, **settings: Any) -> None:
    """Call `ray.init` on a thread that never ends, as Ray's processes die with the thread that started them."""
    if threading.current_thread() is threading.main_thread():
        ray.init(address, logging_level=logging.WARNING, **settings)
        return
    done: Future[Any] = Future()

    def start_and_stay() -> None:
        try:
            done.set_result(ray.init(address, logging_level=logging.WARNING, **settings))
        except BaseException as error:
            done.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=start_and_stay, name="ding-ray", daemon=True).start()
    done.result()


def _set_sigterm(handler: Any) -> None:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler or signal.SIG_DFL)


@contextmanager
def local_only(ray: Any) -> Iterator[None]:
    """Settings under which a new Ray node stays on loopback, sends no reports, and wants a token that is new too."""
    # The variables alone are too late: Ray read the one on loopback when it was imported, and it caches the token.
    constants = ray._private.ray_constants  # noqa: SLF001
    token_loader = ray._raylet.AuthenticationTokenLoader.instance()  # noqa: SLF001
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    was_enabled = constants.ENABLE_RAY_CLUSTER
    constants.ENABLE_RAY_CLUSTER = False
    try:
        with environment(_NO_REPORTS | _LOOPBACK_ONLY | token):
            token_loader.reset_cache()
            yield
    finally:
        constants.ENABLE_RAY_CLUSTER = was_enabled
        token_loader.reset_cache()


def private_home(folder: str) -> dict[str, str]:
    """The variables that make `folder` a head node's home. Without this file there, it asks cloud-metadata hosts."""
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": folder, "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the block."""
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
