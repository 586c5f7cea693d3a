"""Starts Ray on this machine with no outside contact, or joins a cluster."""

import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .errors import InputError, first_line, import_extra

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
# Otherwise Ray finds its own address by way of a public DNS server's, and listens on it.
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def ray_session(address: str | None = None) -> Iterator[Any]:
    """Yields the `ray` module, connected. A connection that was already there is used, and left as it is."""
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        yield ray
        return
    with ExitStack() as stack:
        stack.enter_context(_environment(_NO_REPORTS))
        ray = import_extra("ray", '".[ray]"', "A run of several processes")
        if threading.current_thread() is threading.main_thread():  # Ray sets a handler of its own.
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)
        if address is None:
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="ding-llm-ray-"))
            stack.enter_context(local_only(ray))
            stack.callback(ray.shutdown)
            # Workers get the real home back, for the caches and logins in it.
            runtime = {"env_vars": {"HOME": str(Path.home())}}
            with _environment(private_home(home)):
                ray.init("local", include_dashboard=False, runtime_env=runtime, logging_level=logging.WARNING)
        else:
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.WARNING)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise InputError(
                    f"Cannot join the Ray cluster at {address}: {first_line(error)}\n"
                    "Check distributed.address, and that RAY_AUTH_TOKEN or ~/.ray/auth_token holds the cluster's token."
                ) from error
        yield ray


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
