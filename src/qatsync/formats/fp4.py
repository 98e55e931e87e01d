"""FP4 E2M1, whose sizes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. NVFP4 and MXFP4 both have it."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qatsync.formats.numbers import NumberFormat, round_mantissa


@dataclass(frozen=True)
class Float4E2M1(NumberFormat):
    qmin: float = -6.0
    qmax: float = 6.0

    @classmethod
    def of(cls, bits: int, signed: bool) -> Self:
        if bits != 4:
            raise ValueError(f"nvfp4 and mxfp4 have 4 bits, not {bits!r}")
        return cls()

    @property
    def bits(self) -> int:
        return 4

    @property
    def label(self) -> str:
        return "fp4_e2m1"

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn  # torch's own FP4 type holds two codes in each element

    def round(self, x: Tensor) -> Tensor:
        return round_mantissa(x, 1, 1.0, self.qmax)
