"""The integers that a file stores for a layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from qatsync.exporters.markers import WeightMark
from qatsync.formats import reference
from qatsync.formats.scaled import SMALLEST_SCALE
from qatsync.runtime.weights import QuantizedWeight

# Half of int32, which leaves the other half for the products that are added to it.
LARGEST_BIAS = 2**30


@dataclass(frozen=True)
class Codes:
    """A weight. ``scale`` has its rank, and ``group_size`` repeats it along the input axis."""

    codes: np.ndarray
    scale: np.ndarray
    group_size: int | None = None

    def transposed(self, order: list[int]) -> Self:
        return replace(self, codes=self.codes.transpose(order), scale=self.scale.transpose(order))

    def scaled_up(self, gain: int) -> Self:
        """The same weight in larger codes. ``gain`` is a power of two, so nothing is rounded."""
        return replace(self, codes=self.codes * np.int8(gain), scale=self.scale / np.float32(gain))

    def overflows(self, low: float, high: float, bias: np.ndarray, axis: int) -> bool:
        """Whether inputs from ``low`` to ``high`` can take a channel's sum beyond int32."""
        others = tuple(each for each in range(self.codes.ndim) if each != axis)
        positive = self.codes.clip(min=0).sum(others, np.int64)
        negative = self.codes.sum(others, np.int64) - positive
        most, least = positive * high + negative * low, positive * low + negative * high
        return bool((most + bias >= 2**31).any() or (least + bias < -(2**31)).any())

    def with_bias(self, bias: np.ndarray, input_scale: float, axis: int) -> tuple[Self, np.ndarray]:
        """The bias in steps of ``input_scale * scale``, with weights whose scales allow that.

        Where the bias would overflow, it dwarfs all that the channel's weights can add, so they
        are rounded to a wider scale. A channel of zeros takes the finest scale that holds its bias.
        """
        others = tuple(each for each in range(self.codes.ndim) if each != axis)
        bias = np.expand_dims(bias.astype(np.float64), others)
        finest = np.maximum(np.abs(bias) / LARGEST_BIAS, 2 * SMALLEST_SCALE) / input_scale
        finest = np.maximum(finest, SMALLEST_SCALE)
        is_zero = ~self.codes.any(others, keepdims=True)
        scale = np.where(is_zero, finest, np.maximum(self.scale, finest)).astype(np.float32)
        codes = self.codes
        if (scale > self.scale).any():
            codes = np.rint(codes * np.where(is_zero, 0, self.scale) / scale).astype(np.int8)
        steps = np.rint(bias / (np.float32(input_scale) * scale)).astype(np.int32)
        return replace(self, codes=codes, scale=scale), steps.reshape(-1)


def of_marker(
    mark: WeightMark,
    operands: Sequence[Tensor | None],
    as_array: Callable[[Tensor], np.ndarray] = Tensor.numpy,
) -> tuple[Codes, Tensor | None]:
    """What training computes with, and the bias if the marker folds a batch norm.

    Args:
        as_array: For codes of a type that NumPy itself does not have, such as FP8.
    """
    if not all(each is None or each.isfinite().all() for each in operands):
        raise ValueError(f"the weight or batch norm of {mark.name} is not finite")
    weight, bias, mean, var, gamma, beta = [*operands, *[None] * 5][:6]
    assert weight is not None
    fmt, shift = mark.format, None
    rounded = QuantizedWeight.of("", weight, fmt, mark.stored)
    codes, scale = rounded.codes, rounded.scales
    if mark.eps is not None and mean is not None and var is not None:
        factor, shift = reference.fold(bias, reference.Norm(mean, var, gamma, beta, mark.eps))
        if not (factor.isfinite().all() and shift.isfinite().all()):
            raise ValueError(f"the batch norm after {mark.name} divides by zero or is not finite")
        factor = factor.view(-1, *[1] * (weight.dim() - 1 - mark.axis))
        scale = scale * factor
        if not fmt.full_range:  # whose lowest code has no opposite
            codes = fmt.number.encode(codes.float() * factor.sign())
            scale = scale.abs().clamp(min=SMALLEST_SCALE)
    return Codes(as_array(codes.contiguous()), scale.numpy(), fmt.group_size), shift
