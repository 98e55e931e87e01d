"""Quantize an activation row by row: over each token's own range, or to int8 codes.

A row's width is a multiple of 8, so the bit mask is laid out as ``activation.py``'s is.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.kernel_ops import can_clip
from qatsync.backends.triton import rounding
from qatsync.backends.triton.activation import masked
from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import WIDEST_ROW, row_tiles
from qatsync.backends.triton.rounding import INFINITY, grid_between
from qatsync.backends.triton.rows import tile


@triton.jit
def _extremes(x: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Of each row: its least and greatest finite values, and 0 if it has no others, or else NaN."""
    poison = x * 0.0
    finite = tl.where(exists, x + poison, float("nan"))  # min and max pass over NaN
    low, high = tl.min(finite, 1, keep_dims=True), tl.max(finite, 1, keep_dims=True)
    return low, high, tl.sum(poison, 1, keep_dims=True)


@triton.jit
def _store_bits(
    bits_ptr: tl.tensor,
    passes: tl.tensor,
    rows: int,
    width: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    eights = tl.reshape(passes, (ROWS, BLOCK // 8, 8))
    packed = tl.sum(tl.where(eights, 1 << tl.arange(0, 8)[None, None, :], 0), 2)
    _, byte, exists = tile(rows, width // 8, ROWS, BLOCK // 8)
    tl.store(bits_ptr + byte, packed.to(tl.uint8), exists)


@triton.jit
def _fake_quantize(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    lows_ptr: tl.tensor,
    highs_ptr: tl.tensor,
    rows: int,
    width: int,
    per_range: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, element, exists = tile(rows, width, ROWS, BLOCK)
    x = tl.load(x_ptr + element, exists, other=0.0).to(tl.float32)
    if lows_ptr is not None:
        low = tl.load(lows_ptr + row // per_range, row < rows, other=0.0).to(tl.float32)
        high = tl.load(highs_ptr + row // per_range, row < rows, other=0.0).to(tl.float32)
        poison = low * 0.0 + high * 0.0
    else:
        # Padding is zero, which every range holds.
        low, high = tl.min(x, 1, keep_dims=True), tl.max(x, 1, keep_dims=True)
        poison = tl.sum(x * 0.0, 1, keep_dims=True)
    grid = grid_between(low, high, QMIN, QMAX, HALF)
    steps, passes = rounding.steps_of(x, grid, QMAX, True)
    quantized = (grid[3] > 0) & (poison == 0)
    tl.store(y_ptr + element, tl.where(quantized, steps * grid[0], x), exists)
    if bits_ptr is not None:
        _store_bits(bits_ptr, passes | ~quantized, rows, width, ROWS, BLOCK)


@triton.jit(do_not_specialize=["site"])
def _encode(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    table_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    pending_ptr: tl.tensor,
    site: int,
    rows: int,
    width: int,
    QMIN: tl.constexpr,
    QMAX: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, element, exists = tile(rows, width, ROWS, BLOCK)
    x = tl.load(x_ptr + element, exists, other=0.0).to(tl.float32)
    low, high, poison = _extremes(x, exists)
    start, stop = low, high
    if ranges_ptr is not None:
        # Codes cannot stay in float, so a site without a usable range takes each token's own.
        usable = rounding.grid_over(ranges_ptr + 2 * site, QMIN, QMAX)[3] > 0
        start = tl.where(usable, tl.load(ranges_ptr + 2 * site), low)
        stop = tl.where(usable, tl.load(ranges_ptr + 2 * site + 1), high)
    grid = grid_between(start, stop, QMIN, QMAX, HALF)
    steps, passes = rounding.steps_of(x, grid, QMAX, ranges_ptr is None)
    offset = tl.zeros_like(low)
    if QMIN == 0:
        offset = grid[1] + 128  # the first step has the code -128
        steps -= offset
    tl.store(codes_ptr + element, rounding.as_int8(steps), exists)
    if bits_ptr is not None:
        _store_bits(bits_ptr, passes, rows, width, ROWS, BLOCK)
    tl.store(table_ptr + 4 * row, grid[0] + poison, row < rows)
    tl.store(table_ptr + 4 * row + 1, offset, row < rows)
    tl.store(table_ptr + 4 * row + 2, low, row < rows)
    tl.store(table_ptr + 4 * row + 3, high, row < rows)
    if pending_ptr is not None:
        rounding.raise_to(pending_ptr + 2 * site, -tl.min(tl.where(low < INFINITY, low, INFINITY)))
        rounding.raise_to(
            pending_ptr + 2 * site + 1, tl.max(tl.where(high > -INFINITY, high, -INFINITY))
        )


@triton.jit
def _decode(
    codes_ptr: tl.tensor,
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    width: int,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, element, exists = tile(rows, width, ROWS, BLOCK)
    scale = tl.load(table_ptr + 4 * row, row < rows)
    offset = tl.load(table_ptr + 4 * row + 1, row < rows)
    codes = tl.load(codes_ptr + element, exists, other=0).to(tl.int32).to(tl.float32)
    tl.store(out_ptr + element, (codes + offset) * scale, exists)


def _run(x: Tensor, bits: Tensor | None, width: int, grid: list[int]) -> Tensor:
    y, part = torch.empty_like(x), width
    spans: tuple[Tensor | None, ...] = None, None
    if width > WIDEST_ROW:  # a whole image, say: find the ranges first, and then work on parts
        part = math.gcd(width, 2048)
        spans = torch.aminmax(x.as_strided((x.numel() // width, width), (width, 1)), dim=1)
    rows = x.numel() // part
    programs, each, block, warps = row_tiles(rows, part)
    args = x, y, bits, *spans, rows, part, width // part
    launch(_fake_quantize, programs, args, (*grid, each, block), warps)
    return y


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, width: int, grid: list[int]) -> Tensor:
        bits = x.new_empty(x.numel() // 8, dtype=torch.uint8) if can_clip(None, grid) else None
        ctx.save_for_backward(bits)
        ctx.strides = x.stride()
        return _run(x, bits, width, grid)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (bits,) = ctx.saved_tensors
        return grad if bits is None else masked(grad, bits, ctx.strides), None, None


def fake_quantize(x: Tensor, dims: int, grid: list[int]) -> Tensor:
    """Round each slice over the last ``dims`` axes over its own range."""
    width = x.shape[-dims:].numel()
    if not (dims == 3 and x.is_contiguous(memory_format=torch.channels_last)):
        x = x.contiguous()
    if x.requires_grad and torch.is_grad_enabled():
        return _FakeQuantize.apply(x, width, grid)
    return _run(x, None, width, grid)


def encode(
    x: Tensor,
    outputs: tuple[Tensor, Tensor, Tensor | None],
    site: tuple[Tensor | None, Tensor | None, int],
    grid: list[int],
) -> None:
    """Fill the codes, table and bit mask of contiguous tokens. See ``kernel_ops.encode``."""
    rows, width = outputs[1].shape[0], x.shape[-1]
    programs, each, block, warps = row_tiles(rows, width)
    launch(_encode, programs, (x, *outputs, *site, rows, width), (*grid, each, block), warps)


def decode(codes: Tensor, table: Tensor, out: Tensor) -> None:
    rows, width = table.shape[0], codes.shape[-1]
    programs, each, block, warps = row_tiles(rows, width)
    launch(_decode, programs, (codes, table, out, rows, width), (each, block), warps)
