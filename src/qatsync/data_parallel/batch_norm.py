"""Batch norm over the rows of all replicas.

They meet once, in forward. Their sums are joined by ordinary differentiable operations, so
backward is one graph across the devices and nobody waits in it.
"""

from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatsync.data_parallel import gpu_batch_norm
from qatsync.data_parallel.seat import Seat


def float64_home(device: torch.device) -> torch.device:
    """Where to compute in float64 for this device. Apple's GPUs do not have that type."""
    return torch.device("cpu") if device.type == "mps" else device


def _affine(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """``(x - centre) * scale + shift`` by channel, in one pass. The centre is a constant."""
    scale, shift = (each.to(centre.dtype).to(x.device) for each in (scale, shift))
    return F.batch_norm(x, centre, torch.zeros_like(centre), scale, shift, False, 0.0, 1.0)


class _Sums(torch.autograd.Function):
    """Each channel's sum and sum of squares, in float64, with no float64 pass over the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if x.numel() == 0:
            variance = mean = wide.new_zeros(x.shape[1])
        else:
            variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        ctx.save_for_backward(x, mean)
        sums = torch.stack([mean, variance]).to(float64_home(x.device)).double()
        first, second = sums.unbind()
        second.addcmul_(first, first)
        return sums.mul_(x.numel() // x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        of_sum, of_squares = grad.unbind()
        # of_sum + 2 * x * of_squares, whose large terms cancel here, in float64.
        slope = 2 * of_squares
        return _affine(x, mean, slope, torch.addcmul(of_sum, slope, mean.to(grad.device)))


def _is_per_sample(seat: Seat, x: Tensor) -> bool:
    """Whether each replica has folded its rows into the channels, as AdaIN does."""
    offers = seat.exchange("a functional batch norm", lambda: (seat.rows, *x.shape[:2]))
    if any(first != 1 or not rows or channels % rows for rows, first, channels in offers):
        return False
    if all(rows == 1 for rows, _, _ in offers):
        seat.warn(
            "one row",
            "with one row on each device, a batch norm that has no state cannot be told from a "
            "norm of each sample, as in AdaIN. It is synced; pass sync=False if it should not be.",
        )
        return False
    return len({channels // rows for rows, _, channels in offers}) == 1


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
    is_nameless = not any(map(seat.name_of, (running_mean, weight, bias)))
    if is_nameless and _is_per_sample(seat, input):
        return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    if seat.meeting.is_on_gpus:
        share = gpu_batch_norm.Share(input, running_mean, running_var, weight, bias, momentum, eps)
        if gpu_batch_norm.takes(shares := seat.exchange(place, lambda: share)):
            return gpu_batch_norm.outputs(shares)[seat.index]
    offers = seat.exchange(place, lambda: (input.numel() // channels, _Sums.apply(input)))
    count = sum(size for size, _ in offers)
    if count == 1:
        raise ValueError(f"{place} expected more than 1 value per channel when training")
    if count == 0:
        return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    home = float64_home(input.device)
    total = reduce(torch.add, [sums.to(home) for _, sums in offers])
    mean, square = (total / count).unbind()
    variance = torch.addcmul(square, mean, mean, value=-1).clamp(min=0)
    centre = mean.detach().to(torch.promote_types(input.dtype, torch.float32))
    if running_mean is not None and running_var is not None:
        # Through .data, as torch's kernel moves no version: an earlier graph may have saved them.
        unbiased = variance.detach() * (count / (count - 1))
        running_mean.data.lerp_(centre.to(running_mean.dtype).to(input.device), momentum)
        running_var.data.lerp_(unbiased.to(running_var.dtype).to(input.device), momentum)
    scale = torch.rsqrt(variance + eps)
    if weight is not None:
        scale = scale * weight.to(home)
    # The mean's gradient goes through an offset that is zero but for rounding.
    offset = centre - mean
    shift = offset * scale if bias is None else torch.addcmul(bias.to(home), offset, scale)
    return _affine(input, centre.to(input.device), scale, shift)
