"""Watching one run of the model: which module calls what, and from which line."""

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path as FilePath
from types import CodeType, FrameType
from typing import Any, cast

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync._examples import copied
from qatsync._trees import all_tensors, tensors_in
from qatsync.capture.bypass import Bypassing, accounted_for
from qatsync.capture.dataflow import DataFlow
from qatsync.capture.graph import Graph, Key, Path, module_of
from qatsync.capture.preserve import parameters_kept, untouched
from qatsync.interception import modes
from qatsync.interception.forwards import can_wrap, original
from qatsync.ops.experts import EXPERTS, StackViews
from qatsync.ops.norm import BatchNorm
from qatsync.ops.table import OPS

Line = tuple[CodeType, int] | None
_NOT_THE_MODEL = tuple(
    f"{folder}{os.sep}"
    for folder in (FilePath(torch.__file__).parent, FilePath(__file__).parents[1])
)


@dataclass
class Call:
    """One call of a module: for each kind of op and each child, the lines that called it."""

    lines: dict[str, list[Line]] = field(default_factory=dict)
    entries: dict[str, dict[str, int]] = field(default_factory=dict)


@dataclass
class Trace:
    graph: Graph
    calls: dict[Path, Call]


class _Outside(modes.ModuleMode):
    """Sees the root's own hooks, which may compute its weight."""

    def __init__(self, flow: DataFlow) -> None:
        self.flow = flow

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with accounted_for():
            return self.flow.run_other("", func, args, kwargs or {}, in_hook=True)


class _Watcher(modes.ModuleMode):
    def __init__(self, module: nn.Module, path: Path, flow: DataFlow, trace: Trace) -> None:
        self.module, self.path, self.flow, self.trace = module, path, flow, trace
        self.call = trace.calls.setdefault(path, Call())
        self.views, self.stacks = StackViews(), dict[str, Key]()
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dim() == 3 and len(parameter) > 1:
                self.views.add(parameter, name)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in modes.COMPOSITES:
            with self:
                return modes.COMPOSITES[func](*args, **kwargs)
        with accounted_for():
            return self._run(func, args, kwargs, modes.callers(1))

    def _run(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], callers: list[FrameType]
    ) -> Any:
        in_hook = any(caller.f_code is private.HOOK_CALLER for caller in callers)
        product = None if in_hook else self.views.product(func, args)
        if product is None or not self.flow.is_data(args[product.data]):
            result = self._run_op(func, args, kwargs, callers, in_hook, None)
            self.views.follow(func, args, kwargs, result)
            return result
        if product.stack not in self.stacks:
            number = self.number(EXPERTS.kind, callers)
            self.stacks[product.stack] = Key(self.path, EXPERTS.kind, number)
        key, stack = self.stacks[product.stack], getattr(self.module, product.stack)
        result = self._run_op(func, args, kwargs, callers, in_hook, key)
        self.flow.note_stack(key, product, stack, args[product.data], result)
        return result

    def _run_op(
        self,
        func: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        callers: list[FrameType],
        in_hook: bool,
        stack: Key | None,
    ) -> Any:
        if (op := OPS.get(func)) is not None:
            bound, rest = op.bind(args, kwargs)
            if op.counts(bound, rest) and not in_hook:
                if isinstance(op, BatchNorm) and bound[1] is not None:
                    # One value per channel has no batch statistics, but is a fine example.
                    bound[5] = bound[5] and bound[0].numel() > bound[0].shape[1]
                key = Key(self.path, op.kind, self.number(op.kind, callers))
                result = self.flow.run_op(key, op, func, bound, rest)
                self.trace.graph.nodes[key].stack = stack
                return result
        module = module_of(self.path)
        return self.flow.run_other(module, func, args, kwargs, in_hook, is_listed=bool(stack))

    def number(self, label: str, callers: list[FrameType]) -> int:
        """Note where a call comes from, and give it the next number of its label."""
        entry_points = _public_methods(cast(Any, type(self.module)))
        for caller in callers:
            if caller.f_code.co_filename == private.CHECKPOINT_FILE:
                self.trace.graph.checkpointing.add(self.path)
            if (name := entry_points.get(caller.f_code)) and name not in self.call.entries:
                self.call.entries[name] = {k: len(v) for k, v in self.call.lines.items()}
        lines = self.call.lines.setdefault(label, [])
        lines.append(_line(callers))
        return len(lines) - 1


def _line(callers: list[FrameType]) -> Line:
    """The model's own line that made a call, or else that of the torch module that did."""
    own = [c for c in callers if not c.f_code.co_filename.startswith(_NOT_THE_MODEL)]
    caller = own[0] if own else callers[-1] if callers else None
    return None if caller is None else (caller.f_code, caller.f_lasti)


@cache
def _public_methods(cls: type) -> dict[CodeType, str]:
    found = {}
    for name in dir(cls):
        method = inspect.getattr_static(cls, name)
        if inspect.isfunction(method) and name[0] != "_" and not hasattr(nn.Module, name):
            found[getattr(inspect.unwrap(method), "__code__", method.__code__)] = name
    return found


def _watched_forward(
    module: nn.Module,
    name: str,
    shadowed: Any,
    flow: DataFlow,
    trace: Trace,
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    outer = modes.current()
    path: Path = ()
    if isinstance(outer, _Watcher):
        path = (*outer.path, (name, outer.number(f"{name}()", modes.callers(1))))
    elif name:
        # Called by another thread or a hook of the root, whose calls have no order.
        path = ((name, -1 - sum(module_of(known) == name for known in list(trace.calls))),)
    forward = original(module, "forward", shadowed)
    before = dict(vars(module))
    flow.passed(path, False, tensors_in((args, kw)))
    output = modes.call_under(_Watcher(module, path, flow, trace), outer, forward, args, kw)
    flow.passed(path, True, tensors_in(output))
    stored = [value for key, value in vars(module).items() if value is not before.get(key)]
    flow.kept(tensors_in(stored))
    return output


def trace(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> Trace:
    """Run the model once in the given mode, leaving it and the example as they were."""
    with _aside(model):
        args, kwargs = copied((args, kwargs))
        model.train(training)
        flow = DataFlow(model, all_tensors((args, kwargs)))
        result = Trace(flow.graph, {})
        for name, module in model.named_modules():
            if can_wrap(module):
                shadowed = vars(module).get("forward")
                vars(module)["forward"] = partial(
                    _watched_forward, module, name, shadowed, flow, result
                )
        with (
            torch.compiler.set_stance("force_eager"),
            torch.jit.optimized_execution(False),  # a fused kernel runs no ATen op
            Bypassing(flow.kept),
        ):
            output = modes.call_under(_Outside(flow), modes.current(), model, args, kwargs)
        flow.finish(all_tensors(output))
    return result


@contextmanager
def _aside(model: nn.Module) -> Iterator[None]:
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        untouched(model),
        parameters_kept(model),
        warnings.catch_warnings(),
    ):
        # Reentrant checkpoints complain of a run without gradients.
        warnings.filterwarnings("ignore", "None of the inputs have requires_grad")
        yield
