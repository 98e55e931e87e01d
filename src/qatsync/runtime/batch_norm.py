"""Running a batch norm: live over all workers, or frozen and folded into its layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync import _torch_private as private
from qatsync.backends import dispatch
from qatsync.distributed import batch_norm as synced
from qatsync.formats.reference import Norm
from qatsync.interception import sync_norm
from qatsync.ops.sites import OpPlan
from qatsync.runtime import folding
from qatsync.runtime.module_call import ModuleCall
from qatsync.runtime.stand_in import settle


def run(frame: ModuleCall, plan: OpPlan | None, args: list[Any]) -> Tensor:
    x, mean, var, gamma, beta, training, _, eps = args
    if training and _is_per_sample(frame, plan, x, mean):
        y = F.batch_norm(*args)
    elif training and (mean is None or not frame.state.frozen_batch_norm):
        y = _live_batch_norm(frame, [settle(x), *args[1:]])
    elif (layer := folding.deferred_layer(frame, x)) is not None:
        y = layer.run(Norm(mean, var, gamma, beta, eps))
    else:
        y = F.batch_norm(x, mean, var, gamma, beta, False, 0.0, eps)
    return y


def _is_per_sample(frame: ModuleCall, plan: OpPlan | None, x: Tensor, mean: Tensor | None) -> bool:
    """Whether the batch is folded into the channels, as AdaIN and weight standardization have it.

    A worker's share of a real batch can be one row too, so what ``prepare`` saw comes first.
    """
    if sync_norm.is_stock(frame.module):
        return False
    if plan is not None and plan.per_sample is not None:
        return plan.per_sample and x.shape[0] == 1
    return mean is None and not isinstance(frame.module, private.BatchNorm) and x.shape[0] == 1


def _live_batch_norm(frame: ModuleCall, args: list[Any]) -> Tensor:
    x, mean, var, gamma, beta, _, momentum, eps = args
    if not frame.module.training:
        # A layer with no running statistics uses the batch's in eval mode too, where one worker
        # may be running alone.
        return F.batch_norm(*args)
    like = mean if mean is not None else x if gamma is None else gamma
    y, batch = synced.batch_norm(x, gamma, beta, eps, frame.state.workers, like, frame.name)
    if mean is not None and batch is not None and not _recomputing():
        dispatch.move_statistics(mean, var, batch, momentum)
    return y


def _recomputing() -> bool:
    return not torch.compiler.is_compiling() and private.in_backward()


def is_idle_batch_count(frame: ModuleCall, tensor: Any) -> bool:
    """Whether ``tensor`` counts the batches of a batch norm whose statistics are not moving."""
    return (
        isinstance(frame.module, private.BatchNorm)
        and tensor is frame.module.num_batches_tracked
        and (frame.state.frozen_batch_norm or _recomputing())
    )
