"""The reference arithmetic for ordinary tensors on a CPU, in about a third of the time.

Here it is free to look at values, so passes for rare cases can be skipped. And torch's CPU ops are
vectorised only for bounds that are numbers and masks that are floats.
"""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from qatsync.formats.reference import Clamp, memory_order
from qatsync.formats.scaled import SMALLEST_SCALE, ActivationFormat


def fake_quantize(
    x: Tensor,
    span: Tensor,
    pending: Tensor | None,
    fmt: ActivationFormat,
    clamp: Clamp | None,
    in_place: bool,
) -> Tensor | None:
    """See ``dispatch.activation``; ``pending`` is one row. ``None`` defers to the reference."""
    low, high = (end.item() for end in torch.aminmax(x.detach().permute(memory_order(x))))
    if not (math.isfinite(low) and math.isfinite(high) and (grid := grid_over(span, fmt))):
        return None
    if pending is not None:
        ends = x.new_tensor([low, high])
        low, high = (ends if clamp is None else ends.clamp(*clamp)).tolist()
        pending.clamp_(min=pending.new_tensor([-low, high]))
    scale, zero_point = grid
    steps = fmt.number.qmin - zero_point, fmt.number.qmax - zero_point
    return _FakeQuantize.apply(x, x.new_tensor(scale), steps, clamp, in_place)


def grid_over(span: Tensor, fmt: ActivationFormat) -> tuple[float, float] | None:
    """``reference.scale_and_zero_point`` without its dozen ops, or ``None`` if they are unusable.

    One operation in float64, rounded to float32, gives the very bits that float32 does.
    """
    narrow = float if span.dtype == torch.float64 else _to_float32
    low, high = span.tolist()
    if math.isnan(low) or math.isnan(high):
        return None
    low, high = min(low, 0.0), max(high, 0.0)
    scale = narrow((max(-low, high) if fmt.symmetric else narrow(high - low)) / fmt.reach)
    if not narrow(SMALLEST_SCALE) <= scale < math.inf:
        return None
    return scale, 0.0 if fmt.symmetric else float(round(narrow(-low / scale)))


def _to_float32(number: float) -> float:
    return ctypes.c_float(number).value


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, ends: Clamp, clamp: Clamp | None, in_place: bool
    ) -> Tensor:
        steps = (x / scale if clamp is None else x.clamp(*clamp).div_(scale)).round_()
        kept = steps.clamp(*ends)
        if ctx.needs_input_grad[0]:
            passes = steps.eq_(kept)
            if clamp is not None:
                passes = torch.ops.aten.hardtanh_backward(passes, x, *clamp)
            ctx.save_for_backward(passes.bool())
        if in_place:
            ctx.mark_dirty(x)
        return torch.mul(kept, scale, out=x) if in_place else kept.mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        passes = ctx.saved_tensors[0].view(torch.uint8).to(grad.dtype)
        return torch.ops.aten.threshold_backward(grad, passes, 0), None, None, None, None
