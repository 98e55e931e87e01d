"""Warnings from inside a forward pass."""

import warnings

from qatsync._torch_private import run_while_tracing

_given: set[str] = set()


@run_while_tracing
def warn_once(key: str, message: str) -> None:
    """Warn once for each key, without breaking a compiled graph."""
    if key not in _given:
        _given.add(key)
        warnings.warn(f"qatsync: {message}", stacklevel=2)
