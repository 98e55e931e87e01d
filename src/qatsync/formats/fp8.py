"""FP8 E4M3: a sign, four bits of exponent and three of mantissa, and no infinity."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qatsync.formats.numbers import NumberFormat, round_mantissa

_MANTISSA_BITS = 3
_SMALLEST_NORMAL = 2.0**-6
_LARGEST = 448.0


@dataclass(frozen=True)
class Float8E4M3(NumberFormat):
    qmin: float = -_LARGEST
    qmax: float = _LARGEST

    @classmethod
    def of(cls, bits: int, signed: bool) -> Self:
        if bits != 8:
            raise ValueError(f"fp8_e4m3 has 8 bits, not {bits!r}")
        return cls()

    @property
    def bits(self) -> int:
        return 8

    @property
    def label(self) -> str:
        return "fp8_e4m3"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def round(self, x: Tensor) -> Tensor:
        return round_mantissa(x, _MANTISSA_BITS, _SMALLEST_NORMAL, _LARGEST)
