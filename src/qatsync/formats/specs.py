"""Number formats: what a recipe asks for, and the integer grids that a target turns them into."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Weights:
    """Integer weights without a zero point, and one scale ``per`` tensor, output channel or group.

    A group is ``group_size`` consecutive input features of one output channel. Convolutions, and
    layers whose input size is no multiple of it, get a scale per channel instead.

    No weight is clipped. With ``learned``, each channel's scales are narrowed by a ratio that the
    optimizer trains, and the largest weights are.
    """

    bits: int = 8
    per: Literal["tensor", "channel", "group"] = "channel"
    group_size: int = 32
    learned: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.bits, int) or not 2 <= self.bits <= 8:
            raise ValueError(f"weights take 2 to 8 bits, not {self.bits!r}")
        if self.per not in ("tensor", "channel", "group"):
            raise ValueError(f"per must be 'tensor', 'channel' or 'group', not {self.per!r}")
        if self.group_size < 16 or self.group_size & (self.group_size - 1):
            raise ValueError(f"group_size must be a power of two from 16, not {self.group_size}")


@dataclass(frozen=True)
class Activations:
    """Integer activations. By default each site has one range, which follows what it sees.

    Args:
        dynamic: Take a range from each token (each sample, for a convolution) as it comes.
        learned: The optimizer trains the width of each range.
    """

    bits: int = 8
    dynamic: bool = False
    learned: bool = False

    def __post_init__(self) -> None:
        if self.bits not in (4, 8, 16):
            raise ValueError(f"activations take 4, 8 or 16 bits, not {self.bits!r}")
        if self.dynamic and self.learned:
            raise ValueError("dynamic activations keep no range, so there is none to be learned")


@dataclass(frozen=True)
class ActivationFormat:
    """The codes of an activation. A signed grid is symmetric: its zero point is 0."""

    qmin: int
    qmax: int
    learned: bool = False
    dynamic_dims: int = 0  # if not 0, each slice over so many last axes has a range of its own

    @property
    def symmetric(self) -> bool:
        return self.qmin < 0


@dataclass(frozen=True)
class WeightFormat:
    """The codes of a weight, from ``qmin`` to ``qmax``, and which elements share a scale."""

    bits: int
    qmax: int
    axis: int | None  # of the output channels; None for one scale in all
    group_size: int | None = None
    learned: bool = False
    # The code -qmax - 1 is used too, and a scale's sign turns it towards the largest weight.
    full_range: bool = False

    @property
    def qmin(self) -> int:
        return -self.qmax - self.full_range
