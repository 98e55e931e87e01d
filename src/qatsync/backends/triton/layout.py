"""What kernels need to know of a tensor. They walk memory in order, whatever that of the axes."""

import functools

import torch
from torch import Tensor

WIDEST_ROW = 32768  # that one program holds in registers
_SMALLEST_TILE = 2048
_PER_WARP = 1024


def result_dtype(weight: Tensor) -> torch.dtype:
    """What autocast would cast a weight to."""
    kind = "cuda" if weight.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return True
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()


def has_dense_rows(weight: Tensor) -> bool:
    """Whether each output channel fills one stretch of memory, as it does in channels-last too."""
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def dense(x: Tensor) -> Tensor:
    return x if is_dense(x) else x.clone()


def in_order(grad: Tensor, strides: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """A gradient in the memory order of its forward's input, and room for the result."""
    out = grad.new_empty_strided(grad.shape, strides)
    if grad.stride() == strides or all(
        n == 1 or a == b for n, a, b in zip(grad.shape, grad.stride(), strides, strict=True)
    ):
        return grad, out
    return out.copy_(grad), out


@functools.lru_cache(1024)
def row_tiles(rows: int, width: int) -> tuple[int, int, int, int]:
    """For kernels that hold whole rows: programs, rows in each, the padded width, and warps."""
    block = max(1 << (width - 1).bit_length(), 8)
    each = max(_SMALLEST_TILE // block, 1)
    return -(-rows // each), each, block, min(each * block // _PER_WARP, 16)


def channel_tiles(channels: int) -> tuple[int, int, int]:
    """For sums over pixels: parts of them, blocks of channels, and eights of channels in each."""
    across = min(1 << (channels // 8 - 1).bit_length(), 16)
    blocks = -(-channels // (8 * across))
    return max(528 // blocks, 1), blocks, across
