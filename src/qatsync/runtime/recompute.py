"""Activation checkpointing, which runs part of a forward away from that forward's frame."""

from collections.abc import Callable
from types import FrameType
from typing import Any

from qatsync import _torch_private as private
from qatsync.interception import modes
from qatsync.runtime.module_call import ModuleCall


class _Replay:
    """A recomputation, with the state and the counters that its first run began with."""

    def __init__(self, frame: ModuleCall, function: Callable[..., Any]) -> None:
        self.start = frame.resumed()
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return modes.call_under(self.start.resumed(), modes.current(), self.function, args, {})


def join(frame: ModuleCall, caller: FrameType) -> None:
    """In eager mode: make the checkpoint that ``caller`` belongs to recompute under ``frame``."""
    recomputer = private.checkpoint_recomputer(caller)
    if recomputer is not None and not isinstance(getattr(*recomputer), _Replay):
        frame.checkpointed = True
        setattr(*recomputer, _Replay(frame, getattr(*recomputer)))


def trace(frame: ModuleCall, checkpoint: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under torch.compile, where the checkpointed function may change nothing outside itself.

    Dynamo forbids side effects there, so it counts in a frame of its own, and the counts return
    through a dict that is filled at trace time.
    """
    function = args[0]
    labels = [*frame.table.ops, *[f"{name}()" for name in frame.table.children]]

    def counted(*inner_args: Any, **inner_kwargs: Any) -> Any:
        inner = frame.resumed()
        output = modes.call_under(inner, None, function, inner_args, inner_kwargs)
        for label in labels:
            _put(label, inner.counts.get(label, 0))
        return output

    frame.checkpointed = True
    output = checkpoint(counted, *args[1:], **kwargs)
    for label in labels:
        frame.counts[label] = _take(label)
    return output


_counts: dict[str, int] = {}


@private.run_while_tracing
def _put(label: str, count: int) -> None:
    _counts[label] = count


@private.run_while_tracing
def _take(label: str) -> int:
    return _counts.pop(label)
