"""Clamp, observe and fake-quantize an activation in one pass, keeping one bit for the backward."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton import rounding
from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import in_order, is_dense

# Each program has so many bytes of the bit mask, for eight elements each. The forward runs in
# one warp, whose reductions need no barrier.
_BYTES = 128
_FORWARD_WARPS, _BACKWARD_WARPS = 1, 2
PER_PROGRAM = 8 * _BYTES
# The ranges, the pending observations, the row in both, and the kernel's constants.
Site = tuple[Tensor, Tensor | None, int, tuple[Any, ...]]


@triton.jit
def tile_at(index: tl.tensor, size: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Offsets into the bit mask and into the tensor, and which of them exist."""
    byte = index.to(tl.int64) * BYTES + tl.arange(0, BYTES)
    element = byte[:, None] * 8 + tl.arange(0, 8)[None, :]
    return byte, byte * 8 < size, element, element < size


@triton.jit
def load_sum(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    other_ptr: tl.tensor,
    channels: tl.tensor,
    tile: tl.tensor,
) -> tl.tensor:
    """Sums are in the tensors' own dtype, as torch's are. ``channels`` is a multiple of 8."""
    byte, _, element, exists = tile
    x = tl.load(x_ptr + element, exists, other=float("nan"))
    if bias_ptr is not None:
        eights = (byte.to(tl.uint32) % (channels // 8).to(tl.uint32)).to(tl.int32)
        x += tl.load(bias_ptr + eights[:, None] * 8 + tl.arange(0, 8)[None, :])
    if other_ptr is not None:
        x += tl.load(other_ptr + element, exists, other=0.0)
    return x.to(tl.float32)


@triton.jit
def store_bits(bits_ptr: tl.tensor, passes: tl.tensor, tile: tl.tensor) -> None:
    byte, byte_exists, _, _ = tile
    packed = tl.sum(tl.where(passes, 1 << tl.arange(0, 8)[None, :], 0), axis=1)
    tl.store(bits_ptr + byte, packed.to(tl.uint8), byte_exists)


@triton.jit
def load_bits(bits_ptr: tl.tensor, byte: tl.tensor, exists: tl.tensor) -> tl.tensor:
    packed = tl.load(bits_ptr + byte, exists, other=0).to(tl.int32)
    return ((packed[:, None] >> tl.arange(0, 8)[None, :]) & 1) != 0


@triton.jit
def clamped(x: tl.tensor, FLOOR: tl.constexpr, CEILING: tl.constexpr) -> tl.tensor:
    if FLOOR is not None:
        x = tl.maximum(x, FLOOR, propagate_nan=tl.PropagateNan.ALL)
    if CEILING is not None:
        x = tl.minimum(x, CEILING, propagate_nan=tl.PropagateNan.ALL)
    return x


@triton.jit
def quantize_tile(
    given: tl.tensor,
    tile: tl.tensor,
    grid: tl.tensor,
    y_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    row: int,
    QMAX: tl.constexpr,
    FLOOR: tl.constexpr,
    CEILING: tl.constexpr,
    ORDINARY: tl.constexpr,
) -> None:
    _, _, element, exists = tile
    x = clamped(given, FLOOR, CEILING)
    y, passes = rounding.fake_quantize(x, grid, QMAX, ORDINARY)
    y = y.to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + element, y, exists)
    if slope_ptr is not None:
        tl.store(slope_ptr + element, y.to(tl.float32) - tl.where(passes, x, 0.0), exists)
    if bits_ptr is not None:
        if FLOOR is not None:
            passes &= ~(given <= FLOOR)
        if CEILING is not None:
            passes &= ~(given >= CEILING)
        store_bits(bits_ptr, passes, tile)
    if pending_ptr is not None:
        rounding.observe(x, pending_ptr + 2 * row, ORDINARY)


@triton.jit(do_not_specialize=["row"])
def _forward(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    other_ptr: tl.tensor,
    row: int,
    size: tl.tensor,
    channels: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    FLOOR: tl.constexpr,
    CEILING: tl.constexpr,
    BYTES: tl.constexpr,
) -> None:
    tile = tile_at(tl.program_id(0), size, BYTES)
    x = load_sum(x_ptr, bias_ptr, other_ptr, channels, tile)
    grid = rounding.grid_over(ranges_ptr + 2 * row, QMIN, QMAX)
    if rounding.is_ordinary(x, grid):
        quantize_tile(
            x, tile, grid, y_ptr, bits_ptr, slope_ptr, pending_ptr, row, QMAX, FLOOR, CEILING, True
        )
    else:
        # Care for NaN and the like takes twice the instructions. In parts, it takes no registers.
        for part in range(4):
            small = tile_at(4 * tl.program_id(0) + part, size, BYTES // 4)
            z = load_sum(x_ptr, bias_ptr, other_ptr, channels, small)
            quantize_tile(
                z,
                small,
                grid,
                y_ptr,
                bits_ptr,
                slope_ptr,
                pending_ptr,
                row,
                QMAX,
                FLOOR,
                CEILING,
                False,
            )


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    out_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    slope_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    size: tl.tensor,
    BYTES: tl.constexpr,
) -> None:
    byte, byte_exists, element, exists = tile_at(tl.program_id(0), size, BYTES)
    passes = load_bits(bits_ptr, byte, byte_exists)
    grad = tl.load(grad_ptr + element, exists, other=0.0)
    tl.store(out_ptr + element, tl.where(passes, grad, 0.0), exists)
    if slope_ptr is not None:
        slope = tl.load(slope_ptr + element, exists, other=0.0).to(tl.float32)
        tl.store(sums_ptr + tl.program_id(0), tl.sum(slope * grad.to(tl.float32)))


def programs_for(size: int) -> int:
    return -(-size // PER_PROGRAM)


def constants(qmin: int, qmax: int, clamp: Sequence[float] | None) -> tuple[Any, ...]:
    floor = None if clamp is None or clamp[0] == -math.inf else clamp[0]
    ceiling = None if clamp is None or clamp[1] == math.inf else clamp[1]
    return qmin, qmax, floor, ceiling, _BYTES


def run(
    x: Tensor,
    y: Tensor,
    bits: Tensor | None,
    slope: Tensor | None,
    site: Site,
    bias: Tensor | None = None,
    other: Tensor | None = None,
) -> Any:
    """It first adds ``bias``, along the innermost axis, and ``other``, which lies as ``x`` does."""
    ranges, pending, row, fixed = site
    size, channels = x.numel(), 8 if bias is None else bias.shape[-1]
    args = x, y, bits, slope, ranges, pending, bias, other, row, size, channels
    return launch(_forward, programs_for(size), args, fixed, _FORWARD_WARPS)


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, site: Site, in_place: bool, log_scale_delta: Tensor | None, gain: float
    ) -> Tensor:
        y = x if in_place else torch.empty_like(x)
        bits = x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)
        slope = None if log_scale_delta is None else torch.empty_like(x)
        run(x, y, bits, slope, site)
        if in_place:
            ctx.mark_dirty(x)
        ctx.save_for_backward(bits, slope)
        ctx.settings = x.stride(), gain
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (bits, slope), (strides, gain) = ctx.saved_tensors, ctx.settings
        if torch.is_grad_enabled():
            out = _Masked.apply(grad, bits, strides)
            sums = None if slope is None else grad.float() * slope
        else:
            sums = slope if slope is None else _sums_for(grad)
            out = _masked(grad, bits, strides, slope, sums)
        return out, None, None, None if sums is None else sums.sum() * gain, None


def _sums_for(x: Tensor) -> Tensor:
    return x.new_empty(programs_for(x.numel()), dtype=torch.float32)


def _masked(
    grad: Tensor,
    bits: Tensor,
    strides: tuple[int, ...],
    slope: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    """The gradient where its bit is set. ``sums`` gets each program's part of ``grad * slope``."""
    grad, out = in_order(grad, strides)
    run_backward(grad, out, bits, slope, sums)
    return out


def run_backward(
    grad: Tensor, out: Tensor, bits: Tensor, slope: Tensor | None, sums: Tensor | None
) -> Any:
    args = grad, out, bits, slope, sums, grad.numel()
    return launch(_backward, programs_for(grad.numel()), args, (_BYTES,), _BACKWARD_WARPS)


def masked(grad: Tensor, bits: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The gradient where its bit is set, for a forward whose input had these strides."""
    return (_Masked.apply if torch.is_grad_enabled() else _masked)(grad, bits, strides)


class _Masked(torch.autograd.Function):
    """The backward, in a form that can itself be differentiated, as gradient penalties do."""

    @staticmethod
    def forward(ctx: Any, grad: Tensor, bits: Tensor, strides: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(bits)
        ctx.strides = strides
        return _masked(grad, bits, strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Masked.apply(grad, ctx.saved_tensors[0], ctx.strides), None, None


def fake_quantize(
    x: Tensor,
    ranges: Tensor,
    pending: Tensor | None,
    row: int,
    qmin: int,
    qmax: int,
    clamp: tuple[float, float] | None,
    in_place: bool,
    log_scale_delta: Tensor | None,
    gain: float,
) -> Tensor:
    """See ``dispatch.activation``. The result has the memory layout of ``x``."""
    if not is_dense(x):
        y = fake_quantize(
            x.clone(), ranges, pending, row, qmin, qmax, clamp, True, log_scale_delta, gain
        )
        return x.copy_(y) if in_place else y
    site = ranges, pending, row, constants(qmin, qmax, clamp)
    if (x.requires_grad or log_scale_delta is not None) and torch.is_grad_enabled():
        return _FakeQuantize.apply(x, site, in_place, log_scale_delta, gain)
    y = x if in_place else torch.empty_like(x)
    run(x, y, None, None, site)
    if in_place:
        torch.autograd.graph.increment_version(x)
    return y
