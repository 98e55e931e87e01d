"""The state of a prepared model. All of it is in attributes of the root module.

- ``qatsync_ranges`` and ``qatsync_updates`` are buffers; ``formats/ranges.py`` explains them.
- ``qatsync_header`` and ``qatsync_frozen`` are buffers that repeat ``State``: ``state_dict.py``.
- ``_qatsync_pending`` is no buffer, since DDP would overwrite it with rank 0's between the
  forwards of one step. ``_qatsync_limits`` and ``_qatsync_momenta`` are constant.
- With learned formats, ``qatsync_clips`` is a buffer and ``qatsync_nudges`` a parameter, with an
  entry for each range and then for each clip; ``formats/learned.py`` explains them.
- ``_qatsync_provisional`` says that no range has been committed, without asking the device.
- ``_qatsync_loads`` counts the state dicts loaded since the workers last compared their models.
- ``_qatsync`` is a ``State``, which is replaced and never changed, so replicas can share it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qatsync.distributed.workers import Workers
from qatsync.formats.ranges import NOTHING
from qatsync.ops import UNBOUNDED, Span
from qatsync.planning.plan import Plan, Shared

if TYPE_CHECKING:
    from qatsync.runtime.quantizer import Quantizer

# An nn.Module with the attributes above, which a type checker takes for tensors or modules.
Root = Any
# On every prepared module: the method that prepare made its forward, even if others wrap it since.
MARK = "_qatsync_forward"


@dataclass(frozen=True)
class State(Shared):
    plan: Plan
    workers: Workers
    quantizer: "Quantizer | None"  # None runs the float model
    frozen_ranges: bool = False
    frozen_batch_norm: bool = False


def is_prepared(module: nn.Module) -> bool:
    return MARK in vars(module)


def is_root(module: nn.Module) -> bool:
    return "_qatsync" in vars(module)


def roots(model: nn.Module) -> list[Root]:
    """The prepared models in ``model``, which may be one itself or any wrapper around some."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    if is_root(model):
        return [model]
    found = [module for module in model.modules() if is_root(module)]
    if not found and is_prepared(model):
        raise ValueError(
            f"this {type(model).__name__} is only a part of a prepared model, which holds its "
            "ranges. Pass the whole, or a module that holds the whole and calls this part; or "
            "else prepare this part alone."
        )
    if not found:
        raise ValueError(
            f"this {type(model).__name__} is not a prepared model and holds none: "
            "call qatsync.prepare(model, example) first, and pass the model that was prepared"
        )
    return found


def change(root: Root, **changes: Any) -> None:
    root._qatsync = replace(root._qatsync, **changes)


@contextmanager
def computing_with(root: Root, quantizer: "Quantizer | None") -> Iterator[None]:
    before = root._qatsync.quantizer
    change(root, quantizer=quantizer)
    try:
        yield
    finally:
        change(root, quantizer=before)


def attach(root: Root, state: State, spans: list[Span]) -> None:
    """Add the state, with ``spans`` as the provisional ranges."""
    plan = state.plan
    like = next(p for p in root.parameters() if p.is_floating_point())
    dtype = torch.promote_types(like.dtype, torch.float32)
    # Without sites the tables have one spare row, since empty buffers break torch's replication.
    ranges = torch.tensor(spans or [(0.0, 0.0)], dtype=dtype, device=like.device)
    root._qatsync = state
    root.register_buffer("qatsync_ranges", ranges)
    root.register_buffer("qatsync_updates", ranges.new_zeros(len(ranges), dtype=torch.int64))
    root._qatsync_provisional, root._qatsync_loads = True, 0
    root._qatsync_pending = torch.full_like(ranges, NOTHING)
    root._qatsync_limits = ranges.new_tensor([site.limits for site in plan.sites] or [UNBOUNDED])
    momenta = [[0.0 if site.grid.learned else plan.recipe.momentum] for site in plan.sites]
    root._qatsync_momenta = ranges.new_tensor(momenta or [[0.0]])
    channels = plan.clips[-1].stop if plan.clips else 0
    if channels:
        root.register_buffer("qatsync_clips", ranges.new_ones(channels))
    if channels or any(site.grid.learned for site in plan.sites):
        # In the dtype of the other parameters, which FSDP requires.
        root.qatsync_nudges = nn.Parameter(like.new_zeros(len(ranges) + channels))
    # These two tell qatsync.DataParallel and qatsync.check what they need to know.
    root._merge_rules = {**getattr(root, "_merge_rules", {}), "_qatsync_pending": "max"}
    root._syncs_batch_norm = True


def follow_ranges(root: Root) -> None:
    """Bring the tensors that are no buffers to the device and dtype of the ranges."""
    ranges, pending = root.qatsync_ranges, root._qatsync_pending
    if pending.device != ranges.device or pending.dtype != ranges.dtype:
        with torch.inference_mode(False):
            root._qatsync_pending = pending.to(ranges)
            root._qatsync_limits = root._qatsync_limits.to(ranges)
            root._qatsync_momenta = root._qatsync_momenta.to(ranges)
