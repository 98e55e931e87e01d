"""The gradient of the learned scales, where no wrapper makes it the same on all workers.

Their one parameter belongs to the root. So DDP or FSDP on a model's parts never sees it, and with
tensor parallelism each worker has only its own shards' share of the gradient. Both are put right
during backward, since clipping and loss scaling must see the same gradient on all workers.
"""

import weakref
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from qatsync import _torch_private as private
from qatsync.distributed import batch_norm, messages, shards
from qatsync.runtime.state import Root
from qatsync.runtime.tables import log_scale_deltas

_watched = WeakIdKeyDictionary()  # the parameters that have the hook
_due: "weakref.WeakSet[Root]" = weakref.WeakSet()  # DDP is averaging their parts' gradients
averaged: "weakref.WeakSet[Root]" = weakref.WeakSet()  # here, or by a wrapper of the whole


def watch(root: Root) -> None:
    """Called before every forward, since sharding and loading replace the parameter."""
    deltas = log_scale_deltas(root)
    if deltas is None or torch.compiler.is_compiling() or deltas in _watched:
        return
    if deltas.requires_grad and deltas.is_leaf and root._qatsync.workers.together:
        hook = partial(_on_gradient, weakref.ref(root), weakref.ref(deltas))
        _watched[deltas] = deltas.register_hook(unserializable_hook(hook))


def follow_parts(root: Root, syncing: bool) -> None:
    """A wrapper of a part says whether it will average gradients in the coming backward."""
    watch(root)
    averaged.add(root)
    (_due.add if syncing else _due.discard)(root)


def _on_gradient(root_ref: "weakref.ref[Root]", own: "weakref.ref[Tensor]", grad: Tensor) -> Tensor:
    root, deltas = root_ref(), own()
    if root is None or deltas is None:
        return grad
    if root in _due or shards.uses_fsdp(root):
        averaged.add(root)
        # By then every bucket has been launched, so all workers have one order of collectives.
        private.after_backward(partial(_average, root, deltas))
    if (mesh := root._qatsync.workers.tensor_mesh) is not None:
        grad = grad.clone()
        shards.local(grad).copy_(_over_shards(shards.local(grad), mesh))
    return grad


def _over_shards(grad: Tensor, mesh: Any) -> Tensor:
    """Adds up the shares of the tensor-parallel workers.

    Between two layers a shard is a plain tensor, like a replicated one. But only a replicated site
    has the same gradient on all workers, up to the order of a sum, and that must be counted once.
    """
    noise = 1e-12 if grad.dtype == torch.float64 else 1e-4
    for axis in range(mesh.ndim):
        parts = [torch.empty_like(grad) for _ in range(mesh.size(axis))]
        dist.all_gather(parts, grad.contiguous(), mesh.get_group(axis))
        shares = torch.stack(parts)
        same = torch.isclose(shares, shares[0], rtol=noise, atol=0).all(0)
        grad = torch.where(same, shares[0], shares.sum(0))
    return grad


@torch.no_grad()
def _average(root: Root, deltas: Tensor) -> None:
    if deltas.grad is not None:  # or else FSDP has taken it, to do the same
        grad = shards.local(deltas.grad)
        grad.copy_(mean(root, grad, "the gradient of the learned scales"))


def mean(root: Root, values: Tensor, place: str) -> Tensor:
    workers = root._qatsync.workers
    rows = batch_norm.rows_for(root.qatsync_ranges.dtype, workers)
    return messages.long_sum(values, place, workers, rows) / workers.size
