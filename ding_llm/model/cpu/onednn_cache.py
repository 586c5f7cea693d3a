"""Limits oneDNN's caches of kernels, which would otherwise grow to about 700 MB.

oneDNN and torch's wrapper of it each keep 1,024 kernels, and nearly every pass has new shapes. Their environment
variables are the only way to set a limit, and are read when oneDNN first computes.
"""

import os

LIMIT_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_KEPT_KERNELS = "32"
_set_by_us: set[str] = set()


def limit_onednn_caches() -> None:
    """Sets each limit that the user has not set."""
    for name in LIMIT_VARIABLES:
        if name not in os.environ:
            os.environ[name] = _KEPT_KERNELS
            _set_by_us.add(name)


def users_environment() -> dict[str, str]:
    """The environment without our limits, for another program, whose needs may differ."""
    return {name: value for name, value in os.environ.items() if not (name in _set_by_us and value == _KEPT_KERNELS)}
