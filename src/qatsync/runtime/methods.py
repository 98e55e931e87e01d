"""The methods that ``prepare`` puts on a model's instances. Its classes are never touched."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any, Self

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.backends.compiled import CompiledSites
from qatsync.planning.plan import ModulePlan
from qatsync.runtime import fast_path, modes, sync_norm
from qatsync.runtime.float_input_check import FloatInputCheck
from qatsync.runtime.frame import Frame
from qatsync.runtime.state import Root, follow_ranges


class Method(functools.partial):
    """``function(module, root, placed, name, shadowed, ...)``, standing for ``module.<name>``.

    Unlike a closure, a partial follows its module through deepcopy and pickle. ``shadowed`` is the
    instance attribute that it replaced, if there was one.
    """

    def __new__(cls, function: Any, /, *args: Any) -> Self:
        if args:
            module, _, _, name, shadowed = args
            method = None if shadowed else getattr(type(module), name)
            function = (
                _for_class(_source(function), method) if method else _copy(function, shadowed)
            )
        return super().__new__(cls, function, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (_source(self.func),), (self.args, vars(self))

    def __setstate__(self, state: Any) -> None:
        args, attributes = state
        function = Method(self.func, *args).func
        super().__setstate__((function, args, {}, attributes))  # type: ignore[misc]

    @property
    def __name__(self) -> str:
        return self.args[3]


def _source(function: Any) -> Any:
    return getattr(function, "source", function)


def _copy(function: Any, like: Callable[..., Any]) -> Any:
    """``function``, with the signature of ``like`` after the five arguments that are bound.

    torch.compile reads no attribute of a partial, and limits compilations for each code object.
    """
    code = function.__code__.replace()
    copy: Any = FunctionType(code, function.__globals__, None, function.__defaults__)
    copy.source = _source(function)
    with suppress(ValueError, TypeError):  # some callables have no signature
        own = inspect.signature(like)
        bound = [Parameter(f"_bound{n}", Parameter.POSITIONAL_ONLY) for n in range(5)]
        copy.__signature__ = own.replace(parameters=[*bound, *own.parameters.values()])
    return copy


@functools.cache
def _for_class(function: Any, method: Any) -> Any:
    return _copy(function, MethodType(method, object))


def original(module: nn.Module, name: str, shadowed: Any) -> Callable[..., Any]:
    method = getattr(type(module), name) if shadowed is None else None
    is_sync = name == "forward" and isinstance(module, nn.SyncBatchNorm)
    # The interceptor does the syncing, where SyncBatchNorm's own would bypass it and refuse a CPU.
    if method is nn.SyncBatchNorm.forward:
        method, is_sync = private.BatchNorm.forward, False
    bound = shadowed if method is None else functools.partial(method, module)
    return sync_norm.unsynced(module, bound) if is_sync else bound


def run(
    module: nn.Module,
    root: Root,
    module_plan: ModulePlan,
    name: str,
    shadowed: Any,
    /,
    *args: Any,
    **kw: Any,
) -> Any:
    """Call ``forward``, or a method that it calls in turn, under a new frame."""
    outer = modes.current()
    parent = outer if isinstance(outer, Frame) and outer.root is root else None
    if parent is None:
        state, scope = root._qatsync, module_plan.scope
        follow_ranges(root)
        if state.quantizer is not None:
            state.quantizer.enter(root, args, kw)
    elif name != "forward" and parent.module is module:
        return original(module, name, shadowed)(*args, **kw)
    else:
        state, scope = parent.state, parent.scope_of(module_plan)
    table = scope.train if module.training else scope.eval
    frame = Frame(module, module_plan.name, root, state, table, parent)
    if name != "forward":
        frame.counts = dict(table.entries.get(name, {}))
    if parent is None and torch.compiler.is_compiling():
        frame.compiled = CompiledSites()
    if parent is None and _is_evaluating(frame):
        frame.input_check = FloatInputCheck()
    is_simple = parent is not None and shadowed is None and len(args) == 1 and not kw
    if not is_simple or (output := fast_path.run(frame, args[0])) is None:
        output = modes.call_under(frame, outer, original(module, name, shadowed), args, kw)
    if parent is None and frame.compiled is not None:
        frame.compiled.record(root._qatsync_pending)
    if name == "forward":
        frame.check_counts()
    return output


def _is_evaluating(frame: Frame) -> bool:
    training = frame.root.training or frame.module.training
    return not (training or frame.state.quantizer is None or torch.compiler.is_dynamo_compiling())


def train_norm(
    module: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /, mode: bool = True
) -> nn.Module:
    """``train`` for a batch norm, which stays in eval mode while frozen."""
    original(module, name, shadowed)(mode)
    vars(module).pop(WANTED_MODE, None)
    hold_norm(module, root._qatsync.frozen_batch_norm)
    return module


WANTED_MODE = "_qatsync_wanted_mode"


def hold_norm(norm: nn.Module, frozen: bool) -> None:
    """Keep a batch norm in eval mode, or give it back the mode that it was last asked for."""
    if not frozen:
        norm.training = vars(norm).pop(WANTED_MODE, norm.training)
    elif norm.running_mean is not None:
        vars(norm).setdefault(WANTED_MODE, norm.training)
        norm.training = False


def convert(
    module: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """What ``to`` and ``half`` call on the root. Ranges would overflow in half precision."""
    tables = {n: b for n, b in root.named_buffers(recurse=False) if n.startswith("qatsync_")}
    result = private.convert_tensors(module, *args, **kw)
    for key, before in tables.items():
        moved = getattr(root, key)
        if not before.is_floating_point():
            if moved.dtype != before.dtype:
                setattr(root, key, before.to(moved.device))
        elif moved.dtype not in (torch.float32, torch.float64):
            setattr(root, key, before.to(moved.device, torch.float32))
        vars(getattr(root, key)).update(vars(before))  # state_dict.py marks a buffer as checked
    follow_ranges(root)
    return result
