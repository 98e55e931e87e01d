"""Choosing a factor for each input channel, by the noise that rounding would then leave.

Multiplying a channel by a factor, and dividing its weights by it, keeps a layer's function but
moves difficulty between its input and its weight. The candidates are those of SmoothQuant, AWQ and
cross-layer equalization. They are rounded to powers of two, which keep every bit of the function.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qatsync.algorithms.tuning.channels import Channels
from qatsync.algorithms.tuning.matrices import Layout
from qatsync.formats import reference
from qatsync.formats.integer import Integer
from qatsync.formats.scaled import ActivationFormat, WeightFormat

_MOST_ROWS = 256
_LEFT_BY_RECONSTRUCTION = 0.5  # of a weight's noise
_TOKEN_REACH = 4.0  # deviations, which is about what the range of one token covers


class Reader(NamedTuple):
    """A layer that reads the channels. A sample of its output channels stands for all."""

    weight: Tensor
    format: WeightFormat
    layout: Layout
    weight_in_noise: float  # how many of its channels each stands for

    @classmethod
    def of(cls, weight: Tensor, fmt: WeightFormat, axis: int, groups: int) -> "Reader":
        step = 1 if groups > 1 else -(-weight.shape[axis] // _MOST_ROWS)
        part = reference.widened(weight.movedim(axis, 0)[::step].movedim(0, axis).cpu()).double()
        return cls(part, fmt, Layout(part.shape, axis, groups), weight.numel() / part.numel())

    def column_powers(self, channels: int) -> Tensor:
        powers = self.layout.matrices(self.weight).square().sum(1)
        return powers.view(channels, -1).sum(1) * self.weight_in_noise

    def noise(self, factors: Tensor, variance: Tensor) -> float:
        layout, fmt = self.layout, self.format
        grouped, shared, _ = fmt.grouped(self.weight / layout.weight(layout.columns(factors)))
        steps = fmt.scales(grouped, shared, None).expand_as(grouped).reshape(layout.shape)
        powers = layout.matrices(steps).square() * layout.columns(variance * factors.square())
        return powers.sum().item() * self.weight_in_noise * _LEFT_BY_RECONSTRUCTION


class Maker(NamedTuple):
    """A layer with one scale in all, whose rows would be multiplied by the factors."""

    largest: Tensor  # the largest weight of each row
    noise_per_step: float  # in each output, over the square of that


class Choice(NamedTuple):
    factors: Tensor
    gain: float  # the power of the noise without them, over that with them


def choose(
    channels: Channels,
    readers: Sequence[Reader],
    fmt: ActivationFormat | None,
    maker: Maker | None,
    dtype: torch.dtype,
) -> Choice:
    """``fmt`` is that of the readers' input. All tensors are on the CPU, and in float64."""
    ends, variance = channels.ends, channels.variance
    if fmt is not None and fmt.dynamic_dims:
        reach = _TOKEN_REACH * variance.sqrt()
        ends = ends.minimum(
            torch.stack([reach - channels.mean, reach + channels.mean]).clamp(min=0)
        )
    columns = torch.stack([reader.column_powers(len(variance)) for reader in readers]).sum(0)

    def noise(factors: Tensor) -> float:
        """Up to a constant: rounding in steps of ``s`` has the power ``s ** 2 / 12``."""
        on_inputs = 0.0
        if fmt is not None and isinstance(fmt.number, Integer):
            span = (ends * factors).amax(1) * ends.new_tensor([-1, 1])
            on_inputs += reference.scale_and_zero_point(span, fmt)[0].item() ** 2
        if maker is not None:
            on_inputs += (maker.largest * factors).max().item() ** 2 * maker.noise_per_step
        passed_on = (columns / factors.square()).sum().item()
        return on_inputs * passed_on + sum(each.noise(factors, variance) for each in readers)

    limit = 5 if dtype == torch.float16 else 12
    # Factors that fit all the extremes would leave a range that other data overshoots.
    largest = ends.minimum(channels.ends_of_half).amax(0)
    sizes = _sizes(largest, variance.sqrt(), columns.sqrt(), maker)
    candidates = [torch.ones_like(variance), *(_as_factors(each, limit) for each in sizes)]
    noises = [noise(each) for each in candidates]
    best = min(range(len(noises)), key=noises.__getitem__)
    gain = noises[0] / noises[best] if 0 < noises[best] < math.inf else 1.0
    return Choice(candidates[best], gain)


def _sizes(
    largest: Tensor, spread: Tensor, columns: Tensor, maker: Maker | None
) -> Iterator[Tensor]:
    """Each candidate for what to divide the channels by."""
    columns = columns.clamp(min=1e-2 * columns.median().item())
    largest, spread = _floored(largest, columns), _floored(spread, columns)
    for strength in (0.5, 0.75, 1.0):
        yield largest**strength / columns ** (1 - strength)
    yield largest.clamp(min=largest.quantile(0.9).item())
    yield (spread / columns).sqrt()
    yield (spread / columns) ** 0.25
    if maker is not None:
        yield (_floored(maker.largest, columns) / columns).sqrt()


def _floored(sizes: Tensor, columns: Tensor) -> Tensor:
    """A channel that is rarely active may be larger on other data, so it must not be blown up.

    One that is small because of its unit shows that by its large weights.
    """
    if not (active := sizes > 0).any():
        return torch.ones_like(sizes)
    usual_effect = (sizes * columns)[active].median()
    return sizes.maximum((usual_effect / columns).minimum(sizes[active].median()) / 2)


def _as_factors(sizes: Tensor, limit: int) -> Tensor:
    exponents = (sizes.median() / sizes).log2().nan_to_num(0.0)
    return exponents.round().clamp(-limit, limit).exp2()
