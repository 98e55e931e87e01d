"""Folding a batch norm into the layer before it, while the model runs.

The plan says that a layer's output went only to a batch norm, but a hook or another branch may yet
read it. So the layer is not run when it is called. The batch norm runs it, folded, and any other
reader gets the unfolded result. In eager mode a stand-in tensor does that. Under a compiler the
layer is traced both ways, and the one that nothing reads is dropped.
"""

from typing import Any

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.formats.reference import Norm
from qatsync.ops.base import LayerCall, Op
from qatsync.ops.norm import is_per_channel
from qatsync.ops.sites import Fold
from qatsync.runtime import changes, gathered
from qatsync.runtime.autocast import modes_for
from qatsync.runtime.module_call import ModuleCall
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.stand_in import DeferredLayer, StandIn, affine_norm
from qatsync.runtime.state import root_of


class _GatheredLayer(DeferredLayer):
    """Folded too, a weight that FSDP frees must not be kept in its rounded form."""

    context: ModuleCall

    def run(self, norm: Norm | None) -> Tensor:
        return gathered.run(self.context, self.call, super().run, norm)


def defer(frame: ModuleCall, quantizer: Quantizer, fold: Fold, call: LayerCall) -> Tensor:
    """What to return in place of a layer's output, when a batch norm should come next."""
    can_fold = quantizer.quantizes and (call.op.axis == 0 or quantizer.folds_transposed)
    owner = owner_above(frame, fold) if can_fold else None
    if owner is None or call.input.dim() != call.weight.dim():
        return gathered.run(frame, call, quantizer.layer, frame, call, None)
    return _postponed(_GatheredLayer(quantizer, frame, call), owner)


def _postponed(layer: DeferredLayer, owner: ModuleCall) -> Tensor:
    if torch.compiler.is_compiling():
        output = layer.run(None)
        owner.traced_layer = output, layer
        return output
    return layer.stand_in()


def owner_above(frame: ModuleCall, fold: Fold, height: int = 0) -> ModuleCall | None:
    """The frame that calls both the layer and its batch norm, if the two can be folded now.

    ``frame`` is ``height`` callers out from the layer's own.
    """
    owner = frame
    for _ in range(fold.up - height):
        if owner.parent is None or owner.checkpointed or private.has_hooks(owner.module):
            return None
        owner = owner.parent
    norm: nn.Module = owner.module
    for name in fold.path:
        child = private.child_module(norm, name)
        if child is None and not torch.compiler.is_compiling():
            # Deleting a module fires no hook, so it is noticed here.
            changes.check_once(root_of(frame.module))
        if child is None or private.has_hooks(child):
            return None
        norm = child
    is_frozen = not norm.training if isinstance(norm, private.BatchNorm) else fold.any_spelling
    return owner if is_frozen and not owner.checkpointed else None


def deferred_layer(frame: ModuleCall, x: Tensor) -> DeferredLayer | None:
    """The layer whose output ``x`` is, if that was left for this batch norm to run."""
    layer = _layer_of(frame, x)
    return layer if layer is not None and layer.factor is None else None


def fold_arithmetic(frame: ModuleCall, op: Op, args: tuple[Any, ...]) -> Tensor | None:
    """The result, if this is either half of ``x * factor + shift`` on a deferred layer's output."""
    for x, constant in (args, args[::-1]):
        layer = _layer_of(frame, x)
        if layer is None or not _takes(layer, op, constant):
            continue
        if layer.factor is not None:
            return layer.run(affine_norm(layer.factor, constant))
        scaled = _GatheredLayer(layer.quantizer, layer.context, layer.call)
        scaled.factor = constant.clone()  # it may be written to before the shift comes
        return _postponed(scaled, _holder(frame, x) or frame)
    return None


def _takes(layer: DeferredLayer, op: Op, constant: Any) -> bool:
    call, fold = layer.call, layer.call.plan.fold
    is_next = op.kind == ("mul" if layer.factor is None else "add") and not op.in_place
    if fold is None or not fold.any_spelling or not is_next or type(constant) is StandIn:
        return False
    return is_per_channel(constant, call.weight.shape[call.op.axis], call.weight.dim())


def _layer_of(frame: ModuleCall, x: Any) -> DeferredLayer | None:
    if not torch.compiler.is_compiling():
        layer = x.unread_layer() if type(x) is StandIn else None
    else:
        owner = _holder(frame, x)
        layer = None if owner is None or owner.traced_layer is None else owner.traced_layer[1]
    if layer is None or type(layer) not in (DeferredLayer, _GatheredLayer):
        return None
    return layer if layer.modes == modes_for(layer.input) else None


def _holder(frame: ModuleCall, x: Any) -> ModuleCall | None:
    """Under a compiler: the frame that knows which layer made ``x``."""
    owner: ModuleCall | None = frame
    while owner is not None and (owner.traced_layer is None or owner.traced_layer[0] is not x):
        owner = owner.parent
    return owner
