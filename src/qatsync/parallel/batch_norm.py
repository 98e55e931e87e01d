"""Batch norm over the samples of all workers, on any device."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync.parallel.workers import Workers


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    workers: Workers,
    like: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Normalise by the statistics of the whole batch.

    Also returns those as ``(mean, unbiased variance)`` rows, unless the batch is empty. They are
    computed in the dtype of ``like`` or a wider one.
    """
    if workers.size > 1:
        return _Synced.apply(x, weight, bias, eps, workers)
    batch = like.new_zeros(2, x.shape[1])
    y = F.batch_norm(x, batch[0], batch[1], weight, bias, True, 1.0, eps)
    return y, batch if x.numel() else None


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (x.dim() - 2))


def _pooled_moments(x: Tensor, workers: Workers) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of each channel over all workers, in float64."""
    sums = x.new_zeros(3, x.shape[1], dtype=torch.float64)
    if count := x.numel() // x.shape[1]:
        var, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        sums[0], sums[1], sums[2] = count, mean.double() * count, var.double() * count
        sums[2] += mean.double().square() * count
    total, first, second = workers.sum_(sums)
    return total, first / total, (second / total - (first / total).square()).clamp(min=0)


class _Synced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        workers: Workers,
    ) -> Any:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        total, mean, var = (part.to(wide.dtype) for part in _pooled_moments(wide, workers))
        weight, bias = (p if p is None else p.to(wide.dtype) for p in (weight, bias))
        batch = torch.stack([mean, var * total / (total - 1)])
        ctx.save_for_backward(x, weight, mean, torch.rsqrt(var + eps), total)
        ctx.workers = workers
        ctx.mark_non_differentiable(batch)
        return F.batch_norm(wide, mean, var, weight, bias, False, 0.0, eps).to(x.dtype), batch

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        x, weight, mean, inverse_std, total = ctx.saved_tensors
        others = [0, *range(2, x.dim())]
        normal = (x - _per_channel(mean, x)) * _per_channel(inverse_std, x)
        local = torch.stack([grad.sum(others, dtype=mean.dtype), (grad * normal).sum(others)])
        shift, slope = ctx.workers.sum_(local.clone()) / total
        factor = inverse_std if weight is None else inverse_std * weight
        centred = grad - _per_channel(shift, x) - normal * _per_channel(slope, x)
        _, wants_weight, wants_bias, *_ = ctx.needs_input_grad
        return (
            (centred * _per_channel(factor, x)).to(x.dtype),
            local[1] if wants_weight else None,
            local[0] if wants_bias else None,
            None,
            None,
        )
