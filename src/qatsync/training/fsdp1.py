"""Training under FullyShardedDataParallel, which flattens the learned scales' parameter."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from qatsync import _torch_private as private
from qatsync.distributed import shards
from qatsync.runtime import meta
from qatsync.runtime.state import Root, is_root
from qatsync.training import learned_sync


def adopt(wrapper: nn.Module, inner: nn.Module) -> None:
    shards.note_fsdp1(wrapper, inner)
    for path, module in inner.named_modules():
        if not is_root(module):
            continue
        if shards.fsdp1_wrapper(module) is None:  # its parameters are in this wrapper's flat one
            shards.note_fsdp1(wrapper, module)
        learned_sync.averaged.add(module)
        prefix = shards.key_prefix(path)
        private.fsdp1_keep_dtype(wrapper, [prefix + name for name in meta.own_buffers(module)])


def deltas_whole(root: Root) -> AbstractContextManager[Any]:
    """Inside, the log-scale deltas can be read and zeroed."""
    if not root._qatsync.plan.learns_scales:
        return nullcontext()
    return shards.fsdp1_unit_whole(root, writeback=True)
