"""The base of all number formats: the values that a code can take, before any scale."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class NumberFormat(ABC):
    """Codes from ``qmin`` to ``qmax``. With negative codes it has no zero point."""

    qmin: float
    qmax: float

    @classmethod
    @abstractmethod
    def of(cls, bits: int, signed: bool) -> Self:
        """The format with so many bits, or a ``ValueError``. ``signed`` is only a preference."""

    @property
    @abstractmethod
    def bits(self) -> int: ...

    @property
    @abstractmethod
    def label(self) -> str:
        """Such as ``uint8`` or ``fp8_e4m3``."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The smallest of torch's types that holds every code."""

    @abstractmethod
    def round(self, x: Tensor) -> Tensor:
        """The nearest codes, as floats, with ties to even. This may overwrite ``x``.

        It does not clamp: the caller needs to see which values lie beyond the ends.
        """

    def encode(self, codes: Tensor) -> Tensor:
        """Codes that are floats, in the type that a file stores."""
        return codes.to(self.dtype)

    def for_weights(self) -> Self:
        """The codes that a weight uses."""
        return self


def round_mantissa(x: Tensor, bits: int, smallest_normal: float, largest: float) -> Tensor:
    """The nearest values of a small float type, with ties to even. It does not clamp."""
    # Arithmetic, since a cast hides what it clamps, many devices have none to float8, and
    # torch.compile drops a cast to half precision and back.
    # Where log2 errs, next to a power of two, either spacing rounds to that power.
    exponent = x.abs().clamp(smallest_normal, largest).log2().floor()
    spacing = torch.exp2(exponent - bits)
    return torch.round(x / spacing) * spacing
