"""Round an image, add another, and round the sum, in one pass that stores only the result."""

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton import rounding
from qatsync.backends.triton.activation import (
    Site,
    clamped,
    load_sum,
    quantize_tile,
    store_bits,
    tile_at,
)
from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.rounding import INFINITY

# Bytes of the bit mask in a tile, and tiles in a program. Larger tiles take so many registers that
# too few programs run at a time.
_BYTES, _STEPS = 32, 4


@triton.jit
def _round_twice(
    tile: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    grids: tl.tensor,
    QMAX: tl.constexpr,
    FLOOR: tl.constexpr,
    CEILING: tl.constexpr,
    ORDINARY: tl.constexpr,
) -> tl.tensor:
    """Stores the results, and returns the sum."""
    y_ptr, bits_ptr, inner_bits_ptr = outputs
    x, other = inputs
    term, passes = rounding.fake_quantize(x, grids[0], QMAX, ORDINARY)
    store_bits(inner_bits_ptr, passes, tile)
    # Without the zero, an FMA would add ``other`` to a product that was never rounded to float32.
    total = ((term + 0.0).to(other.dtype) + other).to(tl.float32)
    quantize_tile(
        total, tile, grids[1], y_ptr, bits_ptr, None, None, 0, QMAX, FLOOR, CEILING, ORDINARY
    )
    return total


@triton.jit
def _widened(seen: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The least, the greatest, and the sum of sizes, each within a thread."""
    low, high, size = seen
    return (
        tl.minimum(low, tl.min(x, 1)),
        tl.maximum(high, tl.max(x, 1)),
        size + tl.sum(tl.abs(x), 1),
    )


@triton.jit
def _record(
    seen: tl.tensor, pending_ptr: tl.tensor, FLOOR: tl.constexpr, CEILING: tl.constexpr
) -> None:
    rounding.raise_to(pending_ptr, -clamped(tl.min(seen[0]), FLOOR, CEILING))
    rounding.raise_to(pending_ptr + 1, clamped(tl.max(seen[1]), FLOOR, CEILING))


@triton.jit(do_not_specialize=["row", "inner_row"])
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    inner_bits_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    other_ptr: tl.tensor,
    row: int,
    inner_row: int,
    size: tl.tensor,
    channels: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    FLOOR: tl.constexpr,
    CEILING: tl.constexpr,
    BYTES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """It takes all values for ordinary, and starts again if one was not."""
    inner = rounding.grid_over(ranges_ptr + 2 * inner_row, QMIN, QMAX)
    outer = rounding.grid_over(ranges_ptr + 2 * row, QMIN, QMAX)
    outputs, grids = (y_ptr, bits_ptr, inner_bits_ptr), (inner, outer)
    zeros = tl.zeros([BYTES], tl.float32)
    terms = zeros + INFINITY, zeros - INFINITY, zeros
    totals = terms
    for step in range(STEPS):
        tile = tile_at(STEPS * tl.program_id(0) + step, size, BYTES)
        other = tl.load(other_ptr + tile[2], tile[3], other=0.0)
        x = load_sum(x_ptr, bias_ptr, None, channels, tile)
        total = _round_twice(tile, (x, other), outputs, grids, QMAX, FLOOR, CEILING, True)
        terms, totals = _widened(terms, x), _widened(totals, total)
    if rounding.is_ordinary(terms[2], inner) & rounding.is_ordinary(totals[2], outer):
        if pending_ptr is not None:
            _record(terms, pending_ptr + 2 * inner_row, None, None)
            _record(totals, pending_ptr + 2 * row, FLOOR, CEILING)
    else:
        tl.debug_barrier()  # other threads may have stored to these places
        for part in range(STEPS):
            again = tile_at(STEPS * tl.program_id(0) + part, size, BYTES)
            addend = tl.load(other_ptr + again[2], again[3], other=0.0)
            z = load_sum(x_ptr, bias_ptr, None, channels, again)
            summed = _round_twice(again, (z, addend), outputs, grids, QMAX, FLOOR, CEILING, False)
            if pending_ptr is not None:
                rounding.observe(z, pending_ptr + 2 * inner_row, False)
                rounding.observe(clamped(summed, FLOOR, CEILING), pending_ptr + 2 * row, False)


def run(
    x: Tensor,
    results: tuple[Tensor, Tensor, Tensor],
    site: Site,
    inner_row: int,
    bias: Tensor | None,
    other: Tensor | None,
) -> None:
    """As ``activation.run``, but the site in ``inner_row`` rounds ``x + bias`` first.

    ``results`` are the output, the bits of ``site``, and those of the inner one.
    """
    ranges, pending, row, fixed = site
    size, channels = x.numel(), 8 if bias is None else bias.shape[-1]
    args = x, *results, ranges, pending, bias, other, row, inner_row, size, channels
    programs = -(-size // (8 * _BYTES * _STEPS))
    launch(_forward, programs, args, (*fixed[:4], _BYTES, _STEPS), 1)
