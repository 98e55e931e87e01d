"""The interceptor: it numbers the ops of one module call, and runs each under its plan."""

from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.distributed.shards import is_dtensor, local
from qatsync.formats.reference import Clamp
from qatsync.interception import modes
from qatsync.ops.base import Keywords, LayerCall, Op, WeightedOp
from qatsync.ops.elementwise import Arithmetic
from qatsync.ops.norm import BatchNorm
from qatsync.ops.sites import ActivationSite, OpPlan, WeightSite
from qatsync.ops.table import OPS
from qatsync.planning.plan import ModulePlan, Scope
from qatsync.runtime import (
    batch_norm,
    cached_layers,
    folding,
    frozen_linear,
    fused_linear,
    gathered,
    recompute,
    tensor_parallel,
)
from qatsync.runtime.changes import note_trained
from qatsync.runtime.module_call import ModuleCall
from qatsync.runtime.notices import CALL_REFRESH
from qatsync.runtime.quantizer import factors_in
from qatsync.runtime.stand_in import settled
from qatsync.runtime.tables import log_scale_deltas


class Frame(ModuleCall):
    """It is the ``Runner`` of each op."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        op = OPS.get(func)
        if op is not None:
            return self._run_op(op, func, args, kwargs or {})
        if self.compiled is not None:
            self.compiled.sums.next_op(None, func)
        if func in modes.COMPOSITES:
            with self:
                return modes.COMPOSITES[func](*args, **(kwargs or {}))
        if func is private.TRACED_CHECKPOINT:
            return recompute.trace(self, func, args, kwargs or {})
        if func is torch.Tensor.unflatten:
            func = torch.unflatten  # torch 2.11 cannot compile the method from inside a mode
        return self._run_other(func, args, kwargs or {})

    def _run_other(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling() and self.gpu is not None:
            self.gpu.before_other_op(func)
        if self.input_check is None or self.module.training or torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        return self.input_check.run(func, args, kwargs)

    def run_only_op(self, func: Any, args: tuple[Any, ...]) -> Any:
        """The whole forward of a module that is known to call ``func`` and nothing else."""
        if (op := OPS.get(func)) is None:  # someone has replaced the function
            return None
        self.sees_callers = False
        return self._run_op(op, func, args, {})

    def _run_op(self, op: Op, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.compiled is not None:
            func = self.compiled.sums.next_op(op.kind, func)
        if type(op) is BatchNorm:
            if not torch.compiler.is_compiling() and self.gpu is not None:
                self.gpu.met_a_norm = True
            bound, plan = op.bind(args, kwargs)[0], self._next_plan(op)
            output = batch_norm.run(self, plan, bound)
            output = output if plan is None else self.quantize(plan.output, output)
            return self._noted(op, plan, bound, output)
        if op.in_place and batch_norm.is_idle_batch_count(self, args[0]):
            return args[0]
        is_pair = type(op) is Arithmetic and len(args) == 2 and not kwargs
        if is_pair and (folded := folding.fold_arithmetic(self, op, args)) is not None:
            plan = self._next_plan(op)
            output = folded if plan is None else self.quantize(plan.output, folded)
            return self._noted(op, plan, [], output)
        if op.kind not in self.table.ops and not op.is_layer:
            return self._run_other(func, args, kwargs)
        bound, rest = op.bind(settled(args), kwargs)
        plan = self._next_plan(op, bound) if op.counts(bound, rest) else None
        if plan is None:
            return self._run_other(func, args, kwargs)
        if self.state.quantizer is not None:
            if plan.weight is not None and self._is_part_of_a_step():
                note_trained(self.root, self.state.plan.token, plan.weight.name)
            return self._noted(op, plan, bound, self._run_planned(op, plan, func, bound, rest))
        if plan.weight is not None and isinstance(op, WeightedOp) and op.has_one_weight:
            bound[op.weight] = self._tied_to_deltas(bound[op.weight])
        return func(*bound, **rest)

    def _run_planned(self, op: Op, plan: OpPlan, func: Any, args: list[Any], rest: Keywords) -> Any:
        if plan.weight is not None and plan.weight.factors and isinstance(op, WeightedOp):
            output = cached_layers.run(self, LayerCall(op, plan, func, args, rest))
            if output is not None:
                return output
        return op.run(self, plan, func, args, rest)

    def _is_part_of_a_step(self) -> bool:
        """Frozen layers train under no_grad too. A teacher's copy of a trainable one does not."""
        if torch.is_grad_enabled() or not self.root.training:
            return torch.is_grad_enabled()
        parameters = () if torch.compiler.is_compiling() else self.module.parameters()
        return not any(parameter.requires_grad for parameter in parameters)

    def _tied_to_deltas(self, weight: Tensor) -> Tensor:
        """In float too, the log-scale deltas need a gradient: DDP waits for every parameter's."""
        deltas = log_scale_deltas(self.root)
        if deltas is None or not torch.is_grad_enabled() or is_dtensor(weight):
            return weight
        # The sum of no elements is zero, and so is its gradient, whatever the loss.
        return weight + local(deltas)[:0].sum().to(weight)

    def quantizes(self) -> bool:
        return self.state.quantizer is not None and self.state.quantizer.quantizes

    def quantize(
        self,
        site: ActivationSite | None,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor:
        quantizer = self.state.quantizer
        if site is None or quantizer is None:
            return x
        if type(x) is not Tensor and is_dtensor(x):
            return tensor_parallel.activation(self, quantizer, site, x, clamp, in_place)
        gpu = None if torch.compiler.is_compiling() else self.gpu
        if gpu is not None and (y := gpu.quantize(site, x, clamp, in_place)) is not None:
            return y
        return quantizer.activation(self, site, x, clamp, in_place)

    def quantize_weight(self, site: WeightSite, weight: Tensor) -> Tensor:
        quantizer = self.state.quantizer
        if quantizer is not None and is_dtensor(weight):
            return tensor_parallel.weight(self, quantizer, site, weight)
        return weight if quantizer is None else quantizer.weight(self, site, weight, None, None)[0]

    def input_factors(self, site: WeightSite, weight: Tensor) -> Tensor | None:
        return factors_in(self.root, site) if tuple(weight.shape) == site.shape else None

    def run_layer(self, call: LayerCall) -> Tensor:
        quantizer, plan = self.state.quantizer, call.plan
        assert quantizer is not None
        if is_dtensor(call.weight):
            output = gathered.run(self, call, tensor_parallel.layer, self, quantizer, call)
        elif plan.fold is not None:
            return folding.defer(self, quantizer, plan.fold, call)
        elif frozen_linear.takes(self, call):
            output = frozen_linear.run(self, call)
        else:
            output = gathered.run(self, call, quantizer.layer, self, call, None)
        return self.quantize(plan.output, output)

    def fused_linear(self, plan: OpPlan, args: list[Any]) -> Tensor | None:
        output = fused_linear.run(self, self.parent, plan, *args)
        return None if output is None else self.quantize(plan.output, output)

    def fused_silu(self, plan: OpPlan, x: Tensor, in_place: bool) -> Tensor | None:
        quantizer = self.state.quantizer
        return None if quantizer is None else quantizer.fused_silu(self, plan, x, in_place)

    def rounded_silu(self, plan: OpPlan, x: Tensor, in_place: bool) -> Tensor | None:
        quantizer = self.state.quantizer
        return None if quantizer is None else quantizer.rounded_silu(self, plan, x, in_place)

    def _noted(self, op: Op, plan: OpPlan | None, args: list[Any], output: Any) -> Any:
        """Track which tensors are quantized, and warn if a layer's input no longer is."""
        if self.input_check is None or self.module.training or torch.compiler.is_dynamo_compiling():
            return output
        if plan is not None and plan.rounded_before and self.state.quantizer is not None:
            maker = self.input_check.maker(args[op.data[0]])
            if maker:
                self.state.quantizer.note_float_input(self, plan, maker)
        self.input_check.note(output, op.kind if plan is None or plan.output is None else None)
        return output

    def _next_plan(self, op: Op, args: list[Any] | None = None) -> OpPlan | None:
        if self.sees_callers and self.look_around():
            return None
        series = self.table.ops.get(op.kind)
        plan = None if series is None else series.at(self._count(op.kind))
        if plan is None and args and isinstance(op, WeightedOp) and op.is_surely_a_layer(args):
            self._warn(op.kind, "was not met by prepare, so it runs in float")
        return plan

    def _count(self, label: str) -> int:
        index = self.counts.get(label, 0)
        self.counts[label] = index + 1
        return index

    def scope_of(self, child: ModulePlan) -> Scope:
        if torch.compiler.is_compiling() or private.may_be_checkpointed():
            self.look_around()
        if child.name not in self.table.children:
            return child.scope
        scope = self.next_scope(child)
        self.count_child(child)
        return scope

    def next_scope(self, child: ModulePlan) -> Scope:
        """For a child that this table lists."""
        return (
            self.table.children[child.name].at(self.counts.get(f"{child.name}()", 0)) or child.scope
        )

    def count_child(self, child: ModulePlan) -> None:
        # Not counting a child that has one use keeps a checkpoint around it free of side effects.
        if len(self.table.children[child.name].items) != 1:
            self._count(f"{child.name}()")

    def look_around(self) -> bool:
        """Walk the stack, to attach to activation checkpoints. True if a hook is calling.

        Hooks are added and removed freely, so their ops must not shift the module's numbering.
        Nor must those of a graph after a graph break, which were quantized as it was traced.
        """
        if torch.compiler.is_dynamo_compiling():
            return modes.is_tracing_a_hook()
        in_hook = False
        for caller in modes.callers(2):
            code = caller.f_code
            if code is private.HOOK_CALLER or private.runs_a_traced_graph(caller):
                in_hook = True
            elif code.co_filename == private.CHECKPOINT_FILE and not torch.compiler.is_compiling():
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
            self.warn_once(
                f"{self.name}:{kind}",
                f"'{kind}' in {self.name or 'the root module'} {problem}. Give prepare an input "
                f"that takes this path in more_examples=. {CALL_REFRESH}",
            )
