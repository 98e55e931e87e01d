"""Activation checkpointing around a place where replicas meet.

A recomputation runs one replica alone, in backward, so it must never come to such a place.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private


def _keep(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _shield(tensor: Tensor) -> Tensor:
    """Like _keep, but it marks where the caller's hooks end and the model's begin."""
    return tensor.detach()


def _unpack(tensor: Tensor) -> Tensor:
    return tensor


def _from_checkpoint(hooks: Any) -> bool:
    return getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def shield_from_checkpoint() -> AbstractContextManager[Any]:
    """A checkpoint around the wrapper counts saved tensors in order, which threads do not keep."""
    hooks = private.top_saved_tensors_hooks()
    if hooks is not None and _from_checkpoint(hooks):
        return torch.autograd.graph.saved_tensors_hooks(_shield, _unpack)
    return nullcontext()


def stop_recomputing() -> bool:
    """Keep the activations for the rest of each checkpoint that this thread is in, if any.

    A non-reentrant checkpoint recomputes only as far as the last tensor that it dropped.
    """
    stack = []
    while (hooks := private.top_saved_tensors_hooks()) is not None and hooks[0] is not _shield:
        stack.append(hooks)
        private.pop_saved_tensors_hooks()
    for hooks in reversed(stack):
        private.push_saved_tensors_hooks(*((_keep, _unpack) if _from_checkpoint(hooks) else hooks))
    return any(map(_from_checkpoint, stack))
