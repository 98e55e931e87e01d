"""Round a weight, fold a batch norm into it and cast it for autocast, in one launch each way."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from qatsync.backends.triton.launch import launch
from qatsync.backends.triton.layout import result_dtype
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
    return round_half_even(divide(w, scale)) * scale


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
    scale = _row_scale(weight_ptr + first, width, QMAX, BLOCK)
    factor = 1.0
    if mean_ptr is not None:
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


def has_dense_rows(weight: Tensor) -> bool:
    """Whether each output channel fills one stretch of memory, as it does in channels-last too."""
    return weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)


def _launch(kernel: Any, tensors: tuple[Any, ...], eps: float, qmax: int) -> None:
    channels = tensors[0].shape[0]
    width = tensors[0].numel() // channels
    launch(kernel, channels, (*tensors, eps, width), (qmax, 128 if width <= 256 else 1024))


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, qmax: int) -> Tensor:
        out = torch.empty_like(weight, dtype=result_dtype(weight))
        _launch(_forward, (weight, None, None, None, None, None, out, None), 0.0, qmax)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


class _RoundAndFold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, qmax: int, weight: Tensor, *vectors: Any) -> Any:
        dtype = result_dtype(weight)
        out, shift = (
            torch.empty_like(weight, dtype=dtype),
            weight.new_empty(weight.shape[0], dtype=dtype),
        )
        _launch(_forward, (weight, *vectors, out, shift), eps, qmax)
        ctx.save_for_backward(weight, *vectors)
        ctx.settings = eps, qmax
        return out, shift

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_shift: Tensor) -> Any:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, grad, grad_shift)
        weight, bias, mean, var, gamma, beta = ctx.saved_tensors
        grad_weight = torch.empty_like(weight)
        layout = torch.contiguous_format if weight.is_contiguous() else torch.channels_last
        given = grad.contiguous(memory_format=layout), grad_shift.contiguous()
        grads = [None if v is None else torch.empty_like(v) for v in (bias, gamma, beta)]
        tensors = weight, bias, mean, var, gamma, *given, grad_weight, *grads
        _launch(_backward, tensors, *ctx.settings)
        return None, None, grad_weight, grads[0], None, None, grads[1], grads[2]


def _differentiable_backward(ctx: Any, grad: Tensor, grad_shift: Tensor) -> Any:
    """The same in torch's ops, for gradient penalties."""
    (weight, bias, mean, var, gamma, beta), (eps, qmax) = ctx.saved_tensors, ctx.settings
    inverse_std = torch.rsqrt(var.float() + eps)
    factor = inverse_std if gamma is None else inverse_std * gamma
    with torch.autocast(weight.device.type, enabled=False):
        products = (grad * _Round.apply(weight, qmax)).flatten(1).sum(1)
    centred = -mean if bias is None else bias - mean
    grad_weight = grad * factor.view(-1, *[1] * (weight.dim() - 1))
    grad_bias = None if bias is None else grad_shift * factor
    grad_gamma = None if gamma is None else (products + grad_shift * centred) * inverse_std
    grad_beta = None if beta is None else grad_shift
    return None, None, grad_weight, grad_bias, None, None, grad_gamma, grad_beta


def layer_parameters(
    weight: Tensor, bias: Tensor | None, qmax: int, norm: tuple[Any, ...] | None
) -> tuple[Tensor, Tensor | None]:
    """See ``reference.layer_parameters``."""
    if norm is None:
        return _Round.apply(weight, qmax), bias
    vectors = [v if v is None or v.is_contiguous() else v.contiguous() for v in (bias, *norm[:4])]
    return _RoundAndFold.apply(float(norm[4]), qmax, weight, *vectors)
