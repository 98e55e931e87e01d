"""The commit of ranges, which in torch's ops would be a twentieth of an eager step on a GPU."""

import torch
from torch import Tensor

from qatsync.backends.dispatch import suits_kernels
from qatsync.backends.opaque import kernels
from qatsync.formats import ranges as reference


def commit_observed(
    ranges: Tensor,
    updates: Tensor,
    pending: Tensor,
    observed: Tensor,
    limits: Tensor,
    momenta: Tensor,
    overflowed: Tensor | None,
) -> None:
    """See ``ranges.commit_observed``."""
    tables = ranges, updates, pending, observed, limits, momenta
    overflowed = None if overflowed is None else overflowed.to(ranges.device)
    is_usual = all(t.device == ranges.device and t.is_contiguous() for t in tables)
    if is_usual and ranges.dtype == torch.float32 and suits_kernels(ranges):
        kernels("commit").commit(tables, overflowed)
        torch.autograd.graph.increment_version((ranges, updates, pending))
    else:
        reference.commit_observed(*tables, overflowed)
