"""A quantizer's backward for channels-last images, which also sums up each channel's gradient."""

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import channel_tiles

_TILE = 512  # bytes of the bit mask


@triton.jit
def _backward(
    grad_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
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
        byte = tl.max_contiguous(byte, 1)  # or a thread loads two, and trades them through memory
        packed = tl.load(bits_ptr + byte, exists, other=0).to(tl.int32)
        grad = tl.where(((packed[:, None] >> place) & 1) != 0, grad, 0.0)
        tl.store(out_ptr + element, grad, exists[:, None])
        total += grad.to(tl.float32)
    channel = first * 8 + tl.arange(0, ACROSS * 8)
    sums = tl.sum(tl.reshape(total, (DOWN, ACROSS * 8)), 0)
    tl.store(sums_ptr + part * EIGHTS * 8 + channel, sums, channel < EIGHTS * 8)


def backward(grad: Tensor, bits: Tensor, out: Tensor, sums: Tensor) -> None:
    """Fill ``out``, and a row of ``sums`` for each part of the pixels."""
    channels = grad.shape[1]
    parts, blocks, across = channel_tiles(channels)
    args = grad, bits, out, sums, grad.numel() // channels
    launch(_backward, parts * blocks, args, (parts, channels // 8, _TILE // across, across), 8)
