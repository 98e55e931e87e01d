"""Setting the ranges of activations from the tuning batches."""

import warnings

import torch
from torch import Tensor

from qatsync.algorithms import histogram
from qatsync.algorithms.calibration import Calibration, calibrating, extremes_so_far
from qatsync.algorithms.tuning.judge import Judge
from qatsync.algorithms.tuning.runs import Runs
from qatsync.algorithms.tuning.tails import clipping_weights
from qatsync.formats import reference
from qatsync.ops.sites import ActivationSite

_CANDIDATES = 120
_OUTERMOST = 8  # values, whose spread says how much further other data may go


@torch.no_grad()
def choose_ranges(runs: Runs, judge: Judge) -> float:
    """The best of those with the least harm, the least squared error, or the extremes.

    Returns the error on the held-out batches.
    """
    if not runs.plan.sites:
        return judge.error()
    with warnings.catch_warnings(), calibrating(runs.root, "mse"):
        warnings.filterwarnings("ignore", "qatsync: calibration never reached")  # said before
        runs.over(runs.tuning, Calibration(), "choosing ranges")
        extremes = extremes_so_far(runs.root)
        counts = runs.workers.sum_(runs.root._qatsync_counts.to(runs.device, copy=True)).cpu()
    table, weights = runs.root.qatsync_ranges, clipping_weights(runs)
    chosen = extremes.to("cpu", copy=True)
    for site in runs.plan.sites:
        seen = counts[site.row].double() / runs.tuning.copies
        chosen[site.row] = least_harmful(site, seen, chosen[site.row], weights[site.row])
    return _take_best(table, [chosen, table.clone(), extremes], judge)


def _take_best(table: Tensor, candidates: list[Tensor], judge: Judge) -> float:
    errors = []
    for candidate in candidates:
        table.copy_(candidate)
        errors.append(judge.error())
    table.copy_(candidates[errors.index(min(errors))])
    return min(errors)


def least_harmful(site: ActivationSite, counts: Tensor, span: Tensor, weights: Tensor) -> Tensor:
    """The range with the least squared error, where clipping at each end has its own weight.

    It may be wider than ``span``, the extremes, since other data will pass those.
    """
    values, counts = histogram.filled_bins(counts)
    if len(values) < 2:
        return span
    values[0], values[-1] = span  # the outermost bins are known exactly
    reach = _next_extremes(values, counts).clamp(*site.limits)
    values, counts = torch.cat([values, reach]), torch.cat([counts, counts.new_ones(2)])
    best = histogram.cheapest_part(
        reach, site.format, _CANDIDATES, lambda spans: _harm(site, values, spans, weights) @ counts
    )
    return best.to(span.dtype)


def _next_extremes(values: Tensor, counts: Tensor) -> Tensor:
    """As far beyond each end as its outermost values are apart. A bounded tensor gets no room."""
    few = min(_OUTERMOST, counts.sum().item() / 4)
    low = values[counts.cumsum(0) >= few][0]
    high = values[counts.flip(0).cumsum(0).flip(0) >= few][-1]
    ends = values[[0, -1]]
    beyond = 2 * ends - torch.stack([low, high])
    return beyond.where(ends * ends.new_tensor([-1, 1]) > 0, ends)  # no other sign will appear


def _harm(site: ActivationSite, values: Tensor, spans: Tensor, weights: Tensor) -> Tensor:
    """For each span and each value."""
    number = site.format.number
    scale, zero, usable = (x[:, None] for x in reference.scale_and_zero_point(spans, site.format))
    steps = values / scale
    inside = steps.clamp(number.qmin - zero, number.qmax - zero)
    clipping = (steps - inside).square() * torch.where(steps < inside, weights[0], weights[1])
    harm = ((number.round(inside.clone()) - inside).square() + clipping) * scale.square()
    return harm.where(usable, torch.finfo(torch.float32).max)
