"""The arithmetic, in plain PyTorch: ``clamp(round(x / scale) + zero_point)``.

The kernels are tested against this file, and export reads its scales.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync import _torch_private as private
from qatsync.formats.learned import GAIN
from qatsync.formats.numbers import NumberFormat
from qatsync.formats.scaled import (
    SMALLEST_SCALE,
    ActivationFormat,
    StoredScales,
    WeightFormat,
    divide,
)

Clamp = tuple[float, float]


class Norm(NamedTuple):
    """A batch norm with fixed statistics."""

    mean: Tensor
    var: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    eps: float


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def scale_and_zero_point(span: Tensor, fmt: ActivationFormat) -> tuple[Tensor, Tensor, Tensor]:
    """For a ``(low, high)`` pair: the scale, the zero point, and whether they can be used.

    A site that has seen nothing, or only zeros, has no usable scale and stays in float.
    """
    low, high = span[..., 0].clamp(max=0), span[..., 1].clamp(min=0)
    width = torch.maximum(-low, high) if fmt.symmetric else high - low
    scale = divide(width, fmt.reach)
    usable = (scale >= SMALLEST_SCALE) & (scale < math.inf)
    scale = torch.where(usable, scale, 1.0)
    zero_point = torch.zeros_like(scale) if fmt.symmetric else torch.round(-low / scale)
    return scale, zero_point, usable


def extremes(x: Tensor) -> Tensor:
    """``(-min, max)`` of the finite elements, in which form one maximum merges observations."""
    x = x.detach()
    if x.numel() == 0:
        return x.new_full((2,), -math.inf)
    if _host_can_look(x):
        low, high = torch.aminmax(x.permute(memory_order(x)))  # avoids a channels-last copy
        if math.isfinite(low) and math.isfinite(high):
            return torch.stack([-low, high])
    finite = x.abs() < math.inf
    return torch.stack([torch.where(finite, side, -math.inf).amax() for side in (-x, x)])


def _host_can_look(x: Tensor) -> bool:
    """Whether branching on a value is free, so that passes for rare cases can be skipped."""
    return x.device.type == "cpu" and not (torch.compiler.is_compiling() or is_transformed())


def is_transformed() -> bool:
    """Whether ``torch.func`` or forward-mode autograd is at work. They follow only plain ops."""
    return not torch.compiler.is_compiling() and (
        private.in_functorch_transform() or private.in_dual_level()
    )


def memory_order(x: Tensor) -> list[int]:
    """The axes of ``x`` from the outermost to the innermost."""
    if x.dim() > 3 and not x.is_contiguous() and x.stride(1) == 1:
        return [0, *range(2, x.dim()), 1]
    return list(range(x.dim()))


def clamped(x: Tensor, clamp: Clamp | None, in_place: bool = False) -> Tensor:
    """ReLU or hardtanh, whose gradient at the ends, unlike that of ``torch.clamp``, is zero."""
    if clamp is None:
        return x
    if in_place:  # for runs without gradients
        return x.clamp_(*clamp)
    return torch.relu(x) if clamp == (0.0, math.inf) else F.hardtanh(x, *clamp)


def _within(steps: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """``steps`` clamped, and where that changed nothing."""
    if torch.compiler.is_compiling():
        # The same in half the instructions, which would otherwise outlast the memory traffic.
        below, above = steps < low, steps > high
        return torch.where(below, low, torch.where(above, high, steps)), ~(below | above)
    kept = steps.clamp(low, high)
    return kept, kept == steps


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        low: Tensor,
        high: Tensor,
        limit: Tensor,
        number: NumberFormat,
        log_scale_delta: Tensor | None,
        clamp: Clamp | None,
    ) -> Any:
        given, x = x, clamped(x, clamp)
        steps = number.round(torch.div(widened(x), scale))
        kept, passes = _within(steps, low, high)
        y = kept.mul_(scale).to(x.dtype)
        if not (_host_can_look(x) and limit.all() and math.isfinite(steps.sum())):
            # NaN and infinity go through, so that the loss and a GradScaler still show them.
            quantized = x.abs() < limit
            y, passes = torch.where(quantized, y, x), passes | ~quantized
        slope = []
        if log_scale_delta is not None:
            slope.append(torch.where(passes, y - x, y))  # dy / dlog(scale)
            ctx.delta_shape = log_scale_delta.shape
        if clamp is not None:
            cut = given <= clamp[0]
            passes = passes & ~(cut if clamp[1] == math.inf else cut | (given >= clamp[1]))
        ctx.save_for_backward(passes, *slope)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        passes, *slope = ctx.saved_tensors
        log_scale_delta = (
            (widened(grad) * slope[0]).sum_to_size(ctx.delta_shape) / GAIN if slope else None
        )
        return torch.where(passes, grad, 0.0), None, None, None, None, None, log_scale_delta, None


def fake_quantize(
    x: Tensor,
    span: Tensor,
    fmt: ActivationFormat,
    log_scale_delta: Tensor | None = None,
    clamp: Clamp | None = None,
) -> Tensor:
    """Clamp, and round to the grid over ``span``. The gradient passes where neither cut."""
    steps = steps_over(span, fmt)
    if fmt.reach <= fmt.number.qmax:
        return round_to(x, steps, fmt.number, log_scale_delta, clamp)
    # The range's own end is then cut by half a step, and must keep its gradient.
    rounded = round_to(x.detach(), steps, fmt.number, None, clamp)
    return rounded + (x - x.detach())


def steps_over(span: Tensor, fmt: ActivationFormat) -> list[Tensor]:
    """The scale, the first and last steps, and the size below which a value is quantized."""
    scale, zero_point, usable = scale_and_zero_point(span, fmt)
    limit = torch.where(usable, math.inf, torch.zeros_like(scale))
    return [scale, fmt.number.qmin - zero_point, fmt.number.qmax - zero_point, limit]


def round_to(
    x: Tensor,
    steps: list[Tensor],
    number: NumberFormat,
    log_scale_delta: Tensor | None,
    clamp: Clamp | None,
) -> Tensor:
    if is_transformed():
        return _round_in_plain_ops(clamped(x, clamp), steps, number, log_scale_delta)
    return _FakeQuantize.apply(x, *steps, number, log_scale_delta, clamp)


def _round_in_plain_ops(
    x: Tensor, steps: list[Tensor], number: NumberFormat, log_scale_delta: Tensor | None
) -> Tensor:
    """``_FakeQuantize`` as the rounded value plus zeros that carry the derivatives."""
    scale, low, high, limit = (each.detach() for each in steps)
    given = x.detach()
    quantized = given.abs() < limit
    kept, passes = _within(number.round(widened(given) / scale), low, high)
    y = (kept * scale).to(x.dtype)
    zero = torch.where(passes, x - given, 0.0)
    if log_scale_delta is not None:
        slope = torch.where(quantized, torch.where(passes, y - given, y), 0.0)
        zero = zero + widened(slope) * (log_scale_delta - log_scale_delta.detach()) / GAIN
    return torch.where(quantized, y + zero.to(x.dtype), x)


def own_spans(x: Tensor, fmt: ActivationFormat) -> Tensor:
    """The ranges of a dynamic grid, in a shape that ``fake_quantize`` takes."""
    x, axes = widened(x.detach()), list(range(-fmt.dynamic_dims, 0))
    return torch.stack([x.amin(axes, keepdim=True), x.amax(axes, keepdim=True)], dim=-1)


def quantize_weight(
    weight: Tensor, fmt: WeightFormat, stored: StoredScales | None = None
) -> tuple[Tensor, Tensor]:
    """The codes, as floats, and scales that broadcast against them.

    With groups, both have the input axis split into ``(groups, group_size)``.
    """
    grouped, shared, channels = fmt.grouped(widened(weight.detach()))
    ratio, _, pinned = stored or (None, None, None)
    ratio = None if ratio is None else ratio.to(grouped).view(channels)
    if pinned is None:
        scale = fmt.scales(grouped, shared, ratio)
    else:
        shape = [1 if axis in shared else size for axis, size in enumerate(grouped.shape)]
        scale = pinned.to(grouped).view(shape)
        scale = fmt.representable(scale if ratio is None else scale * ratio)
    number = fmt.number
    codes = number.round(grouped / scale)
    fits = stored is None and not fmt.saturates
    return codes if fits else codes.clamp(number.qmin, number.qmax), scale


def fake_quantize_weight(
    weight: Tensor, fmt: WeightFormat, stored: StoredScales | None = None
) -> Tensor:
    """Round a weight to its format. The gradient passes wherever nothing was clipped."""
    if weight.numel() == 0:
        return weight
    codes, scale = quantize_weight(weight, fmt, stored)
    if stored is None:
        rounded = codes * scale
        rounded = rounded if fmt.group_size is None else rounded.reshape(weight.shape)
        return rounded.to(weight.dtype) + (weight - weight.detach())
    grouped, _, channels = fmt.grouped(weight)
    ends = [scale.new_full((), end) for end in (fmt.number.qmin, fmt.number.qmax, math.inf)]
    delta = None if stored.log_scale_delta is None else stored.log_scale_delta.view(channels)
    rounded = round_to(grouped, [scale, *ends], fmt.number, delta, None)
    return rounded if fmt.group_size is None else rounded.reshape(weight.shape)


def best_clip(weight: Tensor, fmt: WeightFormat) -> Tensor:
    """The ratio for each channel that leaves it the least squared error."""
    grouped, _, channels = fmt.grouped(widened(weight.detach()))
    others = [axis for axis, size in enumerate(channels) if size == 1]
    ratios = torch.linspace(1, 0.2, 33, dtype=grouped.dtype, device=grouped.device)
    errors = []
    for ratio in ratios:
        codes, scale = quantize_weight(weight, fmt, StoredScales(ratio))
        errors.append((codes * scale - grouped).square().sum(others).view(-1))
    return ratios[torch.stack(errors).argmin(dim=0)]


def fold(bias: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """The factor for each output channel's weights, and the bias, that absorb a batch norm."""
    factor = torch.rsqrt(widened(norm.var) + norm.eps)
    if norm.gamma is not None:
        factor = factor * norm.gamma
    shift = (-norm.mean if bias is None else bias - norm.mean) * factor
    return factor, shift if norm.beta is None else shift + norm.beta


def layer_parameters(
    weight: Tensor,
    bias: Tensor | None,
    fmt: WeightFormat,
    norm: Norm | None,
    stored: StoredScales | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that a layer computes with.

    Folding comes after rounding, so the codes are the same whether a batch norm is live or folded.
    """
    return folded(fake_quantize_weight(weight, fmt, stored), bias, norm)


def folded(weight: Tensor, bias: Tensor | None, norm: Norm | None) -> tuple[Tensor, Tensor | None]:
    if norm is None:
        return weight, bias
    factor, shift = fold(bias, norm)
    scaled = weight * factor.view(-1, *[1] * (weight.dim() - 1))
    return scaled.to(weight.dtype), shift.to(weight.dtype)


def move_statistics(mean: Tensor, var: Tensor, batch: Tensor, momentum: float) -> None:
    """Move running statistics towards a batch's ``(mean, var)``, where those are finite."""
    finite = torch.isfinite(batch).all(dim=0)
    for running, new in zip((mean, var), batch.unbind(), strict=True):
        running.lerp_(torch.where(finite, new.to(running.dtype), running), momentum)
