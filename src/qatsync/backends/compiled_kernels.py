"""The activation kernels as ops of a compiled graph.

Traced, a quantizer is some forty ops, which take the compiler long and leave a byte of mask for
each element. These keep a bit. They record extremes in ``seen``, a table like ``pending``.
"""

from typing import Any

import torch
from torch import Tensor

from qatsync.backends import kernel_ops
from qatsync.backends.opaque import kernel_op, kernels, one_node
from qatsync.backends.triton.layout import dense


def _quantized(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


@kernel_op(_quantized, writes=("seen",))
def _quantize_pixels(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    ranges: Tensor,
    seen: Tensor | None,
    row: int,
    grid: list[int],
    clamp: list[float] | None,
) -> tuple[Tensor, Tensor]:
    y, bits = results = _quantized(x)
    activation = kernels("activation")
    site = ranges, seen, row, activation.constants(grid[0], grid[1], clamp)
    activation.run(x, y, bits, None, site, bias, other)
    return results


@one_node
def quantized_sum(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    ranges: Tensor,
    seen: Tensor | None,
    row: int,
    grid: list[int],
    clamp: list[float] | None,
) -> Tensor:
    """``dispatch.activation`` of ``x + bias + other``, for channels-last images."""
    return _QuantizedSum.apply(x, bias, other, (ranges, seen, row, grid, clamp))


class _QuantizedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, other: Tensor | None, site: tuple[Any, ...]
    ) -> Tensor:
        y, bits = _quantize_pixels(x, bias if bias is None else bias.contiguous(), other, *site)
        ctx.save_for_backward(bits)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        pixels = kernel_ops.where_set(ctx.saved_tensors[0], grad.permute(0, 2, 3, 1))
        grad, (_, has_bias, has_other, _) = pixels.permute(0, 3, 1, 2), ctx.needs_input_grad
        return grad, grad.sum((0, 2, 3)) if has_bias else None, grad if has_other else None, None


@kernel_op(lambda x, ranges, *_: (torch.empty_like(x), ranges.new_empty(4)), writes=("seen",))
def _gate(
    x: Tensor, ranges: Tensor, seen: Tensor | None, numbers: list[int]
) -> tuple[Tensor, Tensor]:
    x = dense(x)
    y, spans = torch.empty_like(x), ranges.new_empty(4)
    kernels("gated").forward(x, y, None, spans, (ranges, seen, *numbers))
    return y, spans


@kernel_op(lambda grad, x, *_: torch.empty_like(x))
def _gate_backward(grad: Tensor, x: Tensor, spans: Tensor, grid: list[int]) -> Tensor:
    return kernels("gated").backward(grad, dense(x), spans, grid)


@one_node
def silu(x: Tensor, ranges: Tensor, seen: Tensor | None, numbers: list[int]) -> Tensor:
    """``numbers`` are the rows of the gate and of the product, and the ends of their grid."""
    return _SiLU.apply(x, (ranges, seen, numbers))


class _SiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sites: tuple[Any, ...]) -> Tensor:
        y, spans = _gate(x, *sites)
        ctx.save_for_backward(x, spans)
        ctx.grid = sites[-1][2:]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _gate_backward(grad, *ctx.saved_tensors, ctx.grid), None
