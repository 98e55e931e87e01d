"""The arithmetic, in plain PyTorch: ``clamp(round_half_even(x / scale) + zero_point)``.

The kernels are tested against this file, and export reads its scales.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qatsync.quant.formats import Grid, WeightGrid

SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class Norm(NamedTuple):
    """A batch norm with fixed statistics."""

    mean: Tensor
    var: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    eps: float


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def scale_and_zero_point(span: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """For a ``(low, high)`` pair: the scale, the zero point, and whether they can be used.

    A site that has seen nothing, or only zeros, has no usable scale and stays in float.
    """
    low, high = span[..., 0].clamp(max=0), span[..., 1].clamp(min=0)
    width = torch.maximum(-low, high) if grid.symmetric else high - low
    scale = _divide(width, grid.qmax)
    usable = (scale >= SMALLEST_SCALE) & (scale < math.inf)
    scale = torch.where(usable, scale, 1.0)
    zero_point = torch.zeros_like(scale) if grid.symmetric else torch.round(-low / scale)
    return scale, zero_point, usable


def _divide(x: Tensor, by: int) -> Tensor:
    # CUDA turns a division by a Python number into a multiplication, which rounds differently.
    return x / torch.full((), by, dtype=x.dtype, device=x.device)


def extremes(x: Tensor) -> Tensor:
    """``(-min, max)`` of the finite elements, in which form one maximum merges observations."""
    x = x.detach()
    if x.numel() == 0:
        return x.new_full((2,), -math.inf)
    if _host_can_look(x):
        low, high = torch.aminmax(_in_memory_order(x))
        if math.isfinite(low) and math.isfinite(high):
            return torch.stack([-low, high])
    finite = x.abs() < math.inf
    return torch.stack([torch.where(finite, side, -math.inf).amax() for side in (-x, x)])


def _host_can_look(x: Tensor) -> bool:
    """Whether branching on a value is free, so that passes for rare cases can be skipped."""
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def _in_memory_order(x: Tensor) -> Tensor:
    # aminmax copies anything that is not contiguous, channels-last tensors included.
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, low: Tensor, high: Tensor, on: Tensor) -> Any:
        steps = torch.div(widened(x), scale).round_()
        kept = steps.clamp(low, high)
        passes = kept == steps
        y = kept.mul_(scale).to(x.dtype)
        if not (_host_can_look(x) and on and math.isfinite(steps.sum())):
            # NaN and infinity go through, so that the loss and a GradScaler still show them.
            quantized = (x.abs() < math.inf) & on
            y, passes = torch.where(quantized, y, x), passes | ~quantized
        ctx.save_for_backward(passes)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.where(ctx.saved_tensors[0], grad, 0.0), None, None, None, None


def fake_quantize(x: Tensor, span: Tensor, grid: Grid) -> Tensor:
    """Round to the grid over ``span``. The gradient passes wherever nothing was clamped."""
    scale, zero_point, usable = scale_and_zero_point(span, grid)
    return _FakeQuantize.apply(x, scale, grid.qmin - zero_point, grid.qmax - zero_point, usable)


def quantize_weight(weight: Tensor, grid: WeightGrid) -> tuple[Tensor, Tensor]:
    """The codes, as floats, and scales that broadcast against them.

    With groups, both have the input axis split into ``(groups, group_size)``.
    """
    weight = widened(weight.detach())
    shared = [axis for axis in range(weight.dim()) if axis != grid.axis]
    if grid.group_size is not None:
        weight, shared = weight.unflatten(shared[0], (-1, grid.group_size)), [shared[0] + 1]
    scale = _divide(weight.abs().amax(shared, keepdim=True), grid.qmax).clamp(min=SMALLEST_SCALE)
    return torch.round(weight / scale), scale


def fake_quantize_weight(weight: Tensor, grid: WeightGrid) -> Tensor:
    """Round a weight to its grid, with the gradient passed straight through."""
    if weight.numel() == 0:
        return weight
    codes, scale = quantize_weight(weight, grid)
    rounded = codes * scale if grid.group_size is None else (codes * scale).reshape(weight.shape)
    return rounded.to(weight.dtype) + (weight - weight.detach())


def fold(bias: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The factor for each output channel's weights, and the bias, that absorb a batch norm."""
    factor = torch.rsqrt(widened(norm.var) + norm.eps)
    if norm.gamma is not None:
        factor = factor * norm.gamma
    shift = (-norm.mean if bias is None else bias - norm.mean) * factor
    return factor, shift if norm.beta is None else shift + norm.beta


def layer_parameters(
    weight: Tensor, bias: Tensor | None, grid: WeightGrid, norm: Norm | None
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that a layer computes with.

    Folding comes after rounding, so the codes are the same whether a batch norm is live or folded.
    """
    rounded = fake_quantize_weight(weight, grid)
    if norm is None:
        return rounded, bias
    factor, shift = fold(bias, norm)
    folded = rounded * factor.view(-1, *[1] * (weight.dim() - 1))
    return folded.to(weight.dtype), shift.to(weight.dtype)


def move_statistics(mean: Tensor, var: Tensor, batch: Tensor, momentum: float) -> None:
    """Move running statistics towards a batch's ``(mean, var)``, where those are finite."""
    finite = torch.isfinite(batch).all(dim=0)
    for running, new in zip((mean, var), batch.unbind(), strict=True):
        running.lerp_(torch.where(finite, new.to(running.dtype), running), momentum)
