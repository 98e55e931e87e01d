"""The reference arithmetic for a large matrix, some rows at a time.

On the whole it makes several float32 copies, which for a language model's head can outweigh a
worker's share of the model. Parts also stay in a CPU's cache.
"""

from typing import Any

import torch
from torch import Tensor, nn

from qatsync.formats import reference
from qatsync.formats.rounded_scales import has_local_scales
from qatsync.formats.scaled import StoredScales, WeightFormat

# Elements in a part. A GPU needs many to hide its launches.
_ON_CPU, _ON_GPU = 2**19, 2**26


def rows_in_a_part(weight: Tensor, fmt: WeightFormat) -> int | None:
    """``None`` if the weight is small, or cannot be taken apart."""
    most = _ON_CPU if weight.is_cpu else _ON_GPU
    if torch.compiler.is_compiling() or weight.dim() != 2 or weight.numel() <= most:
        return None
    if type(weight) not in (Tensor, nn.Parameter) or reference.is_transformed():
        return None
    return max(1, most // weight.shape[1]) if fmt.axis == 0 and has_local_scales(fmt) else None


def fake_quantize_weight(weight: Tensor, fmt: WeightFormat, stored: StoredScales | None) -> Tensor:
    if (rows := rows_in_a_part(weight, fmt)) is None:
        return reference.fake_quantize_weight(weight, fmt, stored)
    if stored is None:
        return _StraightThrough.apply(weight, fmt, rows)
    parts = weight.split(rows)
    scales = (
        [None] * len(parts) if each is None else each.view(len(weight), -1).split(rows)
        for each in stored
    )
    return torch.cat(
        [
            reference.fake_quantize_weight(part, fmt, StoredScales(*own))
            for part, *own in zip(parts, *scales, strict=True)
        ]
    )


def best_clip(weight: Tensor, fmt: WeightFormat) -> Tensor:
    rows = rows_in_a_part(weight, fmt) or len(weight)
    return torch.cat([reference.best_clip(part, fmt) for part in weight.split(rows)])


class _StraightThrough(torch.autograd.Function):
    """Without stored scales nothing is clipped, so the gradient needs no parts."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, fmt: WeightFormat, rows: int) -> Tensor:
        rounded = torch.empty_like(weight)
        for part, given in zip(rounded.split(rows), weight.split(rows), strict=True):
            torch.mul(*reference.quantize_weight(given, fmt), out=fmt.grouped(part)[0])
            part.add_(given, alpha=0)  # NaN for an infinite weight, as in the reference
        return rounded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None
