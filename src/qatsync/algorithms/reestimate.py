"""Measuring batch-norm statistics again, on the quantized model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from qatsync import _torch_private as private
from qatsync.capture.preserve import modes_kept
from qatsync.distributed import shards
from qatsync.runtime.freezing import set_frozen
from qatsync.runtime.state import roots
from qatsync.training.blocks import block


@block
def reestimate_batch_norm(model: nn.Module) -> Iterator[None]:
    """Replace batch-norm statistics by their averages over the forwards inside this block.

    Use it as ``with qatsync.reestimate_batch_norm(model):``, and call the model on data inside.
    With few bits, weights flip between codes from step to step, so running statistics describe a
    mix of past models. The forwards run quantized, without gradients or dropout, on all workers.
    Ranges do not move, and what was frozen stays so. If the block raises, nothing changes.
    """
    found = roots(model)
    norms = [m for root in found for m in root.modules() if _has_statistics(m)]
    with ExitStack() as stack, torch.no_grad():
        stack.callback(shards.reshard, model)
        for root in found:
            state = root._qatsync
            stack.callback(set_frozen, root, state.frozen_ranges, state.frozen_batch_norm)
            set_frozen(root, ranges=True, batch_norm=False)
        stack.enter_context(modes_kept(model))
        model.eval()
        for norm in norms:
            stack.enter_context(_averaging(norm))
        yield
        if norms and not any(norm.num_batches_tracked for norm in norms):
            raise RuntimeError(
                "no batch was run, so the statistics are unchanged: call the model on some "
                "batches inside `with qatsync.reestimate_batch_norm(model):`"
            )


def _has_statistics(module: nn.Module) -> bool:
    return isinstance(module, private.BatchNorm) and module.running_mean is not None


@contextmanager
def _averaging(norm: Any) -> Iterator[None]:
    momentum, count = norm.momentum, norm.num_batches_tracked.clone()
    mean, var = norm.running_mean.clone(), norm.running_var.clone()
    norm.momentum, norm.training = None, True
    norm.num_batches_tracked.zero_()
    try:
        yield
    except BaseException:
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(var)
        raise
    finally:
        norm.momentum = momentum
        norm.num_batches_tracked.copy_(count)
