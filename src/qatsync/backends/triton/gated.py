"""SiLU with its gate and its product quantized, in one pass each way, keeping only the input."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatsync._torch_private import base_of
from qatsync.backends.triton import activation
from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import in_order
from qatsync.backends.triton.rounding import as_stored, fake_quantize, grid_over, observe

_BLOCK = 2048
# The ranges, the pending observations, the gate's and the product's rows, and the grid's ends.
Sites = tuple[Tensor, Tensor | None, int, int, int, int]


@triton.jit
def _gated(
    x: tl.tensor, gate_grid: tl.tensor, like_ptr: tl.tensor, QMAX: tl.constexpr
) -> tl.tensor:
    """The sigmoid, the gate that it rounds to, where that passes the gradient, and the product."""
    sigmoid = as_stored(tl.sigmoid(x), like_ptr)
    gate, passes = fake_quantize(sigmoid, gate_grid, QMAX, False)
    gate = as_stored(gate, like_ptr)
    return sigmoid, gate, passes, as_stored(x * gate, like_ptr)


@triton.jit
def stages(
    x: tl.tensor, gate_grid: tl.tensor, out_grid: tl.tensor, like_ptr: tl.tensor, QMAX: tl.constexpr
) -> tl.tensor:
    """What the gate's site sees, what the product's sees, and the result."""
    sigmoid, _, _, product = _gated(x, gate_grid, like_ptr, QMAX)
    y, _ = fake_quantize(product, out_grid, QMAX, False)
    return sigmoid, product, y


@triton.jit
def slope_at(
    x: tl.tensor, gate_grid: tl.tensor, out_grid: tl.tensor, like_ptr: tl.tensor, QMAX: tl.constexpr
) -> tl.tensor:
    """The product's derivative, and where its site passes the gradient."""
    sigmoid, gate, gate_passes, product = _gated(x, gate_grid, like_ptr, QMAX)
    _, passes = fake_quantize(product, out_grid, QMAX, False)
    return gate + tl.where(gate_passes, x * sigmoid * (1 - sigmoid), 0.0), passes


@triton.jit(do_not_specialize=["gate_row", "out_row"])
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    gate_row: int,
    out_row: int,
    size: tl.tensor,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + element, element < size, other=float("nan")).to(tl.float32)
    gate_grid = grid_over(ranges_ptr + 2 * gate_row, QMIN, QMAX)
    out_grid = grid_over(ranges_ptr + 2 * out_row, QMIN, QMAX)
    sigmoid, product, y = stages(x, gate_grid, out_grid, x_ptr, QMAX)
    tl.store(y_ptr + element, y, element < size)
    if copy_ptr is not None:
        tl.store(copy_ptr + element, x, element < size)
    if spans_ptr is not None:
        # A commit may come before the backward.
        ends = tl.arange(0, 4)
        spans = tl.load(ranges_ptr + 2 * tl.where(ends < 2, gate_row, out_row) + ends % 2)
        tl.store(spans_ptr + ends, spans, ends + 4 * tl.program_id(0) < 4)
    if pending_ptr is not None:
        observe(sigmoid, pending_ptr + 2 * gate_row, False)
        observe(product, pending_ptr + 2 * out_row, False)


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    spans_ptr: tl.tensor,
    size: tl.tensor,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    element = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + element, element < size, other=0).to(tl.float32)
    grad = tl.load(grad_ptr + element, element < size, other=0.0).to(tl.float32)
    gate_grid, out_grid = grid_over(spans_ptr, QMIN, QMAX), grid_over(spans_ptr + 2, QMIN, QMAX)
    slope, passes = slope_at(x, gate_grid, out_grid, out_ptr, QMAX)
    tl.store(out_ptr + element, tl.where(passes, grad * slope, 0.0), element < size)


def forward(x: Tensor, y: Tensor, copy: Tensor | None, spans: Tensor | None, sites: Sites) -> None:
    size = x.numel()
    launch(
        _forward, -(-size // _BLOCK), (x, y, copy, spans, *sites[:4], size), (*sites[4:], _BLOCK)
    )


def backward(grad: Tensor, x: Tensor, spans: Tensor, grid: Sequence[int]) -> Tensor:
    (grad, out), size = in_order(grad, x.stride()), x.numel()
    launch(_backward, -(-size // _BLOCK), (grad, out, x, spans, size), (*grid, _BLOCK))
    return out


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sites: Sites, in_place: bool) -> Any:
        new, spans = torch.empty_like(x), sites[0].new_empty(4)
        y, kept = (x, new) if in_place else (new, x)
        forward(x, y, new if in_place else None, spans, sites)
        if in_place:
            ctx.mark_dirty(x)
        ctx.save_for_backward(kept, spans)
        ctx.grid = sites[4:]
        ctx.set_materialize_grads(False)
        # As an output, the copy leads a second derivative back to the input that was overwritten.
        return y, kept if in_place else None

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_copy: Tensor | None) -> Any:
        if grad is None:
            return of_copy, None, None
        x, spans = ctx.saved_tensors
        function = _differentiable_backward if torch.is_grad_enabled() else backward
        grad = function(grad, x, spans, ctx.grid)
        return grad if of_copy is None else grad + of_copy, None, None


def _differentiable_backward(grad: Tensor, x: Tensor, spans: Tensor, grid: Sequence[int]) -> Tensor:
    """By two quantizers, for gradient penalties."""

    def rounded(z: Tensor, row: int) -> Tensor:
        site = spans.view(-1, 2), None, row, grid[0], grid[1]
        return activation.fake_quantize(z, *site, None, False, None, 1.0)

    y = rounded(x * rounded(x.sigmoid(), 0), 1)
    return torch.autograd.grad(y, x, grad, create_graph=True)[0]


def silu(x: Tensor, sites: Sites, in_place: bool) -> Tensor:
    """See ``dispatch.fused_silu``. ``x`` is dense."""
    if x.requires_grad and torch.is_grad_enabled():
        if in_place and base_of(x) is not x:  # a Function that writes to a view has one output
            return x.copy_(silu(x.clone(), sites, True))
        return _Gated.apply(x, sites, in_place)[0]
    y = x if in_place else torch.empty_like(x)
    forward(x, y, None, None, sites)
    if in_place:
        torch.autograd.graph.increment_version(x)
    return y
