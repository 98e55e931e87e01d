"""Commit the observations of all sites in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.rounding import INFINITY

_BLOCK = 128


@triton.jit
def _commit(
    ranges_ptr: tl.tensor,
    updates_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    observed_ptr: tl.tensor,
    limits_ptr: tl.tensor,
    momenta_ptr: tl.tensor,
    overflowed_ptr: tl.tensor,
    rows: int,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    side = tl.arange(0, 2)[None, :]
    seen = tl.load(observed_ptr + 2 * row + 1, row < rows, other=-INFINITY) > -INFINITY
    if overflowed_ptr is not None:
        seen &= tl.load(overflowed_ptr + 0 * row) == 0
    new = tl.load(observed_ptr + 2 * row + side, seen, other=0.0) * (2 * side - 1)
    new = tl.maximum(new, tl.load(limits_ptr + 2 * row, seen, other=0.0))
    new = tl.minimum(new, tl.load(limits_ptr + 2 * row + 1, seen, other=0.0))
    old = tl.load(ranges_ptr + 2 * row + side, seen, other=0.0)
    updates = tl.load(updates_ptr + row, seen, other=0)
    momentum = tl.load(momenta_ptr + row, seen, other=0.0)
    # As torch.lerp, which is exact at both ends.
    moved = tl.where(
        momentum < 0.5, old + momentum * (new - old), new - (new - old) * (1 - momentum)
    )
    outright = (updates == 0) | (tl.max(tl.abs(old), 1, keep_dims=True) == 0)
    tl.debug_barrier()  # other threads read what this one is about to overwrite
    tl.store(ranges_ptr + 2 * row + side, tl.where(outright, new, moved), seen)
    tl.store(updates_ptr + row, updates + 1, seen)
    tl.store(pending_ptr + 2 * row + side, -INFINITY, seen)


def commit(tables: tuple[Tensor, ...], overflowed: Tensor | None) -> None:
    """See ``ranges.commit_observed``, whose tensors these are."""
    rows = len(tables[0])
    launch(_commit, -(-rows // _BLOCK), (*tables, overflowed, rows), (_BLOCK,))
