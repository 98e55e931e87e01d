"""The SiLU kernels as ops of a compiled graph. ``seen`` is as in ``compiled_kernels.py``."""

from typing import Any

import torch
from torch import Tensor

from qatsync.backends import stamps
from qatsync.backends.compiled_kernels import as_pixels, bits_for, image_and_bias_like, terms_of
from qatsync.backends.opaque import kernel_op, kernels, one_node
from qatsync.backends.triton.layout import dense


def _gated(x: Tensor, ranges: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), ranges.new_empty(4)


@kernel_op(_gated, writes=("seen",))
def _gate(
    x: Tensor, ranges: Tensor, seen: Tensor | None, rows: list[int], grid: list[int]
) -> tuple[Tensor, Tensor]:
    x = dense(x)
    y, spans = results = _gated(x, ranges)
    kernels("gated").forward(x, y, None, spans, (ranges, seen, *rows, *grid))
    return results


@kernel_op(lambda grad, x, *_: torch.empty_like(x, dtype=grad.dtype))
def _gate_backward(grad: Tensor, x: Tensor, spans: Tensor, grid: list[int]) -> Tensor:
    return kernels("gated").backward(grad, dense(x), spans, grid)


@one_node
def silu(
    x: Tensor, ranges: Tensor, seen: Tensor | None, rows: list[int], grid: list[int]
) -> Tensor:
    """``rows`` are those of the gate and of the product, and ``grid`` has the ends of theirs."""
    return _SiLU.apply(x, (ranges, seen, rows, grid))


class _SiLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sites: tuple[Any, ...]) -> Tensor:
        y, spans = _gate(x, *sites)
        ctx.save_for_backward(x, spans)
        ctx.grid = sites[-1]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, spans = ctx.saved_tensors
        return _gate_backward(grad, x, spans, ctx.grid), None


def _coded(x: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    codes, slopes = torch.empty_like(x, dtype=torch.uint8), x.new_empty(512, dtype=torch.float32)
    return torch.empty_like(x), codes, bits_for(x), slopes


@kernel_op(_coded, writes=("seen",))
def _gate_codes(
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    ranges: Tensor,
    seen: Tensor | None,
    rows: list[int],
    grid: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    results = _coded(x)
    kernels("gated_codes").forward((x, bias, other), results, ranges, seen, rows, grid)
    return results


@kernel_op(image_and_bias_like)
def _gate_codes_backward(
    grad: Tensor, codes: Tensor, bits: Tensor, slopes: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor]:
    out, grad_bias = results = image_and_bias_like(grad)
    if has_bias:
        kernels("bias_gradient").backward(grad, bits, out, grad_bias, silu=(codes, slopes))
    else:
        kernels("gated_codes").backward(grad, out, codes, bits, slopes)
    return results


@one_node
def silu_of_sum(
    total: Tensor,
    x: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    ranges: Tensor,
    seen: Tensor | None,
    rows: list[int],
    grid: list[int],
) -> Tensor:
    """``silu`` of ``quantized_sum``, whose site has 8 bits and is the first of ``rows``."""
    return _SiLUOfSum.apply(*terms_of(total, x, bias, other), (ranges, seen, rows, grid))


class _SiLUOfSum(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        other: Tensor | None,
        total: Tensor | None,
        hooks: list[stamps.Hooks],
        sites: tuple[Any, ...],
    ) -> Tensor:
        y, *kept = _gate_codes(x, bias if bias is None else bias.contiguous(), other, *sites)
        ctx.save_for_backward(*kept)
        ctx.hooks = hooks
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (codes, bits, slopes), (has_bias, has_other) = ctx.saved_tensors, ctx.needs_input_grad[1:3]
        grad, grad_bias = _gate_codes_backward(as_pixels(grad), codes, bits, slopes, has_bias)
        if any(ctx.hooks):
            return None, None, None, grad, None, None
        return grad, grad_bias if has_bias else None, grad if has_other else None, None, None, None
