"""Number formats: what a recipe asks for, and the integer grids that a target turns them into."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Weights:
    """Symmetric integer weights, with one scale ``per`` tensor, output channel or group.

    A group is ``group_size`` consecutive input features of one output channel. Convolutions, and
    layers whose input size is no multiple of it, get a scale per channel instead.
    """

    bits: int = 8
    per: Literal["tensor", "channel", "group"] = "channel"
    group_size: int = 32

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 2 <= self.bits <= 8:
            raise ValueError(f"weights take 2 to 8 bits, not {self.bits!r}")
        if self.per not in ("tensor", "channel", "group"):
            raise ValueError(f"per must be 'tensor', 'channel' or 'group', not {self.per!r}")
        if self.group_size < 16 or self.group_size & (self.group_size - 1):
            raise ValueError(f"group_size must be a power of two from 16, not {self.group_size}")


@dataclass(frozen=True)
class Activations:
    """Integer activations with one range per site."""

    bits: int = 8

    def __post_init__(self) -> None:
        if self.bits not in (4, 8, 16):
            raise ValueError(f"activations take 4, 8 or 16 bits, not {self.bits!r}")


@dataclass(frozen=True)
class Grid:
    """The codes of an activation. A signed grid is symmetric: its zero point is 0."""

    qmin: int
    qmax: int

    @property
    def symmetric(self) -> bool:
        return self.qmin < 0


@dataclass(frozen=True)
class WeightGrid:
    """The codes of a weight, from ``-qmax`` to ``qmax``, and which elements share a scale."""

    bits: int
    qmax: int
    axis: int | None  # of the output channels; None for one scale in all
    group_size: int | None = None
