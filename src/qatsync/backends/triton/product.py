"""A linear layer on int8 tensor cores. The sums are exact, and are scaled once at the end.

Loading by TMA would be up to a tenth faster, but its descriptors take the host longer than that.
"""

import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.launch import launch

_BAND = tl.constexpr(8)
_TILE = 128  # the fastest of nine on an H100, at the sizes of ViT-B and Llama


@triton.jit
def _product(
    table_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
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
    step = tl.arange(0, STEP)
    x_ptr += tl.minimum(token, tokens - 1).to(tl.int64)[:, None] * width + step[None, :]
    weight_ptr += tl.minimum(channel, channels - 1).to(tl.int64)[None, :] * width + step[:, None]
    for start in range(0, width, STEP):
        x = tl.load(x_ptr + start, step[None, :] < width - start, other=0)
        weight = tl.load(weight_ptr + start, step[:, None] < width - start, other=0)
        total = tl.dot(x, weight, total, out_dtype=tl.int32)
    if sums_ptr is not None:
        offset = tl.load(table_ptr + 4 * token + 1, token < tokens, other=0.0).to(tl.int32)
        total += offset[:, None] * tl.load(sums_ptr + channel, channel < channels)[None, :]
    y = total.to(tl.float32) * tl.load(table_ptr + 4 * token, token < tokens)[:, None]
    y *= tl.load(scales_ptr + channel, channel < channels)[None, :]
    if bias_ptr is not None:
        y += tl.load(bias_ptr + channel, channel < channels).to(tl.float32)[None, :]
    exists = (token < tokens)[:, None] & (channel < channels)[None, :]
    tl.store(out_ptr + token.to(tl.int64)[:, None] * channels + channel[None, :], y, exists)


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
    programs = -(-tokens // _TILE) * -(-channels // _TILE)
    args = table, x, weight, out, scales, sums, bias, tokens, channels, width
    launch(_product, programs, args, (_TILE, _TILE, _TILE))
