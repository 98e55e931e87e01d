"""A compiled block that runs as a small model of its own, so that its equals can share its graph.

Its modules take their plans from planning/blocks.py, and its root is a window on the model's
tables. repeated_blocks.py sets this up.
"""

import threading
import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._torch_private import run_while_tracing
from qatsync.distributed.shards import local
from qatsync.formats.ranges import NOTHING
from qatsync.planning.plan import ModulePlan
from qatsync.runtime.state import Root
from qatsync.runtime.tables import follow_ranges, log_scale_deltas

MEMBER = "_qatsync_member"  # on each module of a block that has been called compiled


class Member:
    def __init__(self, block: Any, plan: ModulePlan, bound: dict[str, tuple[Any, ...]]) -> None:
        self.block, self.plan = block, plan
        self.bound = bound  # the arguments of each of the module's methods

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # a copy of the model has False here, until it finds its own blocks


class Window:
    """Takes the root's place for one call of a block."""

    def __init__(self, block: Any, parts: dict[str, slice], root: Root) -> None:
        follow_ranges(root)
        self.block, self.whole = block, root
        self._qatsync, self.training = root._qatsync, root.training
        self.observes = self.training and "ranges" in parts and not root._qatsync.frozen_ranges
        self.seen: Tensor | None = None
        self.graph = ""  # once called, the name of the graph that it ran
        rows = parts.get("ranges", slice(1))
        # Detached, or the compiler would look at the tables that they are parts of.
        self._qatsync_pending = root._qatsync_pending[rows].detach()
        for table, part in {**parts, "ranges": rows}.items():
            setattr(self, f"qatsync_{table}", getattr(root, f"qatsync_{table}")[part].detach())
        if (deltas := log_scale_deltas(root)) is not None:
            of_clips = local(deltas)[len(root.qatsync_ranges) :][parts.get("clips", slice(0))]
            self.qatsync_nudges = torch.cat([local(deltas)[rows], of_clips])

    def call(self, compiled: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before, pending = _this_thread.window, self._qatsync_pending
        _this_thread.window = self
        try:
            output = compiled(*args, **kwargs)
        finally:
            _this_thread.window = before
        if self.seen is not None:
            pending.clamp_(min=self.seen)
        return output


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.window: Window | None = None  # torch 2.11's compiler would read a class's default


_this_thread = _ThisThread()


def as_member(
    module: nn.Module, root: Root, plan: ModulePlan, outer: Any, is_traced: bool
) -> tuple[Any, ModulePlan]:
    """The root and the plan for a module that has ``MEMBER``. ``outer`` is its caller's mode.

    A module follows its caller, also where a graph break has left the two in eager mode. The
    caller says whether it is traced, since dynamo compiles this function even if it gave that up.
    """
    if outer is not None:
        window = getattr(outer, "root", None)
    else:
        window = _this_thread.window if is_traced else None
    if type(window) is not Window or not (member := getattr(module, MEMBER)):
        return root, plan
    if window.block is not member.block or window.whole is not root:
        return root, plan
    if outer is None and not window.graph:
        window.graph = _name_this_graph()
        if window.observes:
            # An output of the graph, since torch's CUDA graphs refuse one that writes to an input.
            pending = torch.full_like(window._qatsync_pending, NOTHING)
            window.seen = window._qatsync_pending = pending
    id(member.plan)  # traced, this guards its identity; see guards.py
    return window, member.plan


@run_while_tracing
def _name_this_graph() -> str:
    return uuid.uuid4().hex
