"""Folding a batch norm into a weight by the kernels, with its gradients."""

from typing import Any

import torch
from torch import Tensor

from qatsync.backends import grids, kernel_ops, weights
from qatsync.backends.opaque import one_node


@one_node
def folded(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    qmax: int | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """See ``reference.layer_parameters``. Without ``qmax``, the weight is rounded already."""
    vectors = [
        v if v is None or v.is_contiguous() else v.contiguous()
        for v in (bias, mean, var, gamma, beta)
    ]
    return _RoundAndFold.apply((eps, qmax), dtype, weight, *vectors)


class _RoundAndFold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], dtype: torch.dtype, *tensors: Any) -> Any:
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        args: Any = *tensors, *settings, dtype
        return tuple(kernel_ops.fold(*args))

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_shift: Tensor) -> Any:
        if torch.is_grad_enabled():
            return _differentiable_backward(ctx, grad, grad_shift)
        weight, bias, _, _, gamma, beta = tensors = ctx.saved_tensors
        args: Any = *tensors, grad, grad_shift, *ctx.settings
        found = iter(kernel_ops.fold_gradients(*args))
        inputs = None, None, weight, bias, None, None, gamma, beta
        return tuple([None if each is None else next(found) for each in inputs])


def _differentiable_backward(ctx: Any, grad: Tensor, grad_shift: Tensor) -> Any:
    """The same in torch's ops, for gradient penalties."""
    (weight, bias, mean, var, gamma, beta), (eps, qmax) = ctx.saved_tensors, ctx.settings
    inverse_std = torch.rsqrt(var.float() + eps)
    factor = inverse_std if gamma is None else inverse_std * gamma
    rounded = weight
    if qmax is not None:
        grid = [weight[0].numel(), -qmax, qmax, grids.PLAIN]
        rounded = weights.rounded(weight, None, None, None, grid, weight.dtype)
    products = (grad * rounded).flatten(1).sum(1)
    centred = -mean if bias is None else bias - mean
    grad_weight = grad * factor.view(-1, *[1] * (weight.dim() - 1))
    grad_bias = None if bias is None else grad_shift * factor
    grad_gamma = None if gamma is None else (products + grad_shift * centred) * inverse_std
    grad_beta = None if beta is None else grad_shift
    return None, None, grad_weight, grad_bias, None, None, grad_gamma, grad_beta
