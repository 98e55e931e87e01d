"""Integer codes."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from qatsync.formats.numbers import NumberFormat


@dataclass(frozen=True)
class Integer(NumberFormat):
    qmin: int
    qmax: int

    @classmethod
    def of(cls, bits: int, signed: bool) -> Self:
        qmin = -(2 ** (bits - 1)) if signed else 0
        return cls(qmin, qmin + 2**bits - 1)

    @property
    def bits(self) -> int:
        return (self.qmax - self.qmin).bit_length()

    @property
    def label(self) -> str:
        return f"{'int' if self.qmin < 0 else 'uint'}{self.bits}"

    @property
    def dtype(self) -> torch.dtype:
        if self.qmin < 0:
            return torch.int8 if self.bits <= 8 else torch.int16
        return torch.uint8 if self.bits <= 8 else torch.uint16

    def round(self, x: Tensor) -> Tensor:
        return x.round_()

    def for_weights(self) -> Self:
        """Without the lowest code, which has no opposite: folding a batch norm may flip signs."""
        return type(self)(-self.qmax, self.qmax)
