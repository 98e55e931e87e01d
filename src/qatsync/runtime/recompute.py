"""Activation checkpointing, which runs part of a forward away from that forward's frame."""

from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

from qatsync import _torch_private as private
from qatsync.runtime import modes

if TYPE_CHECKING:
    from qatsync.runtime.frame import Frame


class _Replay:
    """A recomputation, with the state and the counters that its first run began with."""

    def __init__(self, frame: "Frame", function: Callable[..., Any]) -> None:
        self.start = frame.resumed()
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return modes.call_under(self.start.resumed(), modes.current(), self.function, args, {})


def join(frame: "Frame", caller: FrameType) -> None:
    """In eager mode: make the checkpoint that ``caller`` belongs to recompute under ``frame``."""
    recomputer = private.checkpoint_recomputer(caller)
    if recomputer is not None and not isinstance(getattr(*recomputer), _Replay):
        frame.checkpointed = True
        setattr(*recomputer, _Replay(frame, getattr(*recomputer)))


def trace(frame: "Frame", checkpoint: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Under torch.compile, where the checkpointed function may change nothing outside itself.

    It counts in a frame of its own, and the counts, which are constants, leave by a side door.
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
