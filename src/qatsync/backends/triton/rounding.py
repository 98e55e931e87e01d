"""Arithmetic that has to match the reference to the bit."""

import triton
import triton.language as tl

SMALLEST_SCALE = tl.constexpr(2.0**-126)
INFINITY = tl.constexpr(float("inf"))
_HAS_FMA = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def round_half_even(x: tl.tensor) -> tl.tensor:
    """Exact below 2^22: float32 numbers near 1.5 * 2^23 have no fraction, so the sum rounds."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's ``/`` may be two units in the last place off, which would move ties."""
    return tl.math.div_rn(x, y)


@triton.jit
def _divide_all(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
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
    """The scale, the first and last steps, and the size below which a value is quantized."""
    low, high = tl.minimum(tl.load(span_ptr), 0.0), tl.maximum(tl.load(span_ptr + 1), 0.0)
    width = tl.maximum(-low, high) if QMIN < 0 else high - low
    scale = divide(width, QMAX * 1.0)
    limit = tl.where(scale >= SMALLEST_SCALE, tl.where(scale < INFINITY, INFINITY, 0.0), 0.0)
    scale = tl.where(limit > 0, scale, 1.0)
    zero_point = 0.0 if QMIN < 0 else round_half_even(divide(-low, scale))
    return scale, QMIN - zero_point, QMAX - zero_point, limit


@triton.jit
def is_ordinary(x: tl.tensor, grid: tl.tensor) -> tl.tensor:
    """Whether all of ``x`` is to be quantized, and none of it overflows when divided."""
    scale, _, _, limit = grid
    return tl.sum(tl.abs(x)) < tl.minimum(limit, scale * 1e36)


@triton.jit
def fake_quantize(x: tl.tensor, grid: tl.tensor, ORDINARY: tl.constexpr) -> tl.tensor:
    """The rounded values, and where the gradient passes. See ``reference.fake_quantize``."""
    scale, first, last, limit = grid
    near = x if ORDINARY else tl.minimum(tl.maximum(x, (first - 1) * scale), (last + 1) * scale)
    steps = round_half_even(_divide_all(near, scale))
    kept = tl.minimum(tl.maximum(steps, first), last)
    y, passes = kept * scale, kept == steps
    if not ORDINARY:
        quantized = tl.abs(x) < limit
        y, passes = tl.where(quantized, y, x), passes | ~quantized
    return y, passes


@triton.jit
def _raise_to(pointer: tl.tensor, value: tl.tensor) -> None:
    # Few programs hold a new extreme, and a load costs far less than a contended atomic.
    if value > tl.load(pointer):
        tl.atomic_max(pointer, value + 0.0, sem="relaxed")


@triton.jit
def observe(x: tl.tensor, pending_ptr: tl.tensor, ORDINARY: tl.constexpr) -> None:
    """Raise a ``(-min, max)`` pair by the finite values. Load padding as NaN to leave it out."""
    low = tl.min(x if ORDINARY else tl.where(tl.abs(x) < INFINITY, x, INFINITY))
    high = tl.max(x if ORDINARY else tl.where(tl.abs(x) < INFINITY, x, -INFINITY))
    _raise_to(pending_ptr, -low)
    _raise_to(pending_ptr + 1, high)
