"""The frame of a layer that a PEFT adapter wraps. Wherever it reads its weight, it gets W + BA."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from qatsync.formats.reference import is_transformed
from qatsync.ops import adapters
from qatsync.ops.adapters import LowRank
from qatsync.ops.base import Keywords, LayerCall, Op, WeightedOp
from qatsync.ops.layers import ADDMM, LINEAR
from qatsync.ops.sites import OpPlan
from qatsync.runtime import cached_layers, frozen_linear
from qatsync.runtime.frame import Frame


class AdaptedFrame(Frame):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.adapters: list[nn.Module] = [] if self.parent is None else self.parent.adapting
        self.in_place_of: dict[str, Tensor] = {}  # by parameter name, made on first use
        self.has_read = False

    def resumed(self) -> Self:
        call = super().resumed()
        call.adapters = self.adapters
        return call

    def _replaced(self) -> list[str]:
        """The names of the parameters that ops must not get as they are."""
        return [adapters.parameter_of(layer) for layer in self.adapters]

    def _low_ranks(self, name: str) -> list[LowRank]:
        return adapters.low_ranks(self.adapters, name, _whole)

    def _replacement(self, name: str, weight: Tensor) -> Tensor:
        return adapters.merged(weight, self._low_ranks(name))

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)([self._swapped(each) for each in value])
        for name in self._replaced() if isinstance(value, Tensor) else ():
            if value is getattr(self.module, name):
                if name not in self.in_place_of:
                    self.in_place_of[name], self.has_read = self._replacement(name, value), True
                return self.in_place_of[name]
        return value

    def _run_other(self, func: Any, args: tuple[Any, ...], kwargs: Keywords) -> Any:
        kwargs = {key: self._swapped(value) for key, value in kwargs.items()}
        return super()._run_other(func, self._swapped(args), kwargs)

    def _run_planned(self, op: Op, plan: OpPlan, func: Any, args: list[Any], rest: Keywords) -> Any:
        if not self._is_adapted_product(op, plan, args):
            return super()._run_planned(op, plan, func, self._swapped(args), rest)
        assert isinstance(op, WeightedOp)
        self.has_read, low_ranks = True, self._low_ranks("weight")
        is_plain = len(low_ranks) == 1 and low_ranks[0].magnitude is None
        if is_plain and frozen_linear.takes(self, LayerCall(op, plan, func, args, rest)):
            call = LayerCall(op, plan, func, op.with_quantized_inputs(self, plan, args), rest)
            return self.quantize(plan.output, frozen_linear.run(self, call, low_ranks[0]))

        if (
            y := cached_layers.run(self, LayerCall(op, plan, func, args, rest), low_ranks)
        ) is not None:
            return y

        def layer(_: Tensor) -> Tensor:
            merged = list(args)
            merged[op.weight] = adapters.merged(args[op.weight], low_ranks)
            return op.run(self, plan, func, merged, rest)

        x = args[op.data[0]]
        if plan.fold or torch.compiler.is_compiling() or is_transformed() or not self.is_training():
            return layer(x)
        # Backward merges and rounds again, and stops short of the product.
        return checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)

    def _is_adapted_product(self, op: Any, plan: OpPlan, args: list[Any]) -> bool:
        if plan.weight is None or not (op is LINEAR or op is ADDMM):
            return False
        return "weight" in self._replaced() and args[op.weight] is self.module.weight

    def check_counts(self) -> None:
        super().check_counts()
        if self.adapters and not self.has_read:
            raise RuntimeError(
                f"qatsync cannot add the adapter of {self.name} to its weight, since its forward "
                "gives that parameter to no torch function. Merge the adapter before prepare."
            )


def _whole(module: Any, name: str) -> Tensor:
    """An adapter's matrix that is sharded apart from its layer is whole only in its own forward."""
    weight = getattr(module, name)
    if not hasattr(module, "in_features") or (
        weight.dim() == 2 and not hasattr(weight, "placements")
    ):
        return weight
    device = weight.device
    with torch.autocast(device.type, enabled=False):
        return module(torch.eye(module.in_features, dtype=weight.dtype, device=device)).T
