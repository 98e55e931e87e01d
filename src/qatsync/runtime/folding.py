"""Folding a batch norm into the layer before it, while the model runs.

The plan says that a layer's output went only to a batch norm, but a hook or another branch may yet
read it. So the layer is not run when it is called. The batch norm runs it, folded, and any other
reader gets the unfolded result. In eager mode a stand-in tensor does that. Under a compiler the
layer is traced both ways, and the one that nothing reads is dropped.
"""

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.ops.base import LayerCall
from qatsync.ops.sites import Fold
from qatsync.runtime import changes, gathered
from qatsync.runtime.module_call import ModuleCall
from qatsync.runtime.quantizer import Quantizer
from qatsync.runtime.stand_in import DeferredLayer, StandIn, modes_for


def defer(frame: ModuleCall, quantizer: Quantizer, fold: Fold, call: LayerCall) -> Tensor:
    """What to return in place of a layer's output, when a batch norm should come next."""
    owner = _owner(frame, fold) if quantizer.quantizes else None
    if owner is None or call.input.dim() != call.weight.dim():
        return gathered.run(frame, call, quantizer.layer, frame, call, None)
    layer = DeferredLayer(quantizer, frame, call)
    if torch.compiler.is_compiling():
        output = layer.run(None)
        owner.traced_layer = output, layer
        return output
    return layer.stand_in()


def _owner(frame: ModuleCall, fold: Fold) -> ModuleCall | None:
    """The frame that calls both the layer and its batch norm, if the two can be folded now."""
    owner = frame
    for _ in range(fold.up):
        if owner.parent is None or owner.checkpointed or private.has_hooks(owner.module):
            return None
        owner = owner.parent
    norm: nn.Module = owner.module
    for name in fold.path:
        child = private.child_module(norm, name)
        if child is None and not torch.compiler.is_compiling():
            changes.check_once(frame.root)  # deleting a module fires no hook, so it is noticed here
        if child is None or private.has_hooks(child):
            return None
        norm = child
    if owner.checkpointed or not isinstance(norm, private.BatchNorm) or norm.training:
        return None
    return owner


def deferred_layer(frame: ModuleCall, x: Tensor) -> DeferredLayer | None:
    """The layer whose output ``x`` is, if that was left for this batch norm to run."""
    layer = _layer_of(frame, x)
    return layer if layer is not None and layer.modes == modes_for(layer.call.input) else None


def _layer_of(frame: ModuleCall, x: Tensor) -> DeferredLayer | None:
    if not torch.compiler.is_compiling():
        return x.unread_layer() if type(x) is StandIn else None
    owner: ModuleCall | None = frame
    while owner is not None:
        if owner.traced_layer is not None and owner.traced_layer[0] is x:
            return owner.traced_layer[1]
        owner = owner.parent
    return None
