"""The arithmetic, in plain PyTorch: ``clamp(round_half_even(x / scale) + zero_point)``.

The kernels are tested against this file, and export reads its scales.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync import _torch_private as private
from qatsync.formats.learned import GAIN, Clip
from qatsync.formats.specs import ActivationFormat, WeightFormat

Clamp = tuple[float, float]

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


def scale_and_zero_point(span: Tensor, grid: ActivationFormat) -> tuple[Tensor, Tensor, Tensor]:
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
        low, high = torch.aminmax(x.permute(memory_order(x)))  # or it copies channels-last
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
        log_scale_delta: Tensor | None,
        clamp: Clamp | None,
    ) -> Any:
        given, x = x, clamped(x, clamp)
        steps = torch.div(widened(x), scale).round_()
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
        return torch.where(passes, grad, 0.0), None, None, None, None, log_scale_delta, None


def fake_quantize(
    x: Tensor,
    span: Tensor,
    grid: ActivationFormat,
    log_scale_delta: Tensor | None = None,
    clamp: Clamp | None = None,
) -> Tensor:
    """Clamp, and round to the grid over ``span``. The gradient passes where neither cut."""
    return round_to(x, steps_over(span, grid), log_scale_delta, clamp)


def steps_over(span: Tensor, grid: ActivationFormat) -> list[Tensor]:
    """The scale, the first and last steps, and the size below which a value is quantized."""
    scale, zero_point, usable = scale_and_zero_point(span, grid)
    limit = torch.where(usable, math.inf, torch.zeros_like(scale))
    return [scale, grid.qmin - zero_point, grid.qmax - zero_point, limit]


def round_to(
    x: Tensor, steps: list[Tensor], log_scale_delta: Tensor | None, clamp: Clamp | None
) -> Tensor:
    if is_transformed():
        return _round_in_plain_ops(clamped(x, clamp), steps, log_scale_delta)
    return _FakeQuantize.apply(x, *steps, log_scale_delta, clamp)


def _round_in_plain_ops(x: Tensor, steps: list[Tensor], log_scale_delta: Tensor | None) -> Tensor:
    """``_FakeQuantize`` as the rounded value plus zeros that carry the derivatives."""
    scale, low, high, limit = (each.detach() for each in steps)
    given = x.detach()
    quantized = given.abs() < limit
    kept, passes = _within(torch.round(widened(given) / scale), low, high)
    y = (kept * scale).to(x.dtype)
    zero = torch.where(passes, x - given, 0.0)
    if log_scale_delta is not None:
        slope = torch.where(quantized, torch.where(passes, y - given, y), 0.0)
        zero = zero + widened(slope) * (log_scale_delta - log_scale_delta.detach()) / GAIN
    return torch.where(quantized, y + zero.to(x.dtype), x)


def own_spans(x: Tensor, grid: ActivationFormat) -> Tensor:
    """The ranges of a dynamic grid, in a shape that ``fake_quantize`` takes."""
    x, axes = widened(x.detach()), list(range(-grid.dynamic_dims, 0))
    return torch.stack([x.amin(axes, keepdim=True), x.amax(axes, keepdim=True)], dim=-1)


def _grouped(weight: Tensor, grid: WeightFormat) -> tuple[Tensor, list[int], list[int]]:
    """The weight split into groups, the axes that share a scale, and the shape of its channels."""
    channels = [-1 if axis == grid.axis else 1 for axis in range(weight.dim())]
    shared = [axis for axis, size in enumerate(channels) if size == 1]
    if grid.group_size is None:
        return weight, shared, channels
    channels.insert(shared[0], 1)
    return torch.unflatten(weight, shared[0], (-1, grid.group_size)), [shared[0] + 1], channels


def quantize_weight(
    weight: Tensor, grid: WeightFormat, clip: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The codes, as floats, and scales that broadcast against them.

    With groups, both have the input axis split into ``(groups, group_size)``.
    """
    weight, shared, channels = _grouped(widened(weight.detach()), grid)
    ratio = None if clip is None else clip.to(weight).view(channels)
    scale = _weight_scale(weight, shared, grid, ratio)
    codes = torch.round(weight / scale)
    return codes if clip is None else codes.clamp(grid.qmin, grid.qmax), scale


def _weight_scale(
    weight: Tensor, shared: list[int], grid: WeightFormat, ratio: Tensor | None
) -> Tensor:
    if not grid.full_range:
        largest = weight.abs().amax(shared, keepdim=True)
        largest = largest if ratio is None else largest * ratio
        return _divide(largest, grid.qmax).clamp(min=SMALLEST_SCALE)
    # The finest scale that holds both ends. When its sign flips, neither has the extra code.
    down, up = -weight.amin(shared, keepdim=True), weight.amax(shared, keepdim=True)
    far, near = torch.maximum(down, up), torch.minimum(down, up)
    size = torch.maximum(_divide(far, -grid.qmin), _divide(near, grid.qmax))
    size = (size if ratio is None else size * ratio).clamp(min=SMALLEST_SCALE)
    return torch.where(up > down, -size, size)


def fake_quantize_weight(weight: Tensor, grid: WeightFormat, clip: Clip | None = None) -> Tensor:
    """Round a weight to its grid. The gradient passes wherever nothing was clipped."""
    if weight.numel() == 0:
        return weight
    codes, scale = quantize_weight(weight, grid, None if clip is None else clip.ratio)
    if clip is None:
        rounded = codes * scale
        rounded = rounded if grid.group_size is None else rounded.reshape(weight.shape)
        return rounded.to(weight.dtype) + (weight - weight.detach())
    grouped, _, channels = _grouped(weight, grid)
    ends = [scale.new_full((), end) for end in (grid.qmin, grid.qmax, math.inf)]
    log_scale_delta = None if clip.log_scale_delta is None else clip.log_scale_delta.view(channels)
    rounded = round_to(grouped, [scale, *ends], log_scale_delta, None)
    return rounded if grid.group_size is None else rounded.reshape(weight.shape)


def best_clip(weight: Tensor, grid: WeightFormat) -> Tensor:
    """The ratio for each channel that leaves it the least squared error."""
    grouped, _, channels = _grouped(widened(weight.detach()), grid)
    others = [axis for axis, size in enumerate(channels) if size == 1]
    ratios = torch.linspace(1, 0.2, 33, dtype=grouped.dtype, device=grouped.device)
    errors = []
    for ratio in ratios:
        codes, scale = quantize_weight(weight, grid, ratio)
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
    grid: WeightFormat,
    norm: Norm | None,
    clip: Clip | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias that a layer computes with.

    Folding comes after rounding, so the codes are the same whether a batch norm is live or folded.
    """
    return folded(fake_quantize_weight(weight, grid, clip), bias, norm)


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
