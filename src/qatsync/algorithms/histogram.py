"""Calibration that clips outliers, from counts that add up exactly over batches and workers.

A value's bin is the top 16 bits of its float32 form. The bins are then the same everywhere
without a first pass over the data, and none is wider than 1/128 of the values in it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from qatsync.formats import reference
from qatsync.formats.scaled import SMALLEST_SCALE, ActivationFormat

BINS = 2**16
_SHRINK_CANDIDATES = 80


def count(x: Tensor) -> Tensor:
    top_bits = x.detach().float().flatten().view(torch.int32) >> 16
    return torch.bincount(top_bits + BINS // 2, minlength=BINS)


def filled_bins(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The middle and the count of each finite bin that is not empty, in rising order."""
    top_bits = torch.arange(BINS, dtype=torch.int32, device=counts.device) - BINS // 2
    middles = (top_bits * BINS + BINS // 2).view(torch.float32).double()
    filled = (counts > 0) & middles.isfinite()
    values, order = middles[filled].sort()
    return values, counts[filled][order].double()


def percentile_range(counts: Tensor, span: Tensor, percentile: float) -> Tensor:
    """The part of ``span`` that leaves out ``100 - percentile`` percent at each end."""
    values, weights = filled_bins(counts)
    if len(values) < 2:
        return span
    below = weights.cumsum(0)
    tail = below[-1] * (100 - percentile) / 100
    values[0], values[-1] = span  # the outermost bins are known exactly
    ends = torch.stack([values[below > tail][0], values[below >= below[-1] - tail][0]])
    if ends.abs().max() < SMALLEST_SCALE:
        return span  # a site that is nearly always zero would be left without a scale
    return ends.to(span.dtype).clamp(span[0], span[1])


def mse_range(counts: Tensor, span: Tensor, fmt: ActivationFormat) -> Tensor:
    """The part of ``span`` over which the grid has the least squared error."""
    values, weights = filled_bins(counts)
    best = cheapest_part(
        span, fmt, _SHRINK_CANDIDATES, lambda spans: _squared_errors(values, weights, spans, fmt)
    )
    return best.to(span.dtype).clamp(span[0], span[1])


def cheapest_part(
    span: Tensor, fmt: ActivationFormat, tries: int, costs: Callable[[Tensor], Tensor]
) -> Tensor:
    """The part of ``span`` that costs least, with so many ``tries`` for each end. In float64."""
    shrink = torch.logspace(0, -2, tries, dtype=torch.float64, device=span.device)
    best = span = span.double()
    # One end at a time, since activations are often lopsided. A symmetric grid has only one width.
    for ends in [[0, 1]] if fmt.symmetric else [[1], [0], [1]]:
        candidates = best.repeat(tries, 1)
        candidates[:, ends] = span[ends] * shrink[:, None]
        best = candidates[costs(candidates).argmin()]
    return best


def _squared_errors(
    values: Tensor, weights: Tensor, spans: Tensor, fmt: ActivationFormat
) -> Tensor:
    scale, zero_point, _ = (part[:, None] for part in reference.scale_and_zero_point(spans, fmt))
    steps = fmt.number.round(values / scale).clamp(
        fmt.number.qmin - zero_point, fmt.number.qmax - zero_point
    )
    return ((steps * scale - values).square() * weights).sum(dim=1)
