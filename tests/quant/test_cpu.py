"""The CPU's shortcut for scales, against the reference."""

import math

import pytest
import torch

from qatsync.backends.cpu import grid_over
from qatsync.formats.integer import Integer
from qatsync.formats.reference import scale_and_zero_point
from qatsync.formats.scaled import SMALLEST_SCALE, ActivationFormat


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("number", [Integer(0, 255), Integer(0, 15), Integer(-128, 127)])
def test_scales_have_the_same_bits(dtype, number):
    special = [0, 1, 0.5, 254.5, 3e38, 255 * SMALLEST_SCALE, 1e-44, math.inf, math.nan]
    ends = torch.tensor([*special, *(-each for each in special)], dtype=dtype)
    drawn = torch.randn(5000, 2, dtype=dtype) * 10 ** (8 * torch.randn(5000, 1))
    spans, fmt = torch.cat([torch.cartesian_prod(ends, ends), drawn]), ActivationFormat(number)
    expected = zip(*(each.tolist() for each in scale_and_zero_point(spans, fmt)), strict=True)
    for span, (scale, zero_point, usable) in zip(spans, expected, strict=True):
        assert grid_over(span, fmt) == ((scale, zero_point) if usable else None), span
