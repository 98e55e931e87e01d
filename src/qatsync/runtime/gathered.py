"""A layer whose weight FSDP or ZeRO-3 gathers for forward, frees, and gathers again for backward.

Autograd would keep the rounded copy of each weight until backward, and so each worker would hold
the whole model after all. Instead backward rounds the weight again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from qatsync import _memory
from qatsync import _torch_private as private
from qatsync.distributed import shards
from qatsync.ops.base import LayerCall
from qatsync.runtime.module_call import ModuleCall

_LARGE = 2**24  # bytes of a weight


def run(frame: ModuleCall, call: LayerCall, layer: Callable[..., Tensor], *args: Any) -> Tensor:
    """``layer(*args)``, which rounds the call's weight and multiplies its input by that."""
    if torch.compiler.is_compiling() or not _is_freed_before_backward(frame, call.weight):
        return layer(*args)

    def run_layer(_: Tensor) -> Tensor:
        # Small tensors settle in the holes that rounded weights leave, so the heap only grows.
        if call.weight.is_cpu and call.weight.nbytes >= _LARGE:
            _memory.trim()
        return layer(*args)

    # Recomputing stops short of the product. The input tells it the device, for autocast's state.
    return checkpoint(run_layer, call.input, use_reentrant=False, preserve_rng_state=False)


def _is_freed_before_backward(frame: ModuleCall, weight: Tensor) -> bool:
    if not (frame.state.workers.together and torch.is_grad_enabled()):
        return False
    if private.top_saved_tensors_hooks() is not None:  # a checkpoint drops the copy already
        return False
    caller: ModuleCall | None = frame
    while caller is not None:
        if shards.is_fsdp2(caller.module) or shards.is_fsdp1(caller.module):
            return True
        caller = caller.parent
    return shards.is_zero3(weight)
