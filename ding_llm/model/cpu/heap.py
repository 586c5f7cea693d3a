"""Keeps glibc and Python from spending time on memory that needs none."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def _untuned_glibc() -> ctypes.CDLL | None:
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP")
    )
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not tuned else None


def keep_freed_memory() -> None:
    """glibc hands a pass's activations back to the system, and the next pass then takes a page fault for each 4 KB."""
    if libc := _untuned_glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Where it would have drifted by itself, had the other not been set.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def return_freed_memory() -> None:
    """For when the sizes of tensors change: the new ones fit few of the old holes, which would stay in memory."""
    if libc := _untuned_glibc():
        libc.malloc_trim(ctypes.c_size_t(0))


@contextmanager
def gc_paused() -> Iterator[None]:
    """For a block that makes many objects and no garbage. They would set off walks through every imported module."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
