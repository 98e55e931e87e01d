"""What the workers exchange once in each step: observations, learned steps, and a checksum."""

from typing import Any

import torch
from torch import Tensor

from qatsync.distributed import batch_norm, messages, shards
from qatsync.formats import ranges
from qatsync.interception.sync_norm import is_stock
from qatsync.runtime.state import Root
from qatsync.runtime.tables import log_scale_deltas
from qatsync.training import agreement, learned_sync

_PARTED = (
    "qatsync: the workers' ranges, learned scales or batch-norm statistics differ. Load a "
    "checkpoint on all of them, or on rank 0 before DistributedDataParallel's first training step."
)


def from_all_workers(root: Root) -> tuple[Tensor, Tensor | None]:
    """The observations of all workers, and the whole of the learned scales' step."""
    state, pending = root._qatsync, root._qatsync_pending
    workers, deltas = state.workers, log_scale_deltas(root)
    mesh = getattr(deltas, "device_mesh", None)
    if deltas is not None and mesh is not None and mesh.size() != workers.size:
        deltas, mesh = deltas.full_tensor(), None
    if not workers.together:
        return pending, deltas if deltas is None or mesh is None else deltas.to_local()
    if not commits_by_message(root):
        return pending, deltas
    agreement.sync_ranks_once(root)
    own = [pending.flatten()] if mesh is None else [pending.flatten(), _own_shard(deltas, pending)]
    merged = _checked_max(root, own, "the commit of ranges").to(pending.dtype)
    size = pending.numel()
    if mesh is not None:
        deltas = merged[size:]
    elif deltas is not None and root not in learned_sync.averaged:
        # Nothing has averaged their gradient, so each worker has taken another step.
        deltas = learned_sync.mean(root, deltas, "the commit of learned scales")
    return merged[:size].view_as(pending), deltas


def commits_by_message(root: Root) -> bool:
    state = root._qatsync
    return not state.frozen_ranges and bool(state.plan.sites or state.plan.learns_scales)


def check_in(root: Root) -> None:
    """The commit's check that the workers have one state, for a step without a commit."""
    if root._qatsync.plan.sites or len(_synced_floats(root)) > 1:
        _checked_max(root, [], "a step with fixed ranges")


def check_in_if_sharded(root: Root) -> None:
    """After an optimizer's step, which all workers of a sharded model take. DDP does it earlier."""
    if root._qatsync.workers.together and not commits_by_message(root) and shards.has_shards(root):
        agreement.sync_ranks_once(root)
        check_in(root)


def announce(root: Root, place: str) -> None:
    """Raise unless all workers are at ``place``."""
    _reduce(root, root.qatsync_ranges.new_empty(0), "sum", place)


def _reduce(root: Root, values: Tensor, op: str, place: str) -> Tensor:
    workers = root._qatsync.workers
    rows = batch_norm.rows_for(root.qatsync_ranges.dtype, workers)
    return messages.reduce(values, op, place, workers, rows)


def _checked_max(root: Root, parts: list[Tensor], place: str) -> Tensor:
    """The maximum of ``parts`` over the workers. Raises if their states have come apart."""
    workers = root._qatsync.workers
    checksum = torch.nn.utils.get_total_norm(_synced_floats(root), 1).view(1)
    merged = _reduce(root, torch.cat([*parts, checksum, -checksum]), "max", place)
    largest, smallest = merged[-2], -merged[-1]
    # GPUs of different kinds may round differently. NaN is for the loss to show.
    messages.expect(~(largest - smallest > 1e-5 * largest), _PARTED, workers)
    return merged[:-2]


def _synced_floats(root: Root) -> list[Tensor]:
    return [t for t in agreement.state_buffers(root, is_stock) if t.is_floating_point()]


def _own_shard(deltas: Any, like: Tensor) -> Tensor:
    """This worker's shard of the deltas, padded with -inf so that a MAX all-reduce gathers them."""
    whole = like.new_full(deltas.shape, ranges.NOTHING)
    part, mesh = whole, deltas.device_mesh
    for axis, placement in enumerate(deltas.placements):
        if placement.is_shard():
            size = -(-len(part) // mesh.size(axis))
            part = part[size * mesh.get_local_rank(axis) :][:size]
    part.copy_(deltas.to_local().nan_to_num(0.0))
    return whole
