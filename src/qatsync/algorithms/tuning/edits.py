"""Writing to a model's tensors, which may be sharded, in a way that can be undone."""

import weakref
from typing import Any

import torch
from torch import Tensor

from qatsync.distributed import shards
from qatsync.ops.weight_sources import attribute
from qatsync.runtime.replanning import take_plan
from qatsync.runtime.state import Root
from qatsync.runtime.tables import log_scale_deltas


class Edits:
    """Tensors go by their state-dict keys. If they are sharded, all workers must read and write."""

    def __init__(self, root: Root) -> None:
        self.root = root
        # Kept, since FSDP puts other tensors in their places during a forward.
        self.written: dict[str, Tensor] = {}
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()

    def snapshot(self) -> "Snapshot":
        """While it lives, it gets a copy of each tensor that is about to be written."""
        self._snapshots.add(snapshot := Snapshot(self))
        return snapshot

    def read(self, key: str) -> Tensor:
        return shards.Reader(None)(attribute(self.root, key)).detach()

    def write(self, key: str, values: Tensor) -> None:
        tensor = attribute(self.root, key)
        self.write_shard(key, _own_shard(tensor, values.to(tensor.dtype)))

    @torch.no_grad()
    def write_shard(self, key: str, values: Tensor) -> None:
        shard = shards.local(self.written.setdefault(key, attribute(self.root, key)))
        if lacking := [each for each in self._snapshots if key not in each.shards]:
            copy = shard.detach().to("cpu", copy=True)  # the device has no room for another model
            for snapshot in lacking:
                snapshot.shards[key] = copy
        shard.copy_(values)


class Snapshot:
    """The model at one moment: its plan, its tables, and what has been written since."""

    def __init__(self, edits: Edits) -> None:
        self._edits, root = edits, edits.root
        self.shards: dict[str, Tensor] = {}
        self._plan, self._provisional = root._qatsync.plan, root._qatsync_provisional
        own = [name for name, _ in root.named_buffers(recurse=False) if name.startswith("qatsync_")]
        self._tables = {name: getattr(root, name).clone() for name in (*own, "_qatsync_pending")}
        self._deltas = log_scale_deltas(root)

    def read(self, key: str) -> Tensor:
        """A tensor as it was then."""
        if key not in self.shards:
            return self._edits.read(key)
        like = self._edits.written[key]
        shard = self.shards[key].to(shards.device_of(like))
        return shard if not shards.is_dtensor(like) else _whole(shard, like)

    def restore_one(self, key: str) -> None:
        if key in self.shards:
            self._edits.write_shard(key, self.shards[key])

    @torch.no_grad()
    def restore(self) -> None:
        root = self._edits.root
        for key in reversed(list(self.shards)):  # a tensor may have two keys
            self.restore_one(key)
        if root._qatsync.plan is not self._plan:
            if self._deltas is not None:  # an optimizer may hold this very parameter
                root.qatsync_nudges = self._deltas
            take_plan(root, self._plan)
        for name, values in self._tables.items():
            getattr(root, name).copy_(values)
        root._qatsync_provisional = self._provisional


def _own_shard(like: Any, whole: Tensor) -> Tensor:
    if not shards.is_dtensor(like):
        return whole
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = like.device_mesh, like.placements
    return distribute_tensor(whole, mesh, placements, src_data_rank=None).to_local()


def _whole(shard: Tensor, like: Any) -> Tensor:
    mesh, placements = like.device_mesh, like.placements
    spread = type(like).from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())
    return spread.full_tensor()
