"""What qatsync puts in the place of the methods of PEFT's adapters."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from qatsync.interception import modes
from qatsync.interception.forwards import original
from qatsync.ops import adapters
from qatsync.ops.weight_sources import attribute
from qatsync.planning.plan import ModulePlan
from qatsync.planning.scopes import IN_FLOAT
from qatsync.runtime import methods
from qatsync.runtime.block_window import MEMBER, as_member
from qatsync.runtime.frame import Frame
from qatsync.runtime.notices import warn_once
from qatsync.runtime.state import MARK, Root, is_prepared
from qatsync.runtime.weight_cache import forget_rounded

_OWN = ModulePlan("an adapter", IN_FLOAT)


def run(
    layer: Any, root: Root, plan: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """A layer in float runs as PEFT has it. Any other is called as if there were no wrapper.

    ``plan`` is that of the layer inside.
    """
    outer = modes.current()
    if outer is None and modes.resting() is not None:
        return modes.call_woken(run, layer, root, plan, name, shadowed, *args, **kw)
    if MEMBER in layer.__dict__:
        root, plan = as_member(layer, root, plan, outer, torch.compiler.is_compiling())
    parent = outer if isinstance(outer, Frame) and outer.root is root else None
    state = root._qatsync if parent is None else parent.state
    must_unmerge = layer.disable_adapters and layer.merged
    if state.quantizer is None or must_unmerge or not _is_quantized(plan):
        return methods.run(layer, root, _OWN, name, shadowed, *args, **kw)
    # In a frame of the adapter's own, which keeps its ops from counting as the caller's.
    in_frame = functools.partial(methods.run, layer, root, _OWN, name)
    if parent is None:
        output = in_frame(functools.partial(_run_base, layer), *args, **kw)
    else:
        output = _run_base(layer, *args, **kw)
    for adapter in adapters.active_names(layer) if layer.training else ():
        if isinstance(layer.lora_dropout[adapter], nn.Dropout) and adapter in layer.lora_A:
            output = in_frame(functools.partial(_with_dropout, layer, adapter), args[0], output)
    return output


def merge(
    layer: Any, root: Root, plan: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """PEFT would merge into a tied weight, and so into a layer that never had this adapter."""
    ties, base = getattr(root, "all_tied_weights_keys", {}), layer.get_base_layer()
    key = f"{plan.name}.weight"
    others = [each for pair in ties.items() if key in pair for each in pair if each != key]
    if any(attribute(root, other) is base.weight for other in others):
        base.weight = nn.Parameter(base.weight.detach().clone(), base.weight.requires_grad)
    return rewrite(layer, root, plan, name, shadowed, *args, **kw)


def merge_apart(
    layer: Any, root: Root, plan: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """``merge`` of an adapter that was trained beside the rounded weight, and not inside it."""
    # An adapter that merges in each forward, as attention's does, has been trained that way.
    is_by_hand = not modes.is_inside_a_forward() and root._qatsync.quantizer is not None
    plans = (vars(m)[MARK].args[2] for m in layer.modules() if is_prepared(m))
    if is_by_hand and any(map(_is_quantized, plans)):
        kind = type(layer)
        warn_once(
            f"{root._qatsync.plan.token} merged",
            f"the adapter {kind.__module__}.{kind.__name__} was trained beside the rounded "
            "weight. Merging rounds their sum, which is another model than the one that was "
            "trained. Export the model unmerged, or call qatsync.refresh and train on.",
        )
    return rewrite(layer, root, plan, name, shadowed, *args, **kw)


def rewrite(
    layer: Any, root: Root, _: ModulePlan, name: str, shadowed: Any, /, *args: Any, **kw: Any
) -> Any:
    """``merge`` or ``unmerge``, which write to the weight through ``.data``."""
    forget_rounded(root)
    return original(layer, name, shadowed)(*args, **kw)


def _is_quantized(plan: ModulePlan) -> bool:
    tables = plan.scope.eval.ops
    return any(
        op is not None and op.weight is not None for ops in tables.values() for op in ops.items
    )


def _run_base(layer: Any, /, *args: Any, **kw: Any) -> Any:
    if kw.pop("adapter_names", None) is not None:
        raise ValueError(
            "qatsync cannot take adapter_names=, since each adapter has its own rounded weights. "
            "Use set_adapter, and a batch for each."
        )
    frame = modes.current()
    frame.adapting = [each for each in adapters.chain(layer) if adapters.active_names(each)]
    try:
        return layer.get_base_layer()(*args, **kw)
    finally:
        frame.adapting = []


def _with_dropout(layer: Any, name: str, x: Tensor, output: Tensor) -> Tensor:
    """What dropout changes in the adapter's output. Without rounding, this is float LoRA."""
    down, up = layer.lora_A[name], layer.lora_B[name]
    x = x.to(down.weight.dtype)
    noise = up(down(layer.lora_dropout[name](x) - x) * layer.scaling[name])
    return (output + noise).to(output.dtype)
