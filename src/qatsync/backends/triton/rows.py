"""Round a weight in one pass. A *row* is a channel or a group: memory with one scale."""

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends import grids
from qatsync.backends.triton import rounding
from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import row_tiles
from qatsync.backends.triton.rounding import (
    INFINITY,
    SMALLEST_SCALE,
    as_stored,
    divide_all,
    nearest_code,
    round_mantissa,
)

_PLAIN, _GGML, _HALF = tl.constexpr(grids.PLAIN), tl.constexpr(grids.GGML), tl.constexpr(grids.HALF)
_IN_FP8, _POWER_OF_TWO = tl.constexpr(grids.IN_FP8), tl.constexpr(grids.POWER_OF_TWO)


@triton.jit
def tile(rows: int, width: int, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """This program's rows, the offsets of their elements, and which of those exist."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    return row, row * width + column, (row < rows) & (column < width)


@triton.jit
def _representable(scale: tl.tensor, SCALING: tl.constexpr) -> tl.tensor:
    """See ``WeightFormat.representable`` and its overrides."""
    if SCALING == _GGML:
        size = round_mantissa(_within(tl.abs(scale), 2.0**-24, 65504.0), 10, 2.0**-14)
        scale = tl.where(scale < 0, -size, size)
    elif SCALING == _HALF:
        scale = round_mantissa(_within(scale, 2.0**-24, 2.0**15), 7, 2.0**-17)
    elif SCALING == _IN_FP8:
        scale = round_mantissa(_within(scale, 2.0**-15, 7.0), 3, 2.0**-12)
    elif SCALING == _POWER_OF_TWO:
        scale = _within(scale, 2.0**-24, 2.0**15)
        power = rounding.power_below(scale)
        scale = tl.where(scale < 1.75 * power, power, 2 * power)
    return scale


@triton.jit
def _within(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _own_scale(
    w: tl.tensor, ratio: tl.tensor, QMIN: tl.constexpr, QMAX: tl.constexpr, SCALING: tl.constexpr
) -> tl.tensor:
    """See ``WeightFormat.scales`` and its overrides."""
    if SCALING > _GGML or (SCALING == _PLAIN and QMIN == -QMAX):
        reach: tl.constexpr = 4.0 if SCALING == _POWER_OF_TWO else (QMAX - QMIN) / 2
        largest = tl.max(tl.abs(w), 1, keep_dims=True)
        scale = tl.maximum(divide_all(largest * ratio, reach), SMALLEST_SCALE)
    else:
        down, up = -tl.min(w, 1, keep_dims=True), tl.max(w, 1, keep_dims=True)
        size = divide_all(tl.maximum(down, up), QMIN * -1.0)
        if SCALING == _PLAIN:
            size = tl.maximum(size, divide_all(tl.minimum(down, up), QMAX * 1.0))
        scale = tl.maximum(size * ratio, SMALLEST_SCALE)
        if QMIN < -QMAX:
            scale = tl.where(up > down, -scale, scale)
    return scale


@triton.jit
def _clipped(w: tl.tensor, scale: tl.tensor, QMIN: tl.constexpr, QMAX: tl.constexpr) -> tl.tensor:
    """The codes, and where nothing was clipped."""
    reach = tl.abs(scale) * (2 * QMAX + 2)  # further out, the quotient could overflow
    steps = nearest_code(divide_all(_within(w, -reach, reach), scale), QMAX)
    kept = _within(steps, QMIN * 1.0, QMAX * 1.0)
    return kept, kept == steps


@triton.jit
def _forward(
    weight_ptr: tl.tensor,
    ratio_ptr: tl.tensor,
    pinned_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: int,
    width: int,
    per_ratio: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SCALING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, element, exists = tile(rows, width, ROWS, BLOCK)
    w = tl.load(weight_ptr + element, exists, other=0.0).to(tl.float32)
    ratio = 1.0
    if ratio_ptr is not None:
        ratio = tl.load(ratio_ptr + row.to(tl.int32) // per_ratio, row < rows, other=1.0)
    if pinned_ptr is not None:
        scale = tl.load(pinned_ptr + row, row < rows, other=1.0) * ratio
    else:
        scale = _own_scale(w, ratio, QMIN, QMAX, SCALING)
    scale = _representable(scale, SCALING)
    if SCALING == _PLAIN and ratio_ptr is None and pinned_ptr is None:
        codes = nearest_code(divide_all(w, scale), QMAX)
    else:
        codes, _ = _clipped(w, scale, QMIN, QMAX)
    if out_ptr is not None:
        # NaN and infinity go through, so that the loss and a GradScaler still show them.
        rounded = tl.where(tl.abs(w) < INFINITY, codes * scale, w)
        tl.store(out_ptr + element, as_stored(rounded, weight_ptr), exists)
    if codes_ptr is not None:
        tl.store(codes_ptr + element, rounding.as_int8(codes), exists)
        total = tl.sum(codes + w * 0.0, 1, keep_dims=True)  # NaN unless all are finite
        scale += total * 0.0  # no code can say so
        if sums_ptr is not None:
            tl.store(sums_ptr + row, total.to(tl.int32), row < rows)
    if scales_ptr is not None:
        tl.store(scales_ptr + row, scale, row < rows)


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: int,
    width: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, element, exists = tile(rows, width, ROWS, BLOCK)
    w = tl.load(weight_ptr + element, exists, other=0.0).to(tl.float32)
    grad = tl.load(grad_ptr + element, exists, other=0.0).to(tl.float32)
    scale = tl.load(scales_ptr + row, row < rows, other=1.0)
    codes, passes = _clipped(w, scale, QMIN, QMAX)
    tl.store(out_ptr + element, tl.where(passes, grad, 0.0), exists)
    slope = as_stored(codes * scale, weight_ptr) - tl.where(passes, w, 0.0)  # dy / dlog(scale)
    tl.store(sums_ptr + row, tl.sum(grad * slope, 1, keep_dims=True), row < rows)


def forward(
    weight: Tensor,
    ratio: Tensor | None,
    pinned: Tensor | None,
    outputs: tuple[Tensor | None, ...],
    grid: list[int],
) -> None:
    """Fill whichever are given of: values, scales, int8 codes, and each row's sum of codes."""
    width, qmin, qmax, scaling = grid
    rows = weight.numel() // width
    programs, each, block, warps = row_tiles(rows, width)
    per_ratio = 1 if ratio is None else rows // ratio.numel()
    args = weight, ratio, pinned, *outputs, rows, width, per_ratio
    launch(_forward, programs, args, (qmin, qmax, scaling, each, block), warps)


def backward(
    grad: Tensor, weight: Tensor, scales: Tensor, out: Tensor, sums: Tensor, grid: list[int]
) -> None:
    """Fill ``out`` with the unclipped weights' gradient, and ``sums`` with each log-scale's."""
    width, qmin, qmax, _ = grid
    rows = weight.numel() // width
    programs, each, block, warps = row_tiles(rows, width)
    args = grad, weight, scales, out, sums, rows, width
    launch(_backward, programs, args, (qmin, qmax, each, block), warps)
