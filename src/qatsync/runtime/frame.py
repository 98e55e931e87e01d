"""The interceptor: it numbers the ops of one module call, and looks up the step for each."""

from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync import ops
from qatsync.backends.compiled import CompiledSites
from qatsync.planning.plan import ModulePlan, OpPlan, Scope, Table
from qatsync.runtime import folding, modes, recompute, steps
from qatsync.runtime.float_input_check import FloatInputCheck
from qatsync.runtime.notices import warn_once
from qatsync.runtime.state import Root, State


class Frame(modes.ModuleMode):
    """Each call has a frame of its own, since threads and torch.compile forbid shared counters."""

    def __init__(
        self,
        module: nn.Module,
        name: str,
        root: Root,
        state: State,
        table: Table,
        parent: "Frame | None",
    ) -> None:
        self.module = module
        self.name = name
        self.root = root
        self.state = state
        self.table = table
        self.parent = parent
        self.compiled: CompiledSites | None = None if parent is None else parent.compiled
        self.input_check: FloatInputCheck | None = None if parent is None else parent.input_check
        self.counts: dict[str, int] = {}
        self.sees_callers = True  # whether a hook or a checkpoint could come between it and an op
        self.checkpointed = False  # whether this forward has itself opened a checkpoint
        self.traced_layer: tuple[torch.Tensor, folding.LayerCall] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op = ops.OPS.get(func)
        if op is not None:
            return self._run_op(op, func, args, kwargs or {})
        if func in modes.COMPOSITES:
            with self:
                return modes.COMPOSITES[func](*args, **(kwargs or {}))
        if func is private.TRACED_CHECKPOINT:
            return recompute.trace(self, func, args, kwargs or {})
        if func is torch.Tensor.unflatten:
            func = torch.unflatten  # torch 2.11 cannot compile the method from inside a mode
        return self._run_other(func, args, kwargs or {})

    def _run_other(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.input_check is None or self.module.training or torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        return self.input_check.run(func, args, kwargs)

    def run_only_op(self, func: Any, args: tuple[Any, ...]) -> Any:
        """The whole forward of a module that is known to call ``func`` and nothing else."""
        if (op := ops.OPS.get(func)) is None:  # someone has replaced the function
            return None
        self.sees_callers = False
        return self._run_op(op, func, args, {})

    def resumed(self) -> "Frame":
        """A frame that goes on from here, for a checkpointed part of this forward."""
        frame = Frame(self.module, self.name, self.root, self.state, self.table, None)
        frame.counts, frame.checkpointed = dict(self.counts), True
        return frame

    def _run_op(self, op: ops.Op, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.role == "norm":
            bound, _ = ops.bind(op, args, kwargs)
            step = self._next_step(op)
            return self._noted(op, step, bound, steps.batch_norm(self, step, bound))
        if op.in_place and steps.is_idle_batch_count(self, args[0]):
            return args[0]
        if op.kind not in self.table.ops and op.role not in ("weighted", "recurrent"):
            return self._run_other(func, args, kwargs)
        bound, rest = ops.bind(op, folding.settled(args), kwargs)
        step = self._next_step(op, bound) if ops.counts(op, bound, rest) else None
        if step is None:
            return self._run_other(func, args, kwargs)
        if self.state.quantizer is not None:
            output = steps.BY_ROLE[op.role](self, step, op, func, bound, rest)
            return self._noted(op, step, bound, output)
        if step.weight is not None:
            bound = steps.with_idle_deltas(self, op, bound)
        return func(*bound, **rest)

    def _noted(self, op: ops.Op, step: OpPlan | None, args: list[Any], output: Any) -> Any:
        """Follow which tensors are quantized, and speak up if a layer was wrong to rely on it."""
        if self.input_check is None or self.module.training or torch.compiler.is_dynamo_compiling():
            return output
        maker = self.input_check.maker(args[op.data[0]])
        if maker and step is not None and step.rounded_before and self.state.quantizer:
            self.state.quantizer.note_float_input(self, step, maker)
        self.input_check.note(output, op.kind if step is None or step.output is None else None)
        return output

    def _next_step(self, op: ops.Op, args: list[Any] | None = None) -> OpPlan | None:
        if self.sees_callers and self.look_around():
            return None
        series = self.table.ops.get(op.kind)
        step = None if series is None else series.at(self._count(op.kind))
        if step is None and args is not None and ops.has_weight(op, args):
            self._warn(op.kind, "was not met by prepare, so it runs in float")
        return step

    def _count(self, label: str) -> int:
        index = self.counts.get(label, 0)
        self.counts[label] = index + 1
        return index

    def scope_of(self, child: ModulePlan) -> Scope:
        self.look_around()
        series = self.table.children.get(child.name)
        if series is None:
            return child.scope
        # Not counting a child that has one use keeps a checkpoint around it free of side effects.
        index = 0 if len(series.items) == 1 else self._count(f"{child.name}()")
        return series.at(index) or child.scope

    def look_around(self) -> bool:
        """Make any checkpoint opened by this forward repeat it rightly; say if a hook is calling.

        Hooks come and go, so their ops must not take the numbers of the module's own.
        """
        if torch.compiler.is_compiling():
            return False
        in_hook = False
        for caller in modes.callers(2):
            code = caller.f_code
            if code is private.HOOK_CALLER:
                in_hook = True
            elif code.co_filename == private.CHECKPOINT_FILE:
                recompute.join(self, caller)
        return in_hook

    def check_counts(self) -> None:
        """Ops are told apart by number, so one more or fewer may have shifted the others."""
        if self.table.problem:
            self._warn("forward", self.table.problem)
        for kind, series in self.table.ops.items():
            count = self.counts.get(kind, 0)
            if count and not series.loop and count not in series.lengths:
                self._warn(
                    kind,
                    f"ran {count} times, which prepare did not see, so some of these calls run "
                    "in float or with each other's ranges",
                )

    def _warn(self, kind: str, problem: str) -> None:
        if self.state.quantizer is not None:
            warn_once(
                f"{self.state.plan.token}{self.name}:{kind}",
                f"'{kind}' in {self.name or 'the root module'} {problem}. Prepare the model with "
                "an input that takes this path in more_examples=, after any change to its layers.",
            )
