"""A number format with its scaling: what a target makes of a recipe's formats."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from qatsync.formats.integer import Integer
from qatsync.formats.numbers import NumberFormat

SMALLEST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class ActivationFormat:
    """A range that is static, learned, or taken from each token or sample."""

    number: NumberFormat
    learned: bool = False
    dynamic_dims: int = 0  # if not 0, each slice over so many last axes has a range of its own

    @property
    def symmetric(self) -> bool:
        """Whether the zero point is always 0."""
        return self.number.qmin < 0

    @property
    def reach(self) -> float:
        """How many steps the range spans; if it is symmetric, on each side of zero."""
        return self.number.qmax

    @property
    def is_static_int8(self) -> bool:
        """Whether this is what the integer kernels of a runtime take."""
        return isinstance(self.number, Integer) and self.number.bits == 8 and not self.dynamic_dims


@dataclass(frozen=True)
class WeightFormat:
    """Which elements of a weight share a scale, and how that scale follows from them.

    Another kind of scale is a subclass, which no fast path takes until it says so.
    """

    number: NumberFormat
    axis: int | None  # of the output channels; None for one scale in all
    group_size: int | None = None
    learned: bool = False

    saturates: ClassVar[bool] = False  # whether its own scales can leave a weight beyond the ends

    @property
    def full_range(self) -> bool:
        """Whether the lowest code, such as -8, is used. A scale may then be negative."""
        return self.number.qmin < -self.number.qmax

    @property
    def label(self) -> str:
        per = "tensor" if self.axis is None else "channel"
        return (
            f"{self.number.label} per {f'group of {self.group_size}' if self.group_size else per}"
        )

    def grouped(self, weight: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The weight split into groups, the axes that share a scale, and its channels' shape."""
        channels = [-1 if axis == self.axis else 1 for axis in range(weight.dim())]
        shared = [axis for axis, size in enumerate(channels) if size == 1]
        if self.group_size is None:
            return weight, shared, channels
        channels.insert(shared[0], 1)
        return torch.unflatten(weight, shared[0], (-1, self.group_size)), [shared[0] + 1], channels

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """For a weight of this shape. It has the weight's rank."""
        size = self.group_size
        return tuple(
            length if axis == self.axis else length // size if size else 1
            for axis, length in enumerate(shape)
        )

    def scales(self, grouped: Tensor, shared: list[int], ratio: Tensor | None) -> Tensor:
        """The finest scales that clip nothing, times ``ratio``."""
        number = self.number
        if not self.full_range:
            largest = grouped.abs().amax(shared, keepdim=True)
            largest = largest if ratio is None else largest * ratio
            return divide(largest, number.qmax).clamp(min=SMALLEST_SCALE)
        # The scale's sign gives the extra code to the larger extreme. The smaller extreme must fit
        # without it.
        down, up = -grouped.amin(shared, keepdim=True), grouped.amax(shared, keepdim=True)
        far, near = torch.maximum(down, up), torch.minimum(down, up)
        size = torch.maximum(divide(far, -number.qmin), divide(near, number.qmax))
        size = (size if ratio is None else size * ratio).clamp(min=SMALLEST_SCALE)
        return torch.where(up > down, -size, size)

    def representable(self, scales: Tensor) -> Tensor:
        """The nearest scales that its file can hold."""
        return scales


class StoredScales(NamedTuple):
    """What a model keeps of one weight's scales. Without it, they follow the largest weights."""

    ratio: Tensor | None = None  # learned, for each output channel: it narrows the scales
    log_scale_delta: Tensor | None = None  # receives the ratio's gradient
    pinned: Tensor | None = None  # flat; used in place of the scales that the weight would give


def divide(x: Tensor, by: float) -> Tensor:
    # CUDA turns a division by a Python number into a multiplication, which rounds differently.
    return x / torch.full((), by, dtype=x.dtype, device=x.device)
