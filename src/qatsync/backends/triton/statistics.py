"""Move a batch norm's running statistics where the batch's are finite, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.rounding import INFINITY

_BLOCK = 512


@triton.jit
def _lerp(pointer: tl.tensor, new: tl.tensor, momentum: float, mask: tl.tensor) -> None:
    old = tl.load(pointer, mask, other=0.0).to(tl.float32)
    tl.store(pointer, old * (1 - momentum) + new * momentum, mask)


@triton.jit
def _move(
    mean_ptr: tl.tensor,
    var_ptr: tl.tensor,
    batch_ptr: tl.tensor,
    momentum: float,
    channels: int,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists = channel < channels
    mean = tl.load(batch_ptr + channel, exists, other=0.0).to(tl.float32)
    var = tl.load(batch_ptr + channels + channel, exists, other=0.0).to(tl.float32)
    moves = exists & (tl.abs(mean) < INFINITY) & (tl.abs(var) < INFINITY)
    _lerp(mean_ptr + channel, mean, momentum, moves)
    _lerp(var_ptr + channel, var, momentum, moves)


def move(mean: Tensor, var: Tensor, batch: Tensor, momentum: float) -> None:
    """See ``reference.move_statistics``."""
    args = mean, var, batch.contiguous(), float(momentum), len(mean)
    launch(_move, -(-len(mean) // _BLOCK), args, (_BLOCK,))
