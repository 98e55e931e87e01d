"""Committing a step's observations, by hand or after every optimizer step."""

import functools
import itertools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from qatsync.model.state import Root, follow_ranges, roots
from qatsync.quant import ranges

# In order of creation, so that all workers commit their models in the same order.
_watched: weakref.WeakValueDictionary[int, Root] = weakref.WeakValueDictionary()
_serial = itertools.count()


def update_ranges(model: nn.Module) -> None:
    """Commit what all workers saw since the last commit. Every worker must call it.

    It runs by itself after the step of any ``torch.optim`` optimizer that holds the model's
    parameters, so only loops that change the weights some other way need it.
    """
    for root in roots(model):
        _commit(root)


@torch.no_grad()
def _commit(root: Root, overflowed: Tensor | None = None) -> None:
    state = root._qatsync
    if state.frozen_ranges or not state.plan.sites:
        return
    follow_ranges(root)
    pending = state.workers.max_(root._qatsync_pending)
    new, seen = ranges.spans(pending, root._qatsync_limits)
    if overflowed is not None:
        seen &= overflowed.to(seen.device) == 0
    ranges.commit(root.qatsync_ranges, root.qatsync_updates, new, seen, state.plan.recipe.momentum)
    pending.masked_fill_(seen[:, None], ranges.NOTHING)


def watch(root: Root) -> None:
    _watched[next(_serial)] = root
    _hook_optimizers()


@functools.cache
def _hook_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    if not _watched or _inside_another_step():
        return
    # Looked up on each step, since fully_shard and load_state_dict(assign=True) replace parameters.
    held = {id(p) for group in optimizer.param_groups for p in group["params"]}
    for root in list(_watched.values()):
        if any(id(p) in held for p in root.parameters()) and _is_training(root):
            # GradScaler skips a plain optimizer's step, but has a fused one run and do nothing.
            _commit(root, getattr(optimizer, "found_inf", None))


def _is_training(root: Root) -> bool:
    return any(module.training for module in root.modules())


_STEP_CODE = Optimizer.profile_hook_step(update_ranges).__code__


def _inside_another_step() -> bool:
    """ZeroRedundancyOptimizer steps another. A counter would stay raised after a step that fails."""
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        steps += frame.f_code is _STEP_CODE
        frame = frame.f_back
    return steps > 1
