"""Batch norm over the rows of all replicas.

They meet once, in forward. Their moments are joined by ordinary differentiable operations, so
backward is one graph across the devices and nobody waits in it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatsync.parallel.data_parallel.seat import Seat


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, in at least float32, saving no wider copy of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if x.numel() == 0:
            moments = wide.new_zeros(2, x.shape[1])
        else:
            variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
            moments = torch.stack([mean, variance])
        ctx.save_for_backward(x, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, moments = ctx.saved_tensors
        shape = (2, -1, *[1] * (x.dim() - 2))
        of_mean, of_variance = (grad / max(x.numel() // x.shape[1], 1)).reshape(shape)
        return torch.addcmul(of_mean, x - moments.reshape(shape)[0], of_variance, value=2).to(x)


def batch_norm(
    seat: Seat,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """``F.batch_norm``, as if it were given every replica's input."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    channels = input.shape[1]
    place = seat.place(f"the {channels}-channel batch norm", running_mean, weight, bias)
    if not seat.can_meet():
        raise RuntimeError(
            f"{place} is in a reentrant checkpoint, whose backward sees only one replica's rows. "
            "Pass use_reentrant=False to checkpoint, or sync=False to DataParallel."
        )
    offers = seat.exchange(place, lambda: (input.numel() // channels, _Moments.apply(input)))
    count = sum(size for size, _ in offers)
    if count == 1:
        raise ValueError(f"{place} expected more than 1 value per channel when training")
    if count == 0:
        return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    mean, variance = _pool([(size / count, moments.to(input.device)) for size, moments in offers])
    if running_mean is not None and running_var is not None:
        # Through .data, as torch's kernel moves no version: an earlier graph may have saved them.
        unbiased = variance.detach() * (count / (count - 1))
        running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.data.lerp_(unbiased.to(running_var.dtype), momentum)
    return _normalize(input, mean, variance, weight, bias, eps)


def _pool(parts: list[tuple[float, Tensor]]) -> tuple[Tensor, Tensor]:
    """Moments of the whole from each part's share and moments, with no large terms to cancel."""
    mean = torch.stack([moments[0] * share for share, moments in parts]).sum(0)
    spreads = [(moments[1] + (moments[0] - mean).square()) * share for share, moments in parts]
    return mean, torch.stack(spreads).sum(0)


def _normalize(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    # The fused kernel takes statistics as constants. So their gradients go through a scale that
    # equals one and a shift that equals zero, which leaves the same function of all three.
    inverse = torch.rsqrt(variance + eps)
    scale, shift = inverse / inverse.detach(), (mean.detach() - mean) * inverse
    if weight is not None:
        scale, shift = scale * weight, shift * weight
    if bias is not None:
        shift = shift + bias
    return F.batch_norm(x, mean.detach(), variance.detach(), scale, shift, False, 0.0, eps)
