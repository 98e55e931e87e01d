"""Convolutions and matrix products: one activation times one weight."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from qatsync.distributed import shards
from qatsync.ops.base import Function, Keywords, LayerCall, MadeOf, Rows, Runner, WeightedOp
from qatsync.ops.sites import OpPlan

BOTH_ACTIVATIONS = "both of its operands are activations"
BOTH_CONSTANTS = "both of its operands are constants"


def over_factors(weight: Tensor, factors: Tensor, axis: int) -> Tensor:
    """A matrix with its outputs on ``axis``, for an input that is multiplied by ``factors``."""
    factors = factors.to(weight.device, weight.dtype).unsqueeze(axis)
    return weight / shards.replicated_among([weight], factors)


@dataclass(frozen=True)
class Layer(WeightedOp):
    def run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        if plan.weight is None:
            return func(*args, **rest)
        if plan.weight.factors is not None:
            args = self._factored(args, runner.input_factors(plan.weight, args[self.weight]))
        if func is F.linear and not rest and (y := runner.fused_linear(plan, args)) is not None:
            return y
        args = self.with_quantized_inputs(runner, plan, args)
        return runner.run_layer(LayerCall(self, plan, func, args, rest))

    def can_absorb_norm(self, args: list[Any], result: Tensor) -> bool:
        """Whether axis 1 of a call's result has its weight's channels, and it takes a bias."""
        weight = args[self.weight]
        if self.bias is None or result.dim() != weight.dim() or weight.dim() < 2:
            return False
        return result.shape[1] == weight.shape[self.axis]  # not so if transposed, with groups

    def _factored(self, args: list[Any], factors: Tensor | None) -> list[Any]:
        if factors is None:
            return args
        args, x, weight = list(args), args[self.data[0]], args[self.weight]
        args[self.data[0]] = x * shards.replicated_among([x], factors.to(x.device, x.dtype))
        args[self.weight] = over_factors(weight, factors, self.axis)
        return args


@dataclass(frozen=True)
class Conv(Layer):
    def macs(self, args: list[Any], result: Any) -> int:
        return result.numel() * args[self.weight].shape[1:].numel()

    def takes_rank(self, rank: int) -> bool:
        return rank >= 2


@dataclass(frozen=True)
class ConvTranspose(Layer):
    def macs(self, args: list[Any], result: Any) -> int:
        return args[0].numel() * args[self.weight].shape[1:].numel()

    def takes_rank(self, rank: int) -> bool:
        return rank >= 2


@dataclass(frozen=True)
class Product(Layer):
    """A layer only if its right operand is a weight, and its left is not."""

    def is_surely_a_layer(self, args: list[Any]) -> bool:
        return isinstance(args[self.weight], nn.Parameter)

    def why_float(
        self, args: list[Any], rest: Keywords, data: MadeOf, weights: list[MadeOf]
    ) -> str:
        (weight,) = weights
        if data is not None and weight is not None:
            return BOTH_CONSTANTS  # as in making a weight from low-rank factors
        if data:
            return "its weight is the left operand"
        if data is None and weight is None:
            return BOTH_ACTIVATIONS
        return super().why_float(args, rest, data, weights)


_PARAMS = dict.fromkeys(["input", "weight", "bias"])
_TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_MATMUL = Product("matmul", dict.fromkeys(["input", "other"]), axis=1)
LINEAR = Layer("linear", _PARAMS, bias=2, modules=(nn.Linear,))
ADDMM = Product("addmm", dict.fromkeys(["input", "mat1", "mat2"]), (1,), weight=2, axis=1)

ROWS: Rows = [
    (
        Conv("conv", _PARAMS, bias=2, modules=(nn.Conv1d, nn.Conv2d, nn.Conv3d)),
        [F.conv1d, F.conv2d, F.conv3d],
    ),
    (
        ConvTranspose("conv_transpose", _PARAMS, bias=2, axis=1, modules=_TRANSPOSED),
        [F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d],
    ),
    (LINEAR, [F.linear]),
    (ADDMM, [torch.addmm, Tensor.addmm]),
    (_MATMUL, [torch.matmul, Tensor.matmul, Tensor.__matmul__]),
    (replace(_MATMUL, params=dict.fromkeys(["input", "mat2"])), [torch.mm, Tensor.mm]),
]
