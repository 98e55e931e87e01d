"""The activation kernels as ops of a compiled graph.

Traced, a quantizer is some forty ops, which take the compiler long and leave a byte of mask for
each element. These keep a bit. They record extremes in ``seen``, a table like ``pending``.
"""

from typing import Any

import torch
from torch import Tensor

from qatsync.backends import kernel_ops, sums
from qatsync.backends.opaque import kernel_op, kernels, one_node
from qatsync.backends.triton.layout import channel_tiles, dense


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


def _masked(grad: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    channels = int(grad.shape[1])
    parts = grad.new_empty((channel_tiles(channels)[0], channels), dtype=torch.float32)
    return torch.empty_like(grad), parts


@kernel_op(_masked)
def _mask_and_sum(grad: Tensor, bits: Tensor) -> tuple[Tensor, Tensor]:
    results = _masked(grad, bits)
    kernels("bias_gradient").backward(grad, bits, *results)
    return results


@one_node
def quantized_sum(
    total: Tensor,
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    ranges: Tensor,
    seen: Tensor | None,
    row: int,
    grid: list[int],
    clamp: list[float] | None,
) -> Tensor:
    """``dispatch.activation`` of a channels-last image, which was ``x + bias + other``."""
    if not sums.is_unchanged(total):
        x, bias, other = total, None, None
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
        (bits,), (_, has_bias, has_other, _), grad_bias = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
            None,
        )
        if has_bias:
            grad, parts = _mask_and_sum(grad.contiguous(memory_format=torch.channels_last), bits)
            grad_bias = parts.sum(0)
        else:  # traced, it fuses with the backward of a live batch norm
            grad = kernel_ops.where_set(bits, grad.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return grad, grad_bias, grad if has_other else None, None


def _gated(
    x: Tensor, ranges: Tensor, seen: Tensor | None, numbers: list[int], in_row: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    like = ranges[:0] if in_row is None else x
    return torch.empty_like(x), ranges.new_empty(6), torch.empty_like(like, dtype=torch.uint8)


@kernel_op(_gated, writes=("seen",))
def _gate(
    x: Tensor, ranges: Tensor, seen: Tensor | None, numbers: list[int], in_row: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    x = dense(x)
    y, spans, codes = results = _gated(x, ranges, seen, numbers, in_row)
    copy = None if in_row is None else codes
    kernels("gated").forward(x, y, copy, spans, (ranges, seen, *numbers), in_row or 0)
    return results


@kernel_op(lambda grad, x, *_: torch.empty_like(x, dtype=grad.dtype))
def _gate_backward(grad: Tensor, x: Tensor, spans: Tensor, grid: list[int]) -> Tensor:
    return kernels("gated").backward(grad, dense(x), spans, grid)


@one_node
def silu(
    x: Tensor, ranges: Tensor, seen: Tensor | None, numbers: list[int], in_row: int | None
) -> Tensor:
    """``numbers`` are the rows of the gate and of the product, and the ends of their grid.

    If the site in ``in_row`` has just put ``x`` on such a grid, backward keeps only its codes.
    """
    return _SiLU.apply(x, (ranges, seen, numbers, in_row))


class _SiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sites: tuple[Any, ...]) -> Tensor:
        (y, spans, codes), (_, _, numbers, in_row) = _gate(x, *sites), sites
        ctx.save_for_backward(x if in_row is None else codes, spans)
        ctx.grid = numbers[2:]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, spans = ctx.saved_tensors
        return _gate_backward(grad, x, spans, ctx.grid), None
