"""Arithmetic that has to match the reference to the bit."""

import triton
import triton.language as tl

from qatsync.backends import grids

SMALLEST_SCALE = tl.constexpr(2.0**-126)
INFINITY = tl.constexpr(float("inf"))
_FP8, _FP4 = tl.constexpr(grids.FP8_LARGEST), tl.constexpr(grids.FP4_LARGEST)
_HAS_FMA = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def round_half_even(x: tl.tensor) -> tl.tensor:
    """Exact below 2^22: float32 numbers near 1.5 * 2^23 have no fraction, so the sum rounds."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def power_below(x: tl.tensor) -> tl.tensor:
    """The largest power of two that is no more than a positive ``x``."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def round_mantissa(x: tl.tensor, BITS: tl.constexpr, SMALLEST_NORMAL: tl.constexpr) -> tl.tensor:
    """See ``numbers.round_mantissa``. As in ``round_half_even``, a sum does the rounding."""
    large = power_below(tl.maximum(tl.abs(x), SMALLEST_NORMAL)) * (12582912.0 / 2**BITS)
    return (x + large) - large


@triton.jit
def nearest_code(x: tl.tensor, QMAX: tl.constexpr) -> tl.tensor:
    """See ``NumberFormat.round``."""
    if QMAX == _FP8:
        code = round_mantissa(x, 3, 0.015625)
    elif QMAX == _FP4:
        code = round_mantissa(x, 1, 1.0)
    else:
        code = round_half_even(x)
    return code


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's ``/`` may be two units in the last place off, which would move ties."""
    return tl.math.div_rn(x, y)


@triton.jit
def as_stored(x: tl.tensor, pointer: tl.tensor) -> tl.tensor:
    """What is left of ``x`` in a tensor, as the reference's intermediate results are."""
    return x.to(pointer.dtype.element_ty).to(tl.float32)


@triton.jit
def divide_all(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """``divide`` by one number, in three instructions: multiply, then correct by the remainder."""
    if _HAS_FMA:
        inverse = divide(1.0, scale)
        guess = x * inverse
        quotient = tl.fma(tl.fma(-guess, scale, x), inverse, guess)
    else:
        quotient = divide(x, scale)
    return quotient


@triton.jit
def grid_over(span_ptr: tl.tensor, QMIN: tl.constexpr, QMAX: tl.constexpr) -> tl.tensor:
    return grid_between(tl.load(span_ptr), tl.load(span_ptr + 1), QMIN, QMAX, 0)


@triton.jit
def grid_between(
    low: tl.tensor, high: tl.tensor, QMIN: tl.constexpr, QMAX: tl.constexpr, HALF: tl.constexpr
) -> tl.tensor:
    """The scale, the first and last steps, and the size below which a value is quantized."""
    low, high = tl.minimum(low, 0.0), tl.maximum(high, 0.0)
    width = tl.maximum(-low, high) if QMIN < 0 else high - low
    scale = divide(width, QMAX + 0.5 * HALF)
    limit = tl.where(scale >= SMALLEST_SCALE, tl.where(scale < INFINITY, INFINITY, 0.0), 0.0)
    scale = tl.where(limit > 0, scale, 1.0)
    zero_point = 0.0 if QMIN < 0 else round_half_even(divide(-low, scale))
    return scale, QMIN - zero_point, QMAX - zero_point, limit


@triton.jit
def is_ordinary(x: tl.tensor, grid: tl.tensor) -> tl.tensor:
    """Whether all of ``x`` is to be quantized, and none of it overflows when divided."""
    scale, _, _, limit = grid
    return tl.sum(tl.abs(x)) < tl.minimum(limit, scale * 1e30)


@triton.jit
def steps_of(
    x: tl.tensor, grid: tl.tensor, QMAX: tl.constexpr, ORDINARY: tl.constexpr
) -> tl.tensor:
    """The nearest steps on the grid, and where nothing was clipped."""
    scale, first, last, _ = grid
    reach = scale * (2 * QMAX + 2)  # further out, the quotient could overflow
    near = x if ORDINARY else tl.minimum(tl.maximum(x, -reach), reach)
    steps = nearest_code(divide_all(near, scale), QMAX)
    kept = tl.minimum(tl.maximum(steps, first), last)
    return kept, kept == steps


@triton.jit
def as_int8(steps: tl.tensor) -> tl.tensor:
    """The low byte of ``round_half_even``'s sum. A conversion would take four times as long."""
    return (steps + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def fake_quantize(
    x: tl.tensor, grid: tl.tensor, QMAX: tl.constexpr, ORDINARY: tl.constexpr
) -> tl.tensor:
    """The rounded values, and where the gradient passes. See ``reference.fake_quantize``."""
    scale, _, _, limit = grid
    kept, passes = steps_of(x, grid, QMAX, ORDINARY)
    y = kept * scale
    if not ORDINARY:
        quantized = tl.abs(x) < limit
        y, passes = tl.where(quantized, y, x), passes | ~quantized
    return y, passes


@triton.jit
def raise_to(pointer: tl.tensor, value: tl.tensor) -> None:
    # Few programs hold a new extreme, and a load costs far less than a contended atomic.
    if value > tl.load(pointer):
        tl.atomic_max(pointer, value + 0.0, sem="relaxed")


@triton.jit
def observe(x: tl.tensor, pending_ptr: tl.tensor, ORDINARY: tl.constexpr) -> None:
    """Raise a ``(-min, max)`` pair by the finite values. Load padding as NaN to leave it out."""
    low = tl.min(x if ORDINARY else tl.where(tl.abs(x) < INFINITY, x, INFINITY))
    high = tl.max(x if ORDINARY else tl.where(tl.abs(x) < INFINITY, x, -INFINITY))
    raise_to(pending_ptr, -low)
    raise_to(pending_ptr + 1, high)
