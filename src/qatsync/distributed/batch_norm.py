"""Batch norm over the samples of all workers, on any device, with one collective each way."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync.distributed import messages
from qatsync.distributed.workers import Workers


def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    workers: Workers,
    like: Tensor,
    name: str = "",
) -> tuple[Tensor, Tensor | None]:
    """Normalise by the statistics of the whole batch.

    Also returns those as ``(mean, unbiased variance)`` rows, in the dtype of ``like`` or a wider
    one. If the whole batch is too small to have any, they are ``None`` or not finite.
    """
    if workers.together:
        wide = torch.promote_types(x.dtype, torch.float32)
        weight = None if weight is None else weight.to(wide)
        bias = None if bias is None else bias.to(wide)
        return _Synced.apply(x, weight, bias, eps, workers, f"the batch norm '{name}'")
    batch = like.new_zeros(2, x.shape[1])
    mean, var = batch.unbind()
    y = F.batch_norm(x, mean, var, weight, bias, True, 1.0, eps)
    return y, batch if x.numel() else None


def rows_for(dtype: torch.dtype, workers: Workers) -> int:
    """How many rows of moments a message has.

    Sums of squares in float64 have digits to spare for a narrower input with a large mean. For a
    float64 input they have none, so each worker's moments travel in a row of their own.
    """
    return workers.size if dtype == torch.float64 else 1


class _Synced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        workers: Workers,
        name: str,
    ) -> Any:
        wide = torch.promote_types(x.dtype, torch.float32)
        x = _dense(x)
        total, mean, squares = _pooled_moments(x, workers, f"{name} (forward)")
        batch = _cast(torch.stack([mean, squares / (total - workers.copies).clamp(min=0)]), wide)
        total = total.clamp(min=1)
        mean, var = mean.to(wide), (squares / total).to(wide)
        inverse_std = torch.rsqrt(var + eps)
        ctx.save_for_backward(x, weight, mean, inverse_std, total)
        ctx.workers, ctx.name = workers, name
        ctx.mark_non_differentiable(batch)
        if _has_kernels(x):
            return torch.batch_norm_elemt(x, weight, bias, mean, inverse_std, eps), batch
        factor = inverse_std if weight is None else inverse_std * weight
        y = (x - _per_channel(mean, x)) * _per_channel(factor, x)
        return _cast(y if bias is None else y + _per_channel(bias, x), x.dtype), batch

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            raise RuntimeError(
                f"{ctx.name} is synced over the workers and has no second derivative, so "
                "create_graph=True needs frozen batch norm"
            )
        x, weight, mean, inverse_std, total = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        grad, grad_x = _dense(grad), None
        sums = _gradient_sums(grad, x, mean, inverse_std)
        if wants_x:
            place, rows = f"{ctx.name} (backward)", rows_for(x.dtype, ctx.workers)
            means = (messages.reduce(sums, "sum", place, ctx.workers, rows) / total).to(mean.dtype)
            grad_x = _input_gradient(grad, x, mean, inverse_std, weight, means)
        # These two are this worker's share, as DDP and FSDP expect of any parameter's gradient.
        grad_weight = sums[1] * inverse_std if wants_weight else None
        return grad_x, grad_weight, sums[0].clone() if wants_bias else None, None, None, None


def _pooled_moments(x: Tensor, workers: Workers, place: str) -> tuple[Tensor, Tensor, Tensor]:
    """Over all workers: the count, and each channel's mean and sum of squared deviations."""
    channels, rows = x.shape[1], rows_for(x.dtype, workers)
    count = x.numel() // channels
    mean, var = _own_moments(x)
    if x.dtype != torch.float64:
        sums = torch.cat([mean.new_ones(1), mean, torch.addcmul(var, mean, mean)]) * count
        sums = messages.reduce(sums, "sum", place, workers)
        total, first, second = sums.split([1, channels, channels])
        mean = first / total.clamp(min=1)
        return total, mean, torch.addcmul(second, first, mean, value=-1).clamp(min=0)
    table = mean.new_zeros(rows, 1 + 2 * channels)
    table[workers.index] = torch.cat([mean.new_ones(1) * count, mean, var])
    table = messages.reduce(table, "sum", place, workers, rows)
    counts, means, variances = table.split([1, channels, channels], dim=1)
    total = counts.sum(0)
    mean = (counts * means).sum(0) / total.clamp(min=1)
    return total, mean, (counts * (variances + (means - mean).square())).sum(0)


def _own_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, as float64."""
    if x.numel() == 0:
        zeros = x.new_zeros(x.shape[1], dtype=torch.float64)
        return zeros, zeros
    if _has_kernels(x):
        mean, var = torch.batch_norm_update_stats(x, None, None, 0.0)
    else:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        var, mean = torch.var_mean(wide, _other_axes(x), correction=0)
    return mean.double(), var.double()


def _gradient_sums(grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor) -> Tensor:
    """Each channel's sum of ``grad``, and of ``grad * (x - mean)``."""
    if _has_kernels(x):
        sums = torch.batch_norm_backward_reduce(
            grad, x, mean, inverse_std, None, True, False, False
        )
        return torch.stack(sums[:2])
    axes, centred = _other_axes(x), x - _per_channel(mean, x)
    return torch.stack([grad.sum(axes, dtype=mean.dtype), (grad * centred).sum(axes)])


def _input_gradient(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_std: Tensor, weight: Tensor | None, means: Tensor
) -> Tensor:
    if _has_kernels(x):
        # The kernel divides the sums by an int32 count, which a large job would overflow.
        one = x.new_ones(1, dtype=torch.int32)
        return torch.batch_norm_backward_elemt(
            grad, x, mean, inverse_std, weight, means[0], means[1], one
        )
    factor = inverse_std if weight is None else inverse_std * weight
    along = (x - _per_channel(mean, x)) * _per_channel(means[1] * inverse_std.square(), x)
    return ((grad - _per_channel(means[0], x) - along) * _per_channel(factor, x)).to(x.dtype)


def _has_kernels(x: Tensor) -> bool:
    """Whether to use the kernels of torch's SyncBatchNorm. A compiler fuses the plain form."""
    return x.is_cuda and not torch.compiler.is_compiling() and x.numel() > 0


def _dense(x: Tensor) -> Tensor:
    if not _has_kernels(x):
        return x
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = formats.get(x.dim(), torch.contiguous_format)
    return x if x.is_contiguous(memory_format=layout) else x.contiguous()


def _cast(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Compiled, torch 2.11 gives zero gradients if a Function returns a ``to`` that did nothing."""
    return result if result.dtype == dtype else result.to(dtype)


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (x.dim() - 2))
