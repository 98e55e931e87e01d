"""What kernels need to know of a tensor. They walk memory in order, whatever that of the axes."""

import torch
from torch import Tensor


def result_dtype(weight: Tensor) -> torch.dtype:
    """What autocast would cast a weight to."""
    kind = "cuda" if weight.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype


def is_dense(x: Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in whatever order."""
    if x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last):
        return True
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).is_contiguous()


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
