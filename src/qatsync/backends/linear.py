"""Linear layers that keep less for backward than a quantizer followed by ``F.linear`` would.

Backward needs the rounded weight. A float layer keeps only its parameter, so these round it again.
With 8-bit operands the forward product is also done on the codes, which backward keeps.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync._torch_private import bare_apply
from qatsync.backends import kernel_ops, weights
from qatsync.backends.opaque import is_traced, kernels, one_node
from qatsync.formats.scaled import StoredScales


@one_node
def encoded(
    x: Tensor,
    ranges: Tensor | None,
    pending: Tensor | None,
    row: int,
    grid: list[int],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """A carrier, and the codes and table of ``kernel_ops.encode``.

    The carrier holds no values. It receives the input's gradient, in the output's ``dtype``.
    """
    return _encode(x, ranges, pending, row, grid, dtype)


class _Encode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        ranges: Tensor | None,
        pending: Tensor | None,
        row: int,
        grid: list[int],
        dtype: torch.dtype,
    ) -> Any:
        if pending is None:
            codes, table, bits = kernel_ops.encode(x, ranges, row, grid)
        else:
            codes, table, bits = kernel_ops.encode_and_observe(x, ranges, pending, row, grid)
        ctx.save_for_backward(bits if kernel_ops.can_clip(ranges, grid) else None)
        ctx.mark_non_differentiable(codes, table)
        ctx.set_materialize_grads(False)  # or backward gets zeros for all the codes
        ctx.strides = codes.stride()
        return x.new_empty_strided(x.shape, [0] * x.dim(), dtype=dtype), codes, table

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _codes: Any, _table: Any) -> Any:
        (bits,) = ctx.saved_tensors
        if bits is not None and grad is not None:
            if is_traced(grad):
                grad = kernel_ops.where_set(bits, grad)
            else:
                grad = kernels("activation").masked(grad, bits, ctx.strides)
        return grad, None, None, None, None, None


@one_node
def on_codes(
    carrier: Tensor,
    codes: Tensor,
    table: Tensor,
    has_offsets: bool,
    weight: Tensor,
    bias: Tensor | None,
    ratio: Tensor | None,
    delta: Tensor | None,
    pinned: Tensor | None,
    grid: list[int],
) -> Tensor:
    """``F.linear`` of what ``encoded`` gave. The weight has one scale for each channel."""
    rest = ratio, pinned, grid, codes, table, has_offsets
    return _on_codes(carrier, weight, bias, delta, rest)


class _OnCodes(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        carrier: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        delta: Tensor | None,
        rest: tuple[Any, ...],
    ) -> Tensor:
        ratio, pinned, grid, codes, table, has_offsets = rest
        # Under autocast a float layer keeps a cast copy too, and that is quicker to read.
        keeps = weight.dtype != carrier.dtype and ctx.needs_input_grad[0]
        y, scales, *kept = kernel_ops.integer_linear(
            codes, table, weight, bias, ratio, pinned, grid, has_offsets, carrier.dtype, keeps
        )
        needed = (codes, table) if _needs_input(ctx) else (None, None)
        ctx.save_for_backward(carrier, weight, scales, kept[0] if keeps else None, *needed)
        ctx.settings = grid, delta, ratio is not None or pinned is not None
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        carrier, weight, scales, kept, codes, table = ctx.saved_tensors
        if codes is None:
            x = None
        elif torch.is_grad_enabled():
            x = _Decode.apply(carrier, codes, table)
        else:
            x = kernel_ops.decode(codes, table, grad.dtype)
        return _gradients(ctx, grad, x, weight, scales, kept)


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, carrier: Tensor, codes: Tensor, table: Tensor) -> Tensor:
        return kernel_ops.decode(codes, table, carrier.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None


@one_node
def on_values(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ratio: Tensor | None,
    delta: Tensor | None,
    pinned: Tensor | None,
    grid: list[int],
) -> Tensor:
    """``F.linear`` with the weight rounded. It computes in the weight's dtype."""
    x = x if x.dtype == weight.dtype else x.to(weight.dtype)
    bias = bias if bias is None else bias.to(weight.dtype)
    return _on_values(x, weight, bias, delta, (ratio, pinned, grid))


class _OnValues(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        delta: Tensor | None,
        rest: tuple[Any, ...],
    ) -> Tensor:
        ratio, pinned, grid = rest
        rounded, *scales = kernel_ops.round_weight(weight, ratio, pinned, grid, weight.dtype)
        ctx.save_for_backward(x if _needs_input(ctx) else None, weight, *scales)
        ctx.settings = grid, delta, len(scales) > 0
        # It may be a view, and one that a Function returns may not be written to.
        return F.linear(x, rounded, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, *scales = ctx.saved_tensors
        return _gradients(ctx, grad, x, weight, scales[0] if scales else None, None)


_encode, _on_codes, _on_values = map(bare_apply, (_Encode, _OnCodes, _OnValues))


def _needs_input(ctx: Any) -> bool:
    """Whether the weight or its scales are trained. Under LoRA they are not."""
    return ctx.needs_input_grad[1] or ctx.needs_input_grad[3]


def _gradients(
    ctx: Any,
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor,
    scales: Tensor | None,
    kept: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Those of the input, weight, bias and delta. ``kept`` is the rounded weight, if it was."""
    (grid, delta, clips), (channels, width) = ctx.settings, weight.shape
    tokens, grad = grad.shape[:-1], grad.reshape(-1, channels)
    grad_x = grad_weight = grad_delta = None
    if x is not None:
        grad_weight = grad.t().mm(x.reshape(-1, width))
        if clips and scales is not None:
            grad_weight, grad_delta = weights.through_clipping(
                grad_weight, weight, scales, grid, delta is not None
            )
    if ctx.needs_input_grad[0]:
        if torch.is_grad_enabled():  # a gradient penalty will differentiate this too
            stored = StoredScales(None, delta, scales) if clips else StoredScales()
            kept = weights.rounded(weight, *stored, grid, grad.dtype)
        if kept is None:
            grad_x = kernel_ops.times_rounded(grad, weight, scales, grid)
        else:
            grad_x = grad.mm(kept)
        grad_x = grad_x.view(*tokens, width)
    return grad_x, grad_weight, grad.sum(0) if ctx.needs_input_grad[2] else None, grad_delta, None
