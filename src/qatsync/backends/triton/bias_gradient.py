"""A quantizer's backward for channels-last images, which also sums up each channel's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.activation import load_bits
from qatsync.backends.triton.gated_codes import times_slopes
from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import channel_tiles

_TILE = 512  # bytes of the bit mask


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    twin_ptr: tl.tensor,
    sum_bits_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    slopes_ptr: tl.tensor,
    pixels: int,
    PARTS: tl.constexpr,
    EIGHTS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (EIGHTS + ACROSS - 1) // ACROSS
    part = tl.program_id(0) // blocks
    # Two axes and not three, or Triton lays a warp's threads along the pixels.
    cell, place = tl.arange(0, DOWN * ACROSS), tl.arange(0, 8)[None, :]
    first = tl.program_id(0) % blocks * ACROSS
    eight = first + cell % ACROSS
    total = tl.zeros((DOWN * ACROSS, 8), tl.float32)
    for start in range(part * DOWN, pixels, PARTS * DOWN):
        pixel = start + cell // ACROSS
        byte, exists = pixel.to(tl.int64) * EIGHTS + eight, (pixel < pixels) & (eight < EIGHTS)
        element = byte[:, None] * 8 + place
        grad = tl.load(grad_ptr + element, exists[:, None], other=0.0)
        if twin_ptr is not None:
            grad += tl.load(twin_ptr + element, exists[:, None], other=0.0)
        byte = tl.max_contiguous(byte, 1)  # or a thread loads two, and trades them through memory
        passes = load_bits(bits_ptr, byte, exists)
        if sum_bits_ptr is not None:
            grad = tl.where(load_bits(sum_bits_ptr, byte, exists), grad, 0.0)
            tl.store(grad_ptr + element, grad, exists[:, None])
        if codes_ptr is not None:
            codes = tl.load(codes_ptr + element, exists[:, None], other=0)
            grad = times_slopes(grad, codes, passes, slopes_ptr)
        else:
            grad = tl.where(passes, grad, 0.0)
        tl.store(out_ptr + element, grad, exists[:, None])
        total += grad.to(tl.float32)
    channel = first * 8 + tl.arange(0, ACROSS * 8)
    sums = tl.sum(tl.reshape(total, (DOWN, ACROSS * 8)), 0)
    tl.store(sums_ptr + part * EIGHTS * 8 + channel, sums, channel < EIGHTS * 8)


@triton.jit
def _add_up(
    sums_ptr: tl.tensor, out_ptr: tl.tensor, parts: int, channels: int, BLOCK: tl.constexpr
) -> None:
    """The compiler would take two launches for it."""
    part, channel = tl.arange(0, BLOCK)[:, None], 8 * tl.program_id(0) + tl.arange(0, 8)
    sums = tl.load(sums_ptr + part * channels + channel[None, :], part < parts, other=0.0)
    tl.store(out_ptr + channel, tl.sum(sums, 0))


def backward(
    grad: Tensor,
    bits: Tensor,
    out: Tensor,
    grad_bias: Tensor,
    twin: Tensor | None = None,
    sum_bits: Tensor | None = None,
    silu: tuple[Tensor | None, Tensor | None] = (None, None),
) -> None:
    """Fill ``out``, and ``grad_bias`` with its sum over the pixels.

    Args:
        twin: A second gradient, to add to ``grad``.
        sum_bits: The mask of a sum's site that came after this one. The sum's gradient is then
            written over ``grad``.
        silu: The codes and the slopes of a SiLU that came after this site.
    """
    channels = grad.shape[1]
    parts, blocks, across = channel_tiles(channels)
    sums = grad.new_empty((parts, channels), dtype=torch.float32)
    args = grad, bits, out, sums, twin, sum_bits, *silu, grad.numel() // channels
    launch(_backward, parts * blocks, args, (parts, channels // 8, _TILE // across, across), 8)
    block = 1 << (parts - 1).bit_length()
    launch(_add_up, channels // 8, (sums, grad_bias, parts, channels), (block,))
