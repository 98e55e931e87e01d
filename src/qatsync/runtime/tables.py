"""The tensors of a prepared model. All are attributes of its root, with their final shapes."""

from typing import Any

import torch
from torch import Tensor, nn

from qatsync.distributed import shards
from qatsync.formats.ranges import NOTHING
from qatsync.ops.sites import UNBOUNDED, Stretch
from qatsync.planning.plan import Plan


class Tables(nn.Module):
    """For type checkers only: a prepared model keeps its own class, and gains these attributes."""

    # Buffers with a row for each site, which formats/ranges.py explains.
    qatsync_ranges: Tensor
    qatsync_updates: Tensor
    # No buffer, since DDP would overwrite it with rank 0's between the forwards of one step.
    _qatsync_pending: Tensor
    # Constants with a row for each site.
    _qatsync_limits: Tensor
    _qatsync_momenta: Tensor
    # With learned formats: a buffer, and a parameter of log-scale deltas for each range and then
    # for each clip. formats/learned.py explains them.
    qatsync_clips: Tensor
    qatsync_nudges: nn.Parameter
    # Buffers, if any weight has pinned scales, or input factors.
    qatsync_scales: Tensor
    qatsync_factors: Tensor
    # Inside calibrate: extremes, histograms and the best ratios.
    _qatsync_seen: Tensor
    _qatsync_counts: Tensor
    _qatsync_best_clips: Tensor
    # These two tell qatsync.DataParallel and qatsync.check what they need to know.
    _merge_rules: dict[str, Any]
    _syncs_batch_norm: bool


def flat_tables(plan: Plan) -> dict[str, tuple[Stretch, ...]]:
    """The buffers in which weight sites have stretches. Each exists only if any site has one."""
    return {
        "qatsync_clips": plan.clips,
        "qatsync_scales": plan.pinned,
        "qatsync_factors": plan.factors,
    }


def create_tables(root: Tables, plan: Plan, device: torch.device | None = None) -> None:
    """With the provisional ranges of the plan's examples, in the place of any earlier tables."""
    others = [parameter for name, parameter in root.named_parameters() if name != "qatsync_nudges"]
    like = next(parameter for parameter in others if parameter.is_floating_point())
    device = device or shards.device_of(like)
    dtype = torch.promote_types(like.dtype, torch.float32)
    # Without sites the tables have one spare row, since empty buffers break torch's replication.
    ranges = torch.tensor(plan.spans or [(0.0, 0.0)], dtype=dtype, device=device)
    root.register_buffer("qatsync_ranges", ranges)
    root.register_buffer("qatsync_updates", ranges.new_zeros(len(ranges), dtype=torch.int64))
    root._qatsync_pending = torch.full_like(ranges, NOTHING)
    root._qatsync_limits = ranges.new_tensor([site.limits for site in plan.sites] or [UNBOUNDED])
    momenta = [[0.0 if site.format.learned else plan.recipe.momentum] for site in plan.sites]
    root._qatsync_momenta = ranges.new_tensor(momenta or [[0.0]])
    for name, stretches in flat_tables(plan).items():
        if stretches:
            root.register_buffer(name, ranges.new_ones(stretches[-1].stop))
        elif hasattr(root, name):
            delattr(root, name)
    count = len(ranges) + (plan.clips[-1].stop if plan.clips else 0)
    # In the dtype of the other parameters, which FSDP requires.
    zeros = torch.zeros(count, dtype=like.dtype, device=device)
    _set_deltas(root, shards.replicated_among(others, zeros) if plan.learns_scales else None)
    root._merge_rules = {**getattr(root, "_merge_rules", {}), "_qatsync_pending": "max"}
    root._syncs_batch_norm = True


def _set_deltas(root: Tables, zeros: Tensor | None) -> None:
    """An optimizer may hold the parameter, so it stays the same object if it can."""
    known = log_scale_deltas(root)
    if zeros is None:
        if known is not None:
            del root.qatsync_nudges
    elif known is None or (known.shape != zeros.shape and type(known) is not nn.Parameter):
        root.qatsync_nudges = nn.Parameter(zeros)
    elif known.shape != zeros.shape:
        known.data, known.grad = zeros, None


def log_scale_deltas(root: Tables) -> Any:
    """The parameter of the learned scales, which may be sharded, or None if none is learned."""
    return getattr(root, "qatsync_nudges", None)


def follow_ranges(root: Tables) -> None:
    """Bring the tensors that are no buffers to the device and dtype of the ranges."""
    ranges, pending = root.qatsync_ranges, root._qatsync_pending
    if pending.device != ranges.device or pending.dtype != ranges.dtype:
        with torch.inference_mode(False):
            root._qatsync_pending = pending.to(ranges)
            root._qatsync_limits = root._qatsync_limits.to(ranges)
            root._qatsync_momenta = root._qatsync_momenta.to(ranges)
