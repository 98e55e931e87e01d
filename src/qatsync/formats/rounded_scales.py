"""Formats whose files hold each scale in few bits. Training rounds the scales the same way."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from qatsync.formats.numbers import round_mantissa
from qatsync.formats.scaled import ActivationFormat, WeightFormat, divide

_LARGEST_HALF, _SMALLEST_HALF = 65504.0, 2.0**-24


@dataclass(frozen=True)
class RowFormat(WeightFormat):
    """Scales for each row, or for groups within it. A stack of experts is only more rows.

    A matrix with its outputs on axis 1, as GPT-2's, has them for each column.
    """

    saturates: ClassVar[bool] = True

    def grouped(self, weight: Tensor) -> tuple[Tensor, list[int], list[int]]:
        if self.axis:
            return super().grouped(weight)
        if self.group_size is not None:
            weight = torch.unflatten(weight, -1, (-1, self.group_size))
        last = weight.dim() - 1
        return weight, [last], [-1, *[1] * last]

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.axis:
            return super().scales_shape(shape)
        return (*shape[:-1], shape[-1] // (self.group_size or shape[-1]))


def has_local_scales(fmt: WeightFormat) -> bool:
    """Whether each scale follows from the extremes of its own elements, and from nothing else."""
    return type(fmt) is WeightFormat or isinstance(fmt, RowFormat)


@dataclass(frozen=True)
class GgmlBlocks(RowFormat):
    """Q4_0 and Q8_0: a float16 scale, of either sign, for each 32 codes."""

    def scales(self, grouped: Tensor, shared: list[int], ratio: Tensor | None) -> Tensor:
        """As llama.cpp chooses them: in Q4_0 the largest magnitude gets the code -8."""
        low, high = grouped.amin(shared, keepdim=True), grouped.amax(shared, keepdim=True)
        scales = divide(torch.maximum(-low, high), -self.number.qmin)
        if self.full_range:
            scales = torch.where(high > -low, -scales, scales)
        return self.representable(scales if ratio is None else scales * ratio)

    def representable(self, scales: Tensor) -> Tensor:
        sizes = scales.abs().clamp(_SMALLEST_HALF, _LARGEST_HALF)
        return round_mantissa(sizes, 10, 2.0**-14, _LARGEST_HALF).copysign(scales)


@dataclass(frozen=True)
class PositiveScales(RowFormat):
    """As in compressed-tensors: the largest magnitude over half of the codes' span.

    Each scale is exact in both bfloat16 and float16, since a server may load the model in either.
    """

    @property
    def full_range(self) -> bool:
        return False

    @property
    def reach(self) -> float:
        """The code that the largest magnitude is mapped to, before the scale is rounded."""
        return (self.number.qmax - self.number.qmin) / 2

    def scales(self, grouped: Tensor, shared: list[int], ratio: Tensor | None) -> Tensor:
        largest = grouped.abs().amax(shared, keepdim=True)
        return self.representable(divide(largest if ratio is None else largest * ratio, self.reach))

    def representable(self, scales: Tensor) -> Tensor:
        return round_mantissa(scales.clamp(_SMALLEST_HALF, 2.0**15), 7, 2.0**-17, 2.0**15)


@dataclass(frozen=True)
class NVFP4(PositiveScales):
    """An FP8 scale for each 16 codes, times one scale for the tensor.

    Layers that a server fuses must share the tensor's scale, so it is the same for all. As a power
    of two it costs no precision in blocks whose largest weight is from 0.0015 to 42.
    """

    tensor_scale: ClassVar[float] = 2.0**-6

    def representable(self, scales: Tensor) -> Tensor:
        in_fp8 = (scales / self.tensor_scale).clamp(2.0**-9, 448.0)
        return round_mantissa(in_fp8, 3, 2.0**-6, 448.0) * self.tensor_scale


@dataclass(frozen=True)
class MXFP4(PositiveScales):
    """A power of two for each 32 codes. As in compressed-tensors, it rounds up from 1.75."""

    @property
    def reach(self) -> float:
        return 4.0

    def representable(self, scales: Tensor) -> Tensor:
        fraction, exponent = torch.frexp(scales.clamp(_SMALLEST_HALF, 2.0**15))
        return torch.exp2(exponent.to(scales.dtype) - (fraction < 0.875).to(scales.dtype))


@dataclass(frozen=True)
class HalfSpanTokens(ActivationFormat):
    """compressed-tensors' dynamic int8, which maps a token's largest magnitude to 127.5."""

    @property
    def reach(self) -> float:
        return (self.number.qmax - self.number.qmin) / 2
