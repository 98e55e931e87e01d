"""Keeping exactly one of our torch function modes on the stack: that of the running module."""

import itertools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from qatsync import _torch_private as private

# Functions that reach a mode as one op, though their layers are to be quantized one by one.
COMPOSITES: dict[Callable[..., Any], Callable[..., Any]] = {
    F.multi_head_attention_forward: private.without_dispatch(F.multi_head_attention_forward)
}


class ModuleMode(TorchFunctionMode):
    """Sees the ops of one call of one module, but not those of its children."""


def current() -> Any:
    position = private.mode_count()
    while position:
        position -= 1
        mode = private.mode_at(position)
        if isinstance(mode, ModuleMode):
            return mode
    return None


def call_under(
    mode: ModuleMode,
    outer: ModuleMode | None,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call ``function`` with ``mode`` in the place of ``outer``, which is ``current()``."""
    if outer is None:
        with mode:
            return function(*args, **kwargs)
    _swap(mode)
    try:
        return function(*args, **kwargs)
    finally:
        _swap(outer)


class _ThisThread(threading.local):
    resting: Any = None


_this_thread = _ThisThread()


def resting() -> Any:
    """The running module's mode, if ``call_resting`` has taken it off the stack."""
    return None if torch.compiler.is_compiling() else _this_thread.resting


def is_inside_a_forward() -> bool:
    return current() is not None or resting() is not None


def call_resting(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call ``function`` without the top mode. Whoever needs that back calls ``call_woken``."""
    before, mode = _this_thread.resting, private.pop_mode()
    _this_thread.resting = mode
    try:
        return function(*args, **kwargs)
    finally:
        _this_thread.resting = before
        private.push_mode(mode)


def call_woken(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mode, _this_thread.resting = _this_thread.resting, None
    private.push_mode(mode)
    try:
        return function(*args, **kwargs)
    finally:
        _this_thread.resting = private.pop_mode()


def _swap(mode: ModuleMode) -> None:
    top = private.pop_mode()
    if isinstance(top, ModuleMode):
        private.push_mode(mode)
    else:
        _swap(mode)
        private.push_mode(top)


def callers(skip: int) -> list[FrameType]:
    """The Python frames since the running module's forward began, innermost first."""
    frames = []
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None and frame.f_code is not _CALL_UNDER:
        frames.append(frame)
        frame = frame.f_back
    return frames


@private.run_while_tracing
def is_tracing_a_hook() -> bool:
    """Under torch.compile, which calls no function but steps through it."""
    # After a graph break, the callers of what is being traced are real frames.
    codes = [*private.traced_functions(), *(frame.f_code for frame in callers(0))]
    own = itertools.takewhile(lambda code: code is not _CALL_UNDER, codes)
    return any(code is private.HOOK_CALLER for code in own)


_CALL_UNDER = call_under.__code__
