"""Rounding a weight by the kernels, with its gradients, in eager mode and in a compiled graph."""

from typing import Any

import torch
from torch import Tensor

from qatsync.backends import kernel_ops
from qatsync.backends.opaque import one_node
from qatsync.formats.learned import GAIN
from qatsync.formats.scaled import StoredScales

_NONE_STORED = StoredScales()


@one_node
def rounded(
    weight: Tensor,
    ratio: Tensor | None,
    delta: Tensor | None,
    pinned: Tensor | None,
    grid: list[int],
    dtype: torch.dtype,
) -> Tensor:
    """See ``reference.fake_quantize_weight``. Stored scales come through ``for_kernels``."""
    return _Round.apply(weight, ratio, delta, pinned, grid, dtype)


def for_kernels(stored: StoredScales | None, weight: Tensor) -> StoredScales:
    if stored is None:
        return _NONE_STORED
    ratio, delta, pinned = stored
    return StoredScales(_beside(ratio, weight), delta, _beside(pinned, weight))


def _beside(scales: Tensor | None, weight: Tensor) -> Tensor | None:
    if scales is None or (scales.dtype, scales.get_device()) == (
        torch.float32,
        weight.get_device(),
    ):
        return scales
    return scales.to(weight.device, torch.float32)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        ratio: Tensor | None,
        delta: Tensor | None,
        pinned: Tensor | None,
        grid: list[int],
        dtype: torch.dtype,
    ) -> Tensor:
        out, *scales = kernel_ops.round_weight(weight, ratio, pinned, grid, dtype)
        if scales:
            ctx.save_for_backward(weight, scales[0])
        ctx.grid, ctx.clips, ctx.learned = grid, len(scales) > 0, delta is not None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_delta = None
        if ctx.clips:
            weight, scales = ctx.saved_tensors
            grad, grad_delta = through_clipping(grad, weight, scales, ctx.grid, ctx.learned)
        return grad, None, grad_delta, None, None, None


def through_clipping(
    grad: Tensor, weight: Tensor, scales: Tensor, grid: list[int], learned: bool
) -> tuple[Tensor, Tensor | None]:
    """From the rounded weight's gradient: the weight's, and each channel's log-scale delta's."""
    if torch.is_grad_enabled():  # a gradient penalty will differentiate this too
        weight = weight.detach()
        passes = kernel_ops.weight_gradients(torch.ones_like(weight), weight, scales, grid)[0]
        out = kernel_ops.round_weight(weight, None, scales, grid, weight.dtype)[0]
        grad, sums = grad * passes, grad.float() * (out - passes * weight)
    else:
        grad, sums = kernel_ops.weight_gradients(grad, weight, scales, grid)
    if not learned:
        return grad, None
    if sums.shape != weight.shape[:1]:
        sums = sums.reshape(weight.shape[0], -1).sum(1)
    return grad, sums / GAIN
