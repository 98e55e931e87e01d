"""The methods that ``prepare`` puts on a model's instances. Its classes are never touched."""

from contextlib import closing, nullcontext
from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.backends.compiled import CompiledSites
from qatsync.capture.preserve import WANTED_MODE
from qatsync.interception import modes
from qatsync.interception.forwards import original
from qatsync.ops.experts import EXPERTS
from qatsync.ops.table import OPS
from qatsync.planning.plan import ModulePlan
from qatsync.runtime import (
    cached_calls,
    changes,
    compiled_blocks,
    fast_path,
    gpu_layers,
    hugging_face,
    meta,
    unwatched,
)
from qatsync.runtime.adapted import AdaptedFrame
from qatsync.runtime.block_window import MEMBER, as_member
from qatsync.runtime.experts import ExpertsFrame
from qatsync.runtime.float_input_check import FloatInputCheck
from qatsync.runtime.frame import Frame
from qatsync.runtime.freezing import hold_norm, warn_of_reset
from qatsync.runtime.gpu_forward import GpuForward
from qatsync.runtime.state import MARK, Root
from qatsync.runtime.tables import follow_ranges
from qatsync.runtime.weight_cache import caching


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
    outer, is_eager = modes.current(), not torch.compiler.is_compiling()
    if MEMBER in module.__dict__:
        root, module_plan = as_member(module, root, module_plan, outer, not is_eager)
    is_simple = is_eager and shadowed is None and len(args) == 1 and not kw
    if outer is None and is_eager and (resting := modes.resting()) is not None:
        y = gpu_layers.run(resting, module, root, module_plan, args[0], True) if is_simple else None
        if y is not None:
            return y
        is_plain = resting.root is root and shadowed is None
        if is_plain and unwatched.runs_while_resting(module, module_plan):
            return getattr(type(module), name)(module, *args, **kw)
        return modes.call_woken(run, module, root, module_plan, name, shadowed, *args, **kw)
    is_traced_child = not is_eager and type(outer) is Frame and outer.root is root
    if is_traced_child and shadowed is None and unwatched.shares_frame(outer, module, module_plan):
        return getattr(type(module), name)(module, *args, **kw)
    if is_simple and (y := gpu_layers.run(outer, module, root, module_plan, args[0])) is not None:
        return y
    is_alone = outer is None and name == "forward" and shadowed is None
    if is_alone and (forward := cached_calls.direct(module, root, module_plan)) is not None:
        return forward(*args, **kw)
    parent = outer if isinstance(outer, Frame) and outer.root is root else None
    if parent is None:
        state, scope = root._qatsync, module_plan.scope
        if is_eager:
            root._qatsync_registration.before_forward()
        follow_ranges(root)
        if is_eager and root in changes.edited:
            changes.check_layers(root)
        if name == "forward" and (graphs := _graphs_for(module, root)) is not None:
            return graphs.run(vars(root)[MARK], args, kw)
        if state.quantizer is not None:
            state.quantizer.enter(root, args, kw)
    elif name != "forward" and parent.module is module:
        return original(module, name, shadowed)(*args, **kw)
    else:
        state, scope = parent.state, parent.scope_of(module_plan)
    if parent and shadowed and (block := private.compiled_original(module)) is not None:
        return compiled_blocks.call(block, shadowed, *args, **kw)
    table = scope.train if module.training else scope.eval
    kind = AdaptedFrame if parent is not None and parent.adapting else Frame
    if EXPERTS.kind in table.ops and state.quantizer is not None:
        kind = ExpertsFrame
    frame = kind(module, module_plan.name, root, state, table, parent)
    if name != "forward":
        frame.counts = dict(table.entries.get(name, {}))
    if not is_eager and frame.compiled is None:
        _see_every_op()
    if parent is None and not is_eager:
        frame.compiled = CompiledSites()
    if parent is None and _is_evaluating(frame) and state.plan.sites:
        frame.input_check = FloatInputCheck()
    is_whole = is_eager and parent is None and module is root
    if is_whole and private.compiler_callback() is None and (gpu := GpuForward.of(root)):
        frame.gpu = gpu
        with closing(gpu):
            output = modes.call_under(frame, outer, original(module, name, shadowed), args, kw)
    elif is_eager and unwatched.may_rest(frame):
        call = original(module, name, shadowed), *args
        output = modes.call_under(frame, outer, modes.call_resting, call, kw)
    elif parent is None or not is_simple or (output := fast_path.run(frame, args[0])) is None:
        output = modes.call_under(frame, outer, original(module, name, shadowed), args, kw)
    if parent is None and frame.compiled is not None:
        frame.compiled.record(root._qatsync_pending)
    if name == "forward":
        frame.check_counts()
    if outer is None and module is not root:
        hugging_face.as_input_of_the_head(root, output)
    return output


@private.run_while_tracing
def _see_every_op() -> None:
    private.show_to_traced_modes(OPS)


def _graphs_for(module: nn.Module, root: Root) -> Any:
    """What ``use_cuda_graphs`` has left on the model, if it takes this call."""
    graphs = None if torch.compiler.is_compiling() else vars(root).get("_qatsync_graphs")
    return graphs if graphs is not None and graphs.takes(module) else None


def _is_evaluating(frame: Frame) -> bool:
    training = frame.root.training or frame.module.training
    return not (training or frame.state.quantizer is None or torch.compiler.is_dynamo_compiling())


def generate(
    module: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """A language model's ``generate``, which would round every weight again for each token."""
    with nullcontext() if torch.compiler.is_compiling() else caching([root]):
        return original(module, name, shadowed)(*args, **kw)


def train_norm(
    module: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /, mode: bool = True
) -> nn.Module:
    """``train`` for a batch norm, which stays in eval mode while frozen."""
    original(module, name, shadowed)(mode)
    vars(module).pop(WANTED_MODE, None)
    hold_norm(module, root._qatsync.frozen_batch_norm)
    return module


def reset_norm(module: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /) -> None:
    """``reset_running_stats``. No forward would fill in the statistics of a frozen norm again."""
    if WANTED_MODE in vars(module) and not root.qatsync_ranges.is_meta:
        warn_of_reset(root, "They are kept as they were.")
    else:
        original(module, name, shadowed)()


def convert(
    module: nn.Module, root: Root, _: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """What ``to`` and ``half`` call on the root. Ranges would overflow in half precision."""
    tables = meta.own_buffers(root)
    result = private.convert_tensors(module, *args, **kw)
    meta.after_conversion(root, tables)
    for key, before in tables.items():
        moved = getattr(root, key)
        if before.is_meta and not moved.is_meta:
            continue
        if not before.is_floating_point():
            if moved.dtype != before.dtype:
                setattr(root, key, before.to(moved.device))
        elif moved.dtype not in (torch.float32, torch.float64):
            setattr(root, key, before.to(moved.device, torch.float32))
        vars(getattr(root, key)).update(vars(before))  # state_dict.py marks a buffer as checked
    follow_ranges(root)
    return result
