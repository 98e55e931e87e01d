"""Giving freed memory back to the system."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim() -> None:
    """glibc keeps freed blocks of up to 32 MB, unless it is asked."""
    if _GLIBC is not None:
        _GLIBC.malloc_trim(0)
