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
    """The C library, if it is glibc and the user has not set its malloc up."""
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_THRESHOLD_" in os.environ for name in ("TRIM", "MMAP")
    )
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not tuned else None


def keep_freed_memory() -> None:
    """Makes glibc keep what a pass frees. Otherwise, the next pass takes a page fault for each 4 KB."""
    if libc := _untuned_glibc():
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # glibc would raise this to 32 MB by itself, but not once the other is set.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)


def return_freed_memory() -> None:
    """Hands freed memory back to the system. Call it when tensors change size, as few new ones fit the old holes."""
    if libc := _untuned_glibc():
        libc.malloc_trim(ctypes.c_size_t(0))


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses garbage collection. Many new objects would set off walks through every imported module."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
