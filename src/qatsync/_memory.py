"""Giving freed memory back to the system."""

import ctypes
import functools
import platform


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """Not on import: without glibc, finding out reads Python's whole executable."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """glibc keeps freed blocks of up to 32 MB, unless it is asked."""
    if (glibc := _glibc()) is not None:
        glibc.malloc_trim(0)
