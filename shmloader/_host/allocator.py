"""Keeps glibc from returning a worker's freed memory, only to fault it in for the next batch."""

import ctypes
import os

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

# The most that glibc accepts. Larger requests always get pages of their own.
_HEAP_REQUEST_BYTES = 32 << 20
_KEPT_FREE_BYTES = 256 << 20


def keep_heap_warm() -> None:
    """Does nothing under another C library, or if the user has tuned malloc in the environment."""
    tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    )
    libc = ctypes.CDLL(None)
    if not tuned and hasattr(libc, "gnu_get_libc_version"):
        libc.mallopt(_M_MMAP_THRESHOLD, _HEAP_REQUEST_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
