"""How the ranges of all sites move, as a few operations on whole tables.

``ranges`` has a ``(low, high)`` row per site, always finite. ``pending`` has a ``(-min, max)`` row
per site, which is ``-inf`` while nothing has been seen. ``updates`` counts each site's commits;
at 0 its range is provisional.
"""

import math

import torch
from torch import Tensor

NOTHING = -math.inf


def spans(pending: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """Observations as ``(low, high)`` rows within ``limits``, and which rows saw anything."""
    seen = torch.stack([-pending[:, 0], pending[:, 1]], dim=1)
    return seen.clamp(limits[:, :1], limits[:, 1:]), pending[:, 1] > NOTHING


def commit(ranges: Tensor, updates: Tensor, new: Tensor, seen: Tensor, momentum: Tensor) -> None:
    """Move the rows that saw something towards ``new``, without waiting for the device."""
    outright = (updates == 0) | (ranges == 0).all(dim=1)
    moved = torch.where(outright[:, None], new, torch.lerp(ranges, new, momentum))
    ranges.copy_(torch.where(seen[:, None], moved, ranges))
    updates.add_(seen)


def commit_observed(
    ranges: Tensor,
    updates: Tensor,
    pending: Tensor,
    observed: Tensor,
    limits: Tensor,
    momenta: Tensor,
    overflowed: Tensor | None,
) -> None:
    """Commit ``observed``, which has all workers' ``pending``, unless the step has overflowed."""
    new, seen = spans(observed, limits)
    if overflowed is not None:
        seen &= overflowed == 0
    commit(ranges, updates, new, seen, momenta)
    pending.masked_fill_(seen[:, None], NOTHING)
