"""Folding a batch norm into the layer before it, while the model runs.

The plan says that a layer's output went only to a batch norm, but a hook or another branch may yet
read it. So the layer is not run when it is called. The batch norm runs it, folded, and any other
reader gets the unfolded result. In eager mode a stand-in tensor does that. Under a compiler the
layer is traced both ways, and the one that nothing reads is dropped.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qatsync import _torch_private as private
from qatsync.formats.reference import Norm
from qatsync.ops import Op
from qatsync.planning.plan import Fold, OpPlan

if TYPE_CHECKING:
    from qatsync.runtime.frame import Frame


_EMPTY = torch.empty(0, device="cpu")
_DIM_GETTERS = (Tensor.dim, Tensor.ndim.__get__)  # type: ignore[attr-defined]
Context = tuple[bool, torch.dtype | None]


def _context(x: Tensor) -> Context:
    """Whether gradients are on, and autocast's dtype if that is."""
    kind = "cuda" if x.is_cuda else x.device.type
    casts = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.is_grad_enabled(), torch.get_autocast_dtype(kind) if casts else None


class LayerCall:
    """A call of a weighted op whose inputs are already quantized."""

    def __init__(
        self, frame: "Frame", step: OpPlan, op: Op, func: Any, args: list[Any], rest: dict[str, Any]
    ) -> None:
        self.frame = frame
        self.quantizer = frame.state.quantizer
        self.step = step
        self.op = op
        self.func = func
        self.args = args
        self.rest = rest
        self.context: Context = (True, None)  # set if the layer is left to run later

    def run(self, norm: Norm | None) -> Tensor:
        assert self.quantizer is not None
        op, args = self.op, list(self.args)
        bias = None if op.bias is None else args[op.bias]
        args[op.weight], bias = self.quantizer.parameters(
            self.frame, self.step, args[op.weight], bias, norm
        )
        if op.bias is not None:
            args[op.bias] = bias
        return self.func(*args, **self.rest)


class _StandIn(Tensor):
    """Takes the place of a layer's output, and computes it for whatever asks."""

    layer: LayerCall
    version: int
    output: Tensor | None = None

    def unread_layer(self) -> LayerCall | None:
        """The layer, unless its output exists, in which case it may have been written to."""
        if self.output is not None:
            return None
        if private.tensor_version(self.layer.args[0]) != self.version:
            raise RuntimeError(
                f"qatsync: the input of {self.layer.step.name} was overwritten before its output "
                "was read, on a path that prepare did not see; add an input that takes this path "
                "to more_examples="
            )
        return self.layer

    def settle(self) -> Tensor:
        if (layer := self.unread_layer()) is not None:
            grad, dtype = layer.context
            if grad and not (private.forward_grad_enabled() or torch.is_inference_mode_enabled()):
                raise RuntimeError(
                    f"qatsync: the output of {layer.step.name} went into a reentrant checkpoint or "
                    "an autograd.Function that prepare did not see; turn that on before prepare, "
                    "or pass use_reentrant=False"
                )
            autocast = torch.autocast(layer.args[0].device.type, dtype, dtype is not None)
            with torch.set_grad_enabled(grad), autocast:
                self.output = layer.run(None)
        assert self.output is not None
        return self.output

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _DIM_GETTERS:  # batch norm modules check it
            return dim(args[0])
        return func(*settled(args), **{key: settle(arg) for key, arg in (kwargs or {}).items()})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Reached from outside Python, too late for the layer to run with gradients."""
        found = next(x for x in private.tree_leaves((args, kwargs)) if type(x) is _StandIn)
        message = (
            f"qatsync: TorchScript or C++ code read the output of {found.layer.step.name}, which "
            "is folded into its batch norm, on a path that prepare did not see; add an input that "
            "takes this path to more_examples=, or pass that code a clone()"
        )
        warnings.warn(message, stacklevel=2)  # TorchScript drops the text of an error
        raise RuntimeError(message)


_UNSETTLED = (_StandIn, list, tuple)


def dim(x: Tensor) -> int:
    return x.layer.args[0].dim() if type(x) is _StandIn else x.dim()


def is_computed(value: Any) -> bool:
    """Whether ``value`` is a tensor that can be looked at without running a layer."""
    return isinstance(value, Tensor) and type(value) is not _StandIn


def settle(value: Any) -> Any:
    if type(value) is _StandIn:
        return value.settle()
    if type(value) in (list, tuple) and value and type(value[0]) is not int:
        return type(value)(settled(value))
    return value


def settled(values: Sequence[Any]) -> list[Any]:
    return [settle(value) if type(value) in _UNSETTLED else value for value in values]


def defer(frame: "Frame", fold: Fold, layer: LayerCall) -> Tensor:
    """What to return in place of a layer's output, when a batch norm should come next."""
    owner = _owner(frame, fold)
    x, weight = layer.args[:2]
    if owner is None or x.dim() != weight.dim():
        return layer.run(None)
    layer.context = _context(x)
    if torch.compiler.is_compiling():
        output = layer.run(None)
        owner.traced_layer = output, layer
        return output
    stand_in = private.subclass_of(_StandIn, _EMPTY, torch.is_grad_enabled())
    stand_in.layer, stand_in.version = layer, private.tensor_version(x)
    return stand_in


def _owner(frame: "Frame", fold: Fold) -> "Frame | None":
    """The frame that calls both the layer and its batch norm, if the two can be folded now."""
    quantizer = frame.state.quantizer
    if quantizer is None or not quantizer.quantizes:
        return None
    owner = frame
    for _ in range(fold.up):
        if owner.parent is None or owner.checkpointed or private.has_hooks(owner.module):
            return None
        owner = owner.parent
    norm: nn.Module = owner.module
    for name in fold.path:
        child = private.child_module(norm, name)
        if child is None or private.has_hooks(child):
            return None
        norm = child
    if owner.checkpointed or not isinstance(norm, private.BatchNorm) or norm.training:
        return None
    return owner


def deferred_layer(frame: "Frame", x: Tensor) -> LayerCall | None:
    """The layer whose output ``x`` is, if that was left for this batch norm to run."""
    layer = _layer_of(frame, x)
    return layer if layer is not None and layer.context == _context(layer.args[0]) else None


def _layer_of(frame: "Frame", x: Tensor) -> LayerCall | None:
    if not torch.compiler.is_compiling():
        return x.unread_layer() if type(x) is _StandIn else None
    owner: Frame | None = frame
    while owner is not None:
        if owner.traced_layer is not None and owner.traced_layer[0] is x:
            return owner.traced_layer[1]
        owner = owner.parent
    return None
