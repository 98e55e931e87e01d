"""A linear layer on int8 tensor cores. The sums are exact, and are scaled once at the end."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from qatsync.backends.triton.launch import launch

_BAND = tl.constexpr(8)


@triton.jit
def _product(
    table_ptr: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    tokens: int,
    channels: int,
    width: int,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Neighbouring programs share a band of tokens, which so stays in the cache.
    in_band = _BAND * tl.cdiv(channels, CHANNELS)
    band, place = tl.program_id(0) // in_band * _BAND, tl.program_id(0) % in_band
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band, _BAND)
    top, left = (band + place % height) * TOKENS, place // height * CHANNELS
    token, channel = top + tl.arange(0, TOKENS), left + tl.arange(0, CHANNELS)
    total = tl.zeros((TOKENS, CHANNELS), tl.int32)
    for start in range(0, width, STEP):
        total = tl.dot(
            x.load([top, start]), weight.load([left, start]).T, total, out_dtype=tl.int32
        )
    if sums_ptr is not None:
        offset = tl.load(table_ptr + 4 * token + 1, token < tokens, other=0.0).to(tl.int32)
        total += offset[:, None] * tl.load(sums_ptr + channel, channel < channels)[None, :]
    y = total.to(tl.float32) * tl.load(table_ptr + 4 * token, token < tokens)[:, None]
    y *= tl.load(scales_ptr + channel, channel < channels)[None, :]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + channel, channel < channels).to(tl.float32)[None, :]
    out.store([top, left], y.to(out.dtype))


def _tiles(tokens: int, channels: int, width: int) -> tuple[int, int, int, int]:
    """Tokens and channels in a tile, warps, and pipeline stages."""
    return 128, 128, 4, 3


def product(
    x: Tensor,
    table: Tensor,
    weight: Tensor,
    scales: Tensor,
    sums: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Fill ``out`` from two matrices of codes. The rows of all three are multiples of 16 bytes.

    ``sums`` has the sum of each channel's codes, which is needed unless the offsets are zero.
    """
    tokens, (channels, width) = table.shape[0], weight.shape
    down, across, warps, stages = _tiles(tokens, channels, width)
    matrices = (
        TensorDescriptor(x, [tokens, width], [width, 1], [down, 128]),
        TensorDescriptor(weight, [channels, width], [width, 1], [across, 128]),
        TensorDescriptor(out, [tokens, channels], [channels, 1], [down, across]),
    )
    programs = -(-tokens // down) * -(-channels // across)
    args = table, *matrices, scales, sums, bias, tokens, channels, width
    launch(_product, programs, args, (down, across, 128), warps, stages)
