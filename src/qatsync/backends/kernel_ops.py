"""Triton kernels as functions from tensors to new tensors, with no autograd of their own.

Each is called directly in eager mode, and is one op in a compiled graph. ``grids.py`` says what a
``grid`` is.
"""

from typing import Any

import torch
from torch import Tensor

from qatsync.backends.opaque import kernel_op, kernels
from qatsync.formats.ranges import NOTHING


def _per_row(weight: Tensor, grid: list[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return weight.new_empty(weight.numel() // grid[0], dtype=dtype)


def _rounded(
    weight: Tensor, ratio: Tensor | None, pinned: Tensor | None, grid: list[int], dtype: torch.dtype
) -> list[Tensor]:
    out = torch.empty_like(weight, dtype=dtype)
    return [out] if ratio is None and pinned is None else [out, _per_row(weight, grid)]


@kernel_op(_rounded)
def round_weight(
    weight: Tensor, ratio: Tensor | None, pinned: Tensor | None, grid: list[int], dtype: torch.dtype
) -> list[Tensor]:
    """The rounded weight, and its scales unless they follow from the weight alone."""
    results = _rounded(weight, ratio, pinned, grid, dtype)
    scales = results[1] if len(results) > 1 else None
    kernels("rows").forward(weight, ratio, pinned, (results[0], scales, None, None), grid)
    return results


@kernel_op(lambda grad, weight, *_: grad.new_empty(grad.shape[0], weight.shape[1]))
def times_rounded(grad: Tensor, weight: Tensor, scales: Tensor | None, grid: list[int]) -> Tensor:
    """``grad @ rounded weight``. As two ops, the compiler would keep the forward's copy for it."""
    rounded = torch.empty_like(weight, dtype=grad.dtype)
    kernels("rows").forward(weight, None, scales, (rounded, None, None, None), grid)
    return torch.mm(grad, rounded, out=grad.new_empty(grad.shape[0], weight.shape[1]))


def _gradients(grad: Tensor, weight: Tensor, scales: Tensor, grid: list[int]) -> list[Tensor]:
    return [torch.empty_like(weight), _per_row(weight, grid)]


@kernel_op(_gradients)
def weight_gradients(grad: Tensor, weight: Tensor, scales: Tensor, grid: list[int]) -> list[Tensor]:
    """From the rounded weight's gradient: the weight's, and that of each scale's logarithm."""
    out, sums = _gradients(grad, weight, scales, grid)
    if grad.stride() != weight.stride():
        grad = out.copy_(grad)
    kernels("rows").backward(grad, weight, scales, out, sums, grid)
    return [out, sums]


def _folded(weight: Tensor, *rest: Any) -> list[Tensor]:
    dtype = rest[-1]
    return [torch.empty_like(weight, dtype=dtype), weight.new_empty(weight.shape[0], dtype=dtype)]


@kernel_op(_folded)
def fold(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    qmax: int | None,
    dtype: torch.dtype,
) -> list[Tensor]:
    """The weight and the bias with a batch norm folded in. With ``qmax`` it rounds first."""
    results = _folded(weight, dtype)
    kernels("folding").forward((weight, bias, mean, var, gamma, beta, *results), eps, qmax)
    return results


def _fold_gradients(
    weight: Tensor, bias: Tensor | None, mean: Tensor, var: Tensor, *rest: Any
) -> list[Tensor]:
    return [torch.empty_like(each) for each in (weight, bias, *rest[:2]) if each is not None]


@kernel_op(_fold_gradients)
def fold_gradients(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    grad: Tensor,
    grad_shift: Tensor,
    eps: float,
    qmax: int | None,
) -> list[Tensor]:
    """Those of the weight, the bias, gamma and beta, leaving out any that the layer lacks."""
    layout = torch.contiguous_format if weight.is_contiguous() else torch.channels_last
    given = grad.contiguous(memory_format=layout), grad_shift.contiguous()
    grads = [None if v is None else torch.empty_like(v) for v in (weight, bias, gamma, beta)]
    kernels("folding").backward((weight, bias, mean, var, gamma, *given, *grads), eps, qmax)
    return [each for each in grads if each is not None]


def can_clip(ranges: Tensor | None, grid: list[int]) -> bool:
    """In a token's own range only a zero point, by being rounded, pushes a value off the grid."""
    return ranges is not None or grid[0] == 0


def _encoded(x: Tensor, ranges: Tensor | None, row: int, grid: list[int]) -> list[Tensor]:
    return [
        x.new_empty(x.shape, dtype=torch.int8),
        x.new_empty((x.numel() // x.shape[-1], 4), dtype=torch.float32),
        x.new_empty(x.numel() // 8 if can_clip(ranges, grid) else 0, dtype=torch.uint8),
    ]


@kernel_op(_encoded)
def encode(x: Tensor, ranges: Tensor | None, row: int, grid: list[int]) -> list[Tensor]:
    """Tokens as int8 codes, a table, and a bit for each element that was not clipped.

    The table has ``(scale, offset, least, greatest)`` for each token, whose values are
    ``(codes + offset) * scale``. The scale is NaN if one of them was not finite.
    Without ``ranges`` each token has its own.
    """
    return encode_and_observe(x, ranges, None, row, grid)


def encode_and_observe(
    x: Tensor, ranges: Tensor | None, pending: Tensor | None, row: int, grid: list[int]
) -> list[Tensor]:
    """For eager mode. The compiler merges equal calls only of an op that writes to nothing."""
    codes, table, bits = results = _encoded(x, ranges, row, grid)
    outputs = codes, table, bits if can_clip(ranges, grid) else None
    kernels("tokens").encode(x.contiguous(), outputs, (ranges, pending, row), grid)
    return results


@kernel_op(lambda tables: tables[0].new_empty(len(tables), 2))
def extremes_of(tables: list[Tensor]) -> Tensor:
    """A row of ``reference.extremes`` for each of some equally long tables of ``encode``."""
    sides = torch.stack(tables)[..., 2:]
    sides[..., 0].neg_()
    return sides.nan_to_num(NOTHING, NOTHING, NOTHING).amax(1)


@kernel_op(lambda codes, table, dtype: torch.empty_like(codes, dtype=dtype))
def decode(codes: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
    out = torch.empty_like(codes, dtype=dtype)
    kernels("tokens").decode(codes, table, out)
    return out


def where_set(bits: Tensor, grad: Tensor) -> Tensor:
    """The gradient where its bit is set, in ops that the compiler fuses with their neighbours."""
    places = torch.arange(8, device=bits.device, dtype=torch.uint8)
    passes = ((bits[:, None] >> places) & 1).flatten()[: grad.numel()]
    return torch.where(passes.view(grad.shape) != 0, grad, 0.0)


def _multiplied(codes: Tensor, table: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    dtype, keeps = rest[-2:]
    y = codes.new_empty((*codes.shape[:-1], weight.shape[0]), dtype=dtype)
    scales = table.new_empty(weight.shape[0])
    return [y, scales, torch.empty_like(weight, dtype=dtype)] if keeps else [y, scales]


@kernel_op(_multiplied)
def integer_linear(
    codes: Tensor,
    table: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ratio: Tensor | None,
    pinned: Tensor | None,
    grid: list[int],
    has_offsets: bool,
    dtype: torch.dtype,
    keeps: bool,
) -> list[Tensor]:
    """The output for what ``encode`` gave, the weight's scales, and if it ``keeps``, its values."""
    results = _multiplied(codes, table, weight, dtype, keeps)
    y, scales, values = results if keeps else (*results, None)
    weight_codes = torch.empty_like(weight, dtype=torch.int8)
    sums = _per_row(weight, grid, torch.int32) if has_offsets else None
    kernels("rows").forward(weight, ratio, pinned, (values, scales, weight_codes, sums), grid)
    bias = None if bias is None else bias.contiguous()
    kernels("product").product(codes, table, weight_codes, scales, sums, bias, y)
    return results
