"""Batch norm over replicas that are all on GPUs, by the kernels of torch's SyncBatchNorm.

Python bounds such a step, and the general way takes some sixty small ops for each replica and
layer. Here the first replica to leave the meeting normalises for all, as one node of autograd.
"""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qatsync import _torch_private as private

_MOST_VALUES = 2**31 - 1  # of one channel, since the kernels count them in an int32
# What the kernels of backward take first: the gradient, input, mean, inverse deviation and weight.
_Call = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass
class Share:
    """One replica's call."""

    x: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    momentum: float
    eps: float
    outputs: Sequence[Tensor] = ()  # of all replicas, on the first one's share
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def count(self) -> int:
        return self.x.numel() // self.x.shape[1]

    def suits_kernels(self) -> bool:
        wide = torch.promote_types(self.x.dtype, torch.float32)
        state = self.running_mean, self.running_var, self.weight, self.bias
        return (
            type(self.x) is Tensor
            and self.x.is_cuda
            and self.count > 0
            and all(t is not None and t.dtype == wide and t.is_contiguous() for t in state)
        )


def takes(shares: Sequence[Share]) -> bool:
    return (
        all(share.suits_kernels() for share in shares)
        and 1 < sum(share.count for share in shares) <= _MOST_VALUES
        and not (private.in_functorch_transform() or private.in_dual_level())
    )


def outputs(shares: Sequence[Share]) -> Sequence[Tensor]:
    """Each replica's. All replicas call this, and one does the work."""
    first = shares[0]
    with first.lock:
        if not first.outputs:
            tensors = [t for share in shares for t in (_dense(share.x), share.weight, share.bias)]
            first.outputs = _Joint.apply(shares, *tensors)
    return first.outputs


class _Joint(torch.autograd.Function):
    """Its tensors are the input, weight and bias of each replica in turn."""

    @staticmethod
    def forward(ctx: Any, shares: Sequence[Share], *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, eps = tensors[::3], shares[0].eps
        counts = tuple(share.count for share in shares)
        means, inverse_stds = zip(*(torch.batch_norm_stats(x, eps) for x in inputs), strict=True)
        all_moments = {
            device: _on(device, (*means, *inverse_stds)) for device in {x.device for x in inputs}
        }
        moments, results = [], []
        for x, share in zip(inputs, shares, strict=True):
            rows, running = all_moments[x.device], (share.running_mean, share.running_var)
            sizes = _constant(counts, rows[0].dtype, x.device)
            whole = torch.batch_norm_gather_stats_with_counts(
                x, *rows, *running, share.momentum, eps, sizes
            )
            moments.append(whole)
            results.append(torch.batch_norm_elemt(x, share.weight, share.bias, *whole, eps))
        ctx.save_for_backward(*tensors)
        ctx.moments, ctx.counts, ctx.eps = moments, counts, eps
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_differentiable_backward(saved, grads, ctx.eps)
        parts = zip(map(_dense, grads), saved[::3], ctx.moments, saved[1::3], strict=True)
        calls: list[_Call] = [
            (grad, x, mean, inverse, weight) for grad, x, (mean, inverse), weight in parts
        ]
        sums = [torch.batch_norm_backward_reduce(*call, True, True, True) for call in calls]
        totals = {
            device: [reduce(torch.add, (own[i].to(device) for own in sums)) for i in (0, 1)]
            for device in {x.device for x in saved[::3]}
        }
        results: list[Tensor] = []
        for call, (_, _, grad_weight, grad_bias) in zip(calls, sums, strict=True):
            device = grad_weight.device
            sizes = _constant(ctx.counts, torch.int32, device)
            of_grad, of_product = totals[device]
            grad_x = torch.batch_norm_backward_elemt(*call, of_grad, of_product, sizes)
            results += grad_x, grad_weight, grad_bias
        return None, *results


def _differentiable_backward(
    saved: Sequence[Tensor], grads: Sequence[Tensor], eps: float
) -> list[Tensor | None]:
    """For gradient penalties: the same layer on one device, in torch's ops."""
    saved = [t.view_as(t) for t in saved]  # replicas on one device may share their parameters
    inputs, home = saved[::3], saved[0].device
    whole = torch.cat([x.to(home, saved[1].dtype) for x in inputs])
    parts = F.batch_norm(whole, None, None, training=True, eps=eps).split([len(x) for x in inputs])
    shape = -1, *[1] * (whole.dim() - 2)
    results = [
        torch.addcmul(bias.view(shape), y.to(x.device), weight.view(shape)).to(x.dtype)
        for y, x, weight, bias in zip(parts, inputs, saved[1::3], saved[2::3], strict=True)
    ]
    wanted = [t for t in saved if t.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, grads, create_graph=True))
    return [next(found) if t.requires_grad else None for t in saved]


def _on(device: torch.device, vectors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first and the second half, each as the rows of a matrix."""
    first, second = torch.stack([vector.to(device) for vector in vectors]).chunk(2)
    return first, second


@functools.lru_cache(maxsize=256)
def _constant(values: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Sending it each time would wait for the GPU."""
    return torch.tensor(values, dtype=dtype, device=device)


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()
