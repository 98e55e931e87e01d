"""Round a weight, fold a batch norm into it and cast it for autocast, in one launch each way."""

import functools
from typing import Any

import triton
import triton.language as tl

from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.rounding import SMALLEST_SCALE, divide, round_half_even


@triton.jit
def _row_scale(
    row_ptr: tl.tensor, width: int, QMAX: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    largest = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        w = tl.load(row_ptr + column, column < width, other=0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(w))
    return tl.maximum(divide(tl.max(largest), QMAX * 1.0), SMALLEST_SCALE)


@triton.jit
def _rounded(pointer: tl.tensor, exists: tl.tensor, scale: tl.tensor) -> tl.tensor:
    w = tl.load(pointer, exists, other=0.0).to(tl.float32)
    if scale is not None:
        w = round_half_even(divide(w, scale)) * scale
    return w


@triton.jit
def _channel(pointer: tl.tensor, default: tl.constexpr) -> tl.tensor:
    value = default
    if pointer is not None:
        value = tl.load(pointer + tl.program_id(0)).to(tl.float32)
    return value


@triton.jit
def _forward(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    var_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_bias_ptr: tl.tensor,
    eps: float,
    width: int,
    QMAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * width
    scale = None
    if QMAX is not None:
        scale = _row_scale(weight_ptr + first, width, QMAX, BLOCK)
    factor = tl.rsqrt(_channel(var_ptr, 1.0) + eps) * _channel(gamma_ptr, 1.0)
    centred = _channel(bias_ptr, 0.0) - _channel(mean_ptr, 0.0)
    tl.store(out_bias_ptr + tl.program_id(0), centred * factor + _channel(beta_ptr, 0.0))
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        rounded = _rounded(weight_ptr + first + column, column < width, scale)
        tl.store(out_ptr + first + column, rounded * factor, column < width)


@triton.jit
def _backward(
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    var_ptr: tl.tensor,
    gamma_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    grad_shift_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    grad_gamma_ptr: tl.tensor,
    grad_beta_ptr: tl.tensor,
    eps: float,
    width: int,
    QMAX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    channel = tl.program_id(0)
    first = channel.to(tl.int64) * width
    scale = None
    if QMAX is not None:
        scale = _row_scale(weight_ptr + first, width, QMAX, BLOCK)
    inverse_std = tl.rsqrt(_channel(var_ptr, 1.0) + eps)
    factor = inverse_std * _channel(gamma_ptr, 1.0)
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        grad = tl.load(grad_ptr + first + column, column < width, other=0.0).to(tl.float32)
        products += grad * _rounded(weight_ptr + first + column, column < width, scale)
        tl.store(grad_weight_ptr + first + column, grad * factor, column < width)
    grad_shift = _channel(grad_shift_ptr, 0.0)
    if grad_bias_ptr is not None:
        tl.store(grad_bias_ptr + channel, grad_shift * factor)
    if grad_gamma_ptr is not None:
        centred = _channel(bias_ptr, 0.0) - _channel(mean_ptr, 0.0)
        tl.store(grad_gamma_ptr + channel, (tl.sum(products) + grad_shift * centred) * inverse_std)
    if grad_beta_ptr is not None:
        tl.store(grad_beta_ptr + channel, grad_shift)


def _launch(kernel: Any, tensors: tuple[Any, ...], eps: float, qmax: int | None) -> None:
    """``tensors`` are the kernel's pointers, of which the first is the weight."""
    channels = tensors[0].shape[0]
    width = tensors[0].numel() // channels
    block = min(max(1 << (width - 1).bit_length(), 128), 2048)
    launch(kernel, channels, (*tensors, eps, width), (qmax, block), block // 128)


forward, backward = functools.partial(_launch, _forward), functools.partial(_launch, _backward)
