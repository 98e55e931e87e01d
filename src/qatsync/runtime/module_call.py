"""One running call of a prepared module."""

from typing import Any, Self

from torch import Tensor, nn

from qatsync.backends.compiled import CompiledSites
from qatsync.interception.modes import ModuleMode
from qatsync.planning.plan import Table
from qatsync.runtime.changes import changed_key
from qatsync.runtime.float_input_check import FloatInputCheck
from qatsync.runtime.gpu_forward import GpuForward
from qatsync.runtime.notices import has_warned, warn_once
from qatsync.runtime.stand_in import DeferredLayer
from qatsync.runtime.state import Root, State


class ModuleCall(ModuleMode):
    """Each call has its own, since threads and torch.compile forbid shared counters.

    It is the ``Context`` of a quantizer.
    """

    def __init__(
        self,
        module: nn.Module,
        name: str,
        root: Root,
        state: State,
        table: Table,
        parent: Self | None,
    ) -> None:
        self.module = module
        self.name = name
        self.root = root
        self.state = state
        self.table = table
        self.parent = parent
        self.compiled: CompiledSites | None = None if parent is None else parent.compiled
        self.input_check: FloatInputCheck | None = None if parent is None else parent.input_check
        self.gpu: GpuForward | None = None if parent is None else parent.gpu
        self.counts: dict[str, int] = {}  # of each kind of op, and each child's calls, so far
        self.sees_callers = True  # whether a hook or a checkpoint could come between it and an op
        self.adapting: list[nn.Module] = []  # PEFT's wrappers around the child that it is calling
        self.checkpointed = False  # whether this forward has itself opened a checkpoint
        self.last_input: tuple[Tensor, Any, Any] | None = None  # see fused_linear.py
        self.traced_layer: tuple[Tensor, DeferredLayer] | None = None

    def resumed(self) -> Self:
        """A call that goes on from here, for a checkpointed part of this forward."""
        call = type(self)(self.module, self.name, self.root, self.state, self.table, None)
        call.counts, call.checkpointed = dict(self.counts), True
        return call

    def is_training(self) -> bool:
        return self.root.training or self.module.training

    def pending(self) -> Tensor | None:
        root = self.root
        observes = (root.training or self.module.training) and not self.state.frozen_ranges
        return root._qatsync_pending if observes else None

    def warn_once(self, key: str, message: str) -> None:
        # Changed layers have many consequences, and one warning names their cause.
        if not has_warned(changed_key(self.state.plan)):
            warn_once(f"{self.state.plan.token}{key}", message)
