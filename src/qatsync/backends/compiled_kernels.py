"""The activation kernels as ops of a compiled graph.

Traced, a quantizer is some forty ops, which take the compiler long and leave a byte of mask for
each element. These keep a bit. They record extremes in ``seen``, a table like ``pending``.
"""

from typing import Any

import torch
from torch import Tensor

from qatsync.backends import kernel_ops, sums
from qatsync.backends.opaque import kernel_op, kernels, one_node
from qatsync.backends.triton.layout import channel_tiles


def bits_for(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


def parts_for(grad: Tensor) -> Tensor:
    """Room for the partial sums of a bias's gradient."""
    channels = int(grad.shape[1])
    return grad.new_empty((channel_tiles(channels)[0], channels), dtype=torch.float32)


def as_pixels(grad: Tensor) -> Tensor:
    return grad.contiguous(memory_format=torch.channels_last)


def _quantized(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), bits_for(x)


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
    return torch.empty_like(grad), parts_for(grad)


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
            grad, parts = _mask_and_sum(as_pixels(grad), bits)
            grad_bias = parts.sum(0)
        else:  # traced, it fuses with the backward of a live batch norm
            grad = kernel_ops.where_set(bits, grad.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return grad, grad_bias, grad if has_other else None, None
