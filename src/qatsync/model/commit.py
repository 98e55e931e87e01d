"""Committing a step's observations, by hand or after every optimizer step."""

import functools
import itertools
import math
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from qatsync.model.notices import warn_once
from qatsync.model.state import Root, follow_ranges, roots
from qatsync.quant import learned, ranges

# In order of creation, so that all workers commit their models in the same order.
_watched: weakref.WeakValueDictionary[int, Root] = weakref.WeakValueDictionary()
_serial = itertools.count()
_steps_without_nudges: weakref.WeakKeyDictionary[Root, float] = weakref.WeakKeyDictionary()
_PATIENCE = 10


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
    follow_ranges(root)
    if hasattr(root, "qatsync_nudges"):
        _take_nudges(root)
    if state.frozen_ranges or not state.plan.sites:
        return
    pending = state.workers.max_(root._qatsync_pending)
    new, seen = ranges.spans(pending, root._qatsync_limits)
    if overflowed is not None:
        seen &= overflowed.to(seen.device) == 0
    ranges.commit(root.qatsync_ranges, root.qatsync_updates, new, seen, root._qatsync_momenta)
    pending.masked_fill_(seen[:, None], ranges.NOTHING)


def _take_nudges(root: Root) -> None:
    nudges, table = root.qatsync_nudges, root.qatsync_ranges
    if not root._qatsync.frozen_ranges:
        whole = nudges.full_tensor() if hasattr(nudges, "full_tensor") else nudges
        by = learned.factors(whole.to(table))
        learned.stretch_ranges(table, by[: len(table)], root._qatsync_limits)
        if root._qatsync.plan.clips:
            learned.stretch_clips(root.qatsync_clips, by[len(table) :])
    nudges.zero_()


def _check_nudges_are_held(root: Root, held: set[int]) -> None:
    """Another optimizer may hold them, so only several steps without them are a mistake."""
    nudges = getattr(root, "qatsync_nudges", None)
    if nudges is None or not nudges.requires_grad or root._qatsync.frozen_ranges:
        return
    if id(nudges) in held:
        _steps_without_nudges[root] = -math.inf
    elif (steps := _steps_without_nudges.get(root, 0) + 1) < _PATIENCE:
        _steps_without_nudges[root] = steps
    else:
        warn_once(
            f"{root._qatsync.plan.token} nudges",
            "no optimizer holds the parameter qatsync_nudges, so the learned ranges do not move. "
            "Build the optimizer from model.parameters() after prepare.",
        )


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
            _check_nudges_are_held(root, held)
            # GradScaler skips a plain optimizer's step, but has a fused one run and do nothing.
            _commit(root, getattr(optimizer, "found_inf", None))


def _is_training(root: Root) -> bool:
    return any(module.training for module in root.modules())


_STEP_CODE = Optimizer.profile_hook_step(update_ranges).__code__


def _inside_another_step() -> bool:
    """ZeroRedundancyOptimizer steps another. A counter would stay raised after a failed step."""
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        steps += frame.f_code is _STEP_CODE
        frame = frame.f_back
    return steps > 1
