"""A tensor that stands for the output of a layer which has not run yet."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.formats.reference import Norm
from qatsync.ops.base import LayerCall
from qatsync.runtime.autocast import modes_for
from qatsync.runtime.quantizer import Context, Quantizer

_EMPTY = torch.empty(0, device="cpu")
_DIM_GETTERS = (Tensor.dim, Tensor.ndim.__get__)  # type: ignore[attr-defined]


def affine_norm(factor: Tensor, shift: Tensor | None) -> Norm:
    """The batch norm that computes ``x * factor + shift``."""
    gamma, beta = factor.flatten(), None if shift is None else shift.flatten()
    return Norm(torch.zeros_like(gamma), torch.ones_like(gamma), gamma, beta, 0.0)


class DeferredLayer:
    factor: Tensor | None = None  # for each channel, if the output has been multiplied by one
    parameters: dict[str, Any] | None = None  # of its module, if the weight may be rounded ahead

    def __init__(self, quantizer: Quantizer, context: Context, call: LayerCall) -> None:
        self.quantizer, self.context, self.call = quantizer, context, call
        self.name, self.input, self.modes = call.plan.name, call.input, modes_for(call.input)

    def run(self, norm: Norm | None) -> Tensor:
        if norm is None and self.factor is not None:
            norm = affine_norm(self.factor, None)
        return self.quantizer.layer(self.context, self.call, norm)

    def stand_in(self) -> Tensor:
        stand_in = private.subclass_of(StandIn, _EMPTY, torch.is_grad_enabled())
        stand_in.layer, stand_in.version = self, private.tensor_version(self.input)
        return stand_in


class DeferredBias(DeferredLayer):
    """All that is left of a folded convolution, for the quantizer of the clamp after it to add."""

    def __init__(self, layer: DeferredLayer, image: Tensor, bias_rows: Tensor) -> None:
        self.name, self.modes = layer.name, layer.modes
        self.input, self.bias_rows = image, bias_rows

    def run(self, norm: Norm | None) -> Tensor:
        return self.input + self.bias_rows[0].view(-1, 1, 1)


class StandIn(Tensor):
    """Takes the place of a layer's output, and computes it for whatever asks."""

    layer: DeferredLayer
    version: int
    output: Tensor | None = None

    def unread_layer(self) -> DeferredLayer | None:
        """The layer, unless its output exists, in which case it may have been written to."""
        if self.output is not None:
            return None
        if private.tensor_version(self.layer.input) != self.version:
            raise RuntimeError(
                f"qatsync: the input of {self.layer.name} was overwritten before its output "
                "was read, on a path that prepare did not see; add an input that takes this path "
                "to more_examples="
            )
        return self.layer

    def settle(self) -> Tensor:
        if (layer := self.unread_layer()) is not None:
            grad, dtype = layer.modes
            if grad and not (private.forward_grad_enabled() or torch.is_inference_mode_enabled()):
                raise RuntimeError(
                    f"qatsync: the output of {layer.name} went into a reentrant checkpoint or "
                    "an autograd.Function that prepare did not see; turn that on before prepare, "
                    "or pass use_reentrant=False"
                )
            autocast = torch.autocast(layer.input.device.type, dtype, dtype is not None)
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
        found = next(x for x in private.tree_leaves((args, kwargs)) if type(x) is StandIn)
        message = (
            f"qatsync: TorchScript or C++ code read the output of {found.layer.name}, which "
            "is folded into its batch norm, on a path that prepare did not see; add an input that "
            "takes this path to more_examples=, or pass that code a clone()"
        )
        warnings.warn(message, stacklevel=2)  # TorchScript drops the text of an error
        raise RuntimeError(message)


_UNSETTLED = (StandIn, list, tuple)


def dim(x: Tensor) -> int:
    return x.layer.input.dim() if type(x) is StandIn else x.dim()


def is_computed(value: Any) -> bool:
    """Whether ``value`` is a tensor that can be looked at without running a layer."""
    return isinstance(value, Tensor) and type(value) is not StandIn


def settle(value: Any) -> Any:
    if type(value) is StandIn:
        return value.settle()
    if type(value) in (list, tuple) and value and type(value[0]) is not int:
        return type(value)(settled(value))
    return value


def settled(values: Sequence[Any]) -> list[Any]:
    return [settle(value) if type(value) in _UNSETTLED else value for value in values]
