"""Arithmetic that has to match the reference to the bit."""

import triton
import triton.language as tl

SMALLEST_SCALE = tl.constexpr(2.0**-126)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def round_half_even(x: tl.tensor) -> tl.tensor:
    """Exact below 2^22: float32 numbers near 1.5 * 2^23 have no fraction, so the sum rounds."""
    return (x + 12582912.0) - 12582912.0


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's ``/`` may be two units in the last place off, which would move ties."""
    return tl.math.div_rn(x, y)
