"""Round a weight that has a scale for each group, and cast it for autocast, in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import result_dtype
from qatsync.backends.triton.rounding import SMALLEST_SCALE, divide, round_half_even

_BLOCK = 1024


@triton.jit
def _forward(
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    groups: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    element = group * SIZE + tl.arange(0, SIZE)[None, :]
    w = tl.load(weight_ptr + element, group < groups, other=0.0).to(tl.float32)
    down, up = -tl.min(w, 1, keep_dims=True), tl.max(w, 1, keep_dims=True)
    far, near = divide(tl.maximum(down, up), QMIN * -1.0), divide(tl.minimum(down, up), QMAX * 1.0)
    # Rounding is the same on both sides of zero, so a scale's sign changes only the codes.
    scale = tl.maximum(tl.maximum(far, near), SMALLEST_SCALE)
    tl.store(out_ptr + element, round_half_even(divide(w, scale)) * scale, group < groups)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, size: int, qmin: int, qmax: int) -> Tensor:
        out = torch.empty_like(weight, dtype=result_dtype(weight))
        groups, each = weight.numel() // size, max(_BLOCK // size, 1)
        launch(_forward, -(-groups // each), (weight, out, groups), (qmin, qmax, size, each))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None, None


def rounded(weight: Tensor, size: int, qmin: int, qmax: int) -> Tensor:
    """See ``reference.fake_quantize_weight``. ``weight`` is contiguous."""
    return _Round.apply(weight, size, qmin, qmax)
