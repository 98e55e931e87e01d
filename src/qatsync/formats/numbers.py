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
