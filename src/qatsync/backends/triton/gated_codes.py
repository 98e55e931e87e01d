"""A site of 8 bits and the SiLU after it, in one pass each way.

The SiLU then meets only 256 values, so its results and slopes are looked up in tables: computing
them takes a GPU longer than moving the tensor does. Backward keeps nine bits of each element.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton import gated, rounding
from qatsync.backends.triton.activation import (
    PER_PROGRAM,
    load_bits,
    load_sum,
    programs_for,
    store_bits,
    tile_at,
)
from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.rounding import INFINITY, as_stored, grid_over, raise_to

_CODES = tl.constexpr(256)
# A clear bit means a clipped value, whose code is the first or the last. That leaves these free.
_NAN, _ABOVE_ALL, _BELOW_ALL = tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)
_BLOCKED = INFINITY  # no slope is infinite, and a zero would let a NaN in the gradient through


@triton.jit
def _grid_of_codes(grid: tl.tensor, QMIN: tl.constexpr, QMAX: tl.constexpr) -> tl.tensor:
    """A site without a range does not round. Its codes then span all where the slope varies."""
    scale, first, last, limit = grid
    has_range, middle = limit > 0, (QMAX - QMIN + 1) // 2
    first = tl.where(has_range, first, -middle)
    last = tl.where(has_range, last, QMAX - QMIN - middle)
    return tl.where(has_range, scale, 0.0625), first, last, limit


@triton.jit
def _code(steps: tl.tensor, grid: tl.tensor) -> tl.tensor:
    """See ``rounding.as_int8``."""
    return (steps + (12582912.0 - grid[1])).to(tl.int32, bitcast=True) & (_CODES - 1)


@triton.jit(do_not_specialize=["in_row", "gate_row", "out_row"])
def _tabulate(
    values_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    in_row: int,
    gate_row: int,
    out_row: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
) -> None:
    grid = _grid_of_codes(grid_over(ranges_ptr + 2 * in_row, QMIN, QMAX), QMIN, QMAX)
    gate_grid = grid_over(ranges_ptr + 2 * gate_row, QMIN, QMAX)
    out_grid = grid_over(ranges_ptr + 2 * out_row, QMIN, QMAX)
    code = tl.arange(0, _CODES)
    x = as_stored((code + grid[1]) * grid[0], values_ptr)
    stages = gated.stages(x, gate_grid, out_grid, values_ptr, QMAX)
    for stage in tl.static_range(3):
        tl.store(values_ptr + stage * _CODES + code, stages[stage])
    slope, passes = gated.slope_at(x, gate_grid, out_grid, values_ptr, QMAX)
    tl.store(slopes_ptr + _CODES + code, tl.where(passes, slope, _BLOCKED))
    x = tl.where(code == _NAN, float("nan"), tl.where(code == _ABOVE_ALL, INFINITY, -INFINITY))
    slope, _ = gated.slope_at(x, gate_grid, out_grid, values_ptr, QMAX)
    tl.store(slopes_ptr + code, tl.where((code >= _NAN) & (code <= _BELOW_ALL), slope, _BLOCKED))


@triton.jit
def _look_up(
    x: tl.tensor,
    tile: tl.tensor,
    grid: tl.tensor,
    outputs: tl.tensor,
    values_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    rows: tl.tensor,
    QMAX: tl.constexpr,
) -> None:
    """For a whole tile of ordinary values."""
    y_ptr, codes_ptr, bits_ptr = outputs
    steps, passes = rounding.steps_of(x, grid, QMAX, True)
    code = _code(steps, grid)
    tl.store(y_ptr + tile[2], tl.load(values_ptr + 2 * _CODES + code))
    tl.store(codes_ptr + tile[2], code.to(tl.uint8))
    store_bits(bits_ptr, passes, tile)
    if pending_ptr is not None:
        product = tl.load(values_ptr + _CODES + code).to(tl.float32)
        # The sigmoid rises, so its extremes are at those of the input.
        least = _code(rounding.steps_of(tl.min(x), grid, QMAX, True)[0], grid)
        most = _code(rounding.steps_of(tl.max(x), grid, QMAX, True)[0], grid)
        rounding.observe(x, pending_ptr + 2 * rows[0], True)
        raise_to(pending_ptr + 2 * rows[1], -tl.load(values_ptr + least).to(tl.float32))
        raise_to(pending_ptr + 2 * rows[1] + 1, tl.load(values_ptr + most).to(tl.float32))
        rounding.observe(product, pending_ptr + 2 * rows[2], True)


@triton.jit
def _compute(
    given: tl.tensor,
    tile: tl.tensor,
    grid: tl.tensor,
    outputs: tl.tensor,
    ranges_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    rows: tl.tensor,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
) -> None:
    """For a tile with values that have no code, or with padding."""
    y_ptr, codes_ptr, bits_ptr = outputs
    x, passes = rounding.fake_quantize(given, grid, QMAX, False)
    x = as_stored(x, y_ptr)
    gate_grid = grid_over(ranges_ptr + 2 * rows[1], QMIN, QMAX)
    out_grid = grid_over(ranges_ptr + 2 * rows[2], QMIN, QMAX)
    sigmoid, product, y = gated.stages(x, gate_grid, out_grid, y_ptr, QMAX)
    tl.store(y_ptr + tile[2], y, tile[3])
    coded, finite = _grid_of_codes(grid, QMIN, QMAX), tl.abs(given) < INFINITY
    code = _code(rounding.steps_of(given, coded, QMAX, False)[0], coded)
    special = tl.where(given > 0, _ABOVE_ALL, tl.where(given < 0, _BELOW_ALL, _NAN))
    tl.store(codes_ptr + tile[2], tl.where(finite, code, special).to(tl.uint8), tile[3])
    store_bits(bits_ptr, passes & finite, tile)
    if pending_ptr is not None:
        rounding.observe(given, pending_ptr + 2 * rows[0], False)
        rounding.observe(sigmoid, pending_ptr + 2 * rows[1], False)
        rounding.observe(product, pending_ptr + 2 * rows[2], False)


@triton.jit(do_not_specialize=["in_row", "gate_row", "out_row"])
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    values_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    other_ptr: tl.tensor,
    in_row: int,
    gate_row: int,
    out_row: int,
    size: tl.tensor,
    channels: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    tile = tile_at(tl.program_id(0), size, BYTES)
    x = load_sum(x_ptr, bias_ptr, other_ptr, channels, tile)
    grid = grid_over(ranges_ptr + 2 * in_row, QMIN, QMAX)
    outputs, rows = (y_ptr, codes_ptr, bits_ptr), (in_row, gate_row, out_row)
    # In float16, the end of a grid may round to infinity, and the tables would then hold it.
    is_tabulated = as_stored(grid[0] * (2 * _CODES), x_ptr) < INFINITY
    if rounding.is_ordinary(x, grid) & is_tabulated:
        _look_up(x, tile, grid, outputs, values_ptr, pending_ptr, rows, QMAX)
    else:  # in parts, as in ``activation._forward``
        for part in range(4):
            small = tile_at(4 * tl.program_id(0) + part, size, BYTES // 4)
            z = load_sum(x_ptr, bias_ptr, other_ptr, channels, small)
            _compute(z, small, grid, outputs, ranges_ptr, pending_ptr, rows, QMIN, QMAX)


@triton.jit
def times_slopes(
    grad: tl.tensor, codes: tl.tensor, bits: tl.tensor, slopes_ptr: tl.tensor
) -> tl.tensor:
    slope = tl.load(slopes_ptr + (codes.to(tl.int32) + tl.where(bits, _CODES, 0)))
    return tl.where(slope == _BLOCKED, 0.0, grad.to(tl.float32) * slope).to(grad.dtype)


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    size: tl.tensor,
    BYTES: tl.constexpr,
) -> None:
    byte, byte_exists, element, exists = tile_at(tl.program_id(0), size, BYTES)
    grad = tl.load(grad_ptr + element, exists, other=0.0)
    codes = tl.load(codes_ptr + element, exists, other=0)
    bits = load_bits(bits_ptr, byte, byte_exists)
    tl.store(out_ptr + element, times_slopes(grad, codes, bits, slopes_ptr), exists)


def forward(
    terms: tuple[Tensor, Tensor | None, Tensor | None],
    results: Sequence[Tensor],
    ranges: Tensor,
    pending: Tensor | None,
    rows: Sequence[int],
    grid: Sequence[int],
) -> None:
    """Quantize the sum of an image, a bias and another image, and take its SiLU.

    Args:
        results: Room for the output, the codes, the bits, and 512 slopes in float32.
        rows: Those of the input, the gate and the product.
    """
    (x, bias, other), (y, codes, bits, slopes) = terms, results
    values = x.new_empty(3 * _CODES.value)
    launch(_tabulate, 1, (values, slopes, ranges, *rows), (grid[0], grid[1]), 8)
    size, channels = x.numel(), 8 if bias is None else bias.shape[-1]
    args = x, y, codes, bits, values, ranges, pending, bias, other, *rows, size, channels
    launch(_forward, programs_for(size), args, (grid[0], grid[1], PER_PROGRAM // 8), 1)


def backward(grad: Tensor, out: Tensor, codes: Tensor, bits: Tensor, slopes: Tensor) -> None:
    args = grad, out, codes, bits, slopes, grad.numel()
    launch(_backward, programs_for(grad.numel()), args, (PER_PROGRAM // 8,), 2)
