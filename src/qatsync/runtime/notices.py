"""Warnings from inside a forward pass, and how warnings name sites."""

import warnings
from collections.abc import Sequence

import torch

from qatsync._torch_private import run_while_tracing

CALL_REFRESH = "Call qatsync.refresh(model, example) after any change to its layers."

_given: set[str] = set()


@run_while_tracing
def warn_once(key: str, message: str) -> None:
    """Warn once for each key, without breaking a compiled graph."""
    if key not in _given:
        _given.add(key)
        warnings.warn(f"qatsync: {message}", stacklevel=2)


@run_while_tracing
def has_warned(key: str) -> bool:
    return key in _given


@run_while_tracing
def warn_if_traced() -> None:
    """For the tracers that write a file. torch.compile is none of them."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        warnings.warn(
            "qatsync: torch.onnx.export, torch.export and torch.jit.trace record a prepared model "
            "as float ops that imitate rounding, which is no smaller and slower than the float "
            "model. For integer weights and kernels, use qatsync.export(model, example, path).",
            stacklevel=2,
        )


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
