"""Committing a step's observations, by hand or after every optimizer step."""

import math
import weakref

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from qatsync.backends.commit import commit_observed
from qatsync.distributed import relay, shards
from qatsync.formats import learned, ranges
from qatsync.runtime import changes, state_dict
from qatsync.runtime.notices import warn_once
from qatsync.runtime.state import Root, roots
from qatsync.runtime.tables import follow_ranges, log_scale_deltas
from qatsync.runtime.weight_cache import forget_rounded
from qatsync.training import agreement, fsdp1, sync

_steps_without_deltas: weakref.WeakKeyDictionary[Root, float] = weakref.WeakKeyDictionary()
_steps: weakref.WeakKeyDictionary[Root, int] = weakref.WeakKeyDictionary()
_PATIENCE, _RARELY = 10, 100


def update_ranges(model: nn.Module) -> None:
    """Commit what all workers saw since the last commit. Every worker must call it.

    It runs by itself after the step of any ``torch.optim`` optimizer that holds the model's
    parameters, so only loops that change the weights some other way need it.
    """
    for root in roots(model):
        with fsdp1.deltas_whole(root):
            _commit(root)
        # The forwards may have run in training mode, before a switch to eval mode.
        if root._qatsync_provisional and not _is_training(root):
            root._qatsync_provisional = not root.qatsync_updates.any()


def discard_observations(model: nn.Module) -> None:
    """Forget what this worker's forwards saw since the last commit, as for a skipped step.

    ``zero_grad`` does not do this, so an outlier batch would count towards the next step's ranges.
    It sends no message and waits for no device, and straight after a step it does nothing.
    """
    for root in roots(model):
        if "_qatsync_seen" in vars(root):
            raise RuntimeError(
                "calibration cannot forget a batch: choose the batches before calling the model, "
                'or leave outliers out with calibrate(model, "percentile")'
            )
        root._qatsync_pending.fill_(ranges.NOTHING)


@torch.no_grad()
def _commit(root: Root, overflowed: Tensor | None = None) -> None:
    state = root._qatsync
    join = relay.current(state.workers)
    # Inside Join, ZeroRedundancyOptimizer goes on stepping on a worker that has run out of data.
    if state.frozen_ranges or (join is not None and join.standing_by):
        _drop_deltas(root)
        return
    follow_ranges(root)
    pending, deltas = sync.from_all_workers(root)
    if state.quantizer is None:  # only the optimizer's momentum has moved them
        _drop_deltas(root)
    elif deltas is not None:
        _take_deltas(root, deltas)
    if not state.plan.sites:
        return
    tables = root.qatsync_ranges, root.qatsync_updates, root._qatsync_pending
    commit_observed(*tables, pending, root._qatsync_limits, root._qatsync_momenta, overflowed)
    if root._qatsync_provisional and state.quantizer is not None and _is_training(root):
        root._qatsync_provisional = False


def _take_deltas(root: Root, deltas: Tensor) -> None:
    table = root.qatsync_ranges
    by = learned.factors(deltas.to(table))
    learned.stretch_ranges(table, by[: len(table)], root._qatsync_limits)
    if root._qatsync.plan.clips:
        learned.stretch_clips(root.qatsync_clips, by[len(table) :])
    _drop_deltas(root)


def _drop_deltas(root: Root) -> None:
    if (deltas := log_scale_deltas(root)) is not None:
        deltas.detach().zero_()


def _check_deltas_are_held(root: Root, held: set[int]) -> None:
    """Another optimizer may hold them, so only several steps without them are a mistake."""
    deltas = log_scale_deltas(root)
    if deltas is None or not deltas.requires_grad or root._qatsync.frozen_ranges:
        return
    if id(deltas) in held or shards.fsdp1_wrapper(root):  # which hides it in a flat parameter
        _steps_without_deltas[root] = -math.inf
    elif (steps := _steps_without_deltas.get(root, 0) + 1) < _PATIENCE:
        _steps_without_deltas[root] = steps
    else:
        warn_once(
            f"{root._qatsync.plan.token} deltas",
            "no optimizer holds the parameter qatsync_nudges, so the learned ranges do not move. "
            "Build the optimizer from model.parameters() after prepare.",
        )


def after_step(root: Root, optimizer: Optimizer, held: set[int]) -> None:
    """``held`` has the ids of the optimizer's parameters, some of which are this model's."""
    state_dict.check_loaded_properly(root)
    forget_rounded(root)
    with fsdp1.deltas_whole(root):
        _after_step(root, optimizer, held)


def _after_step(root: Root, optimizer: Optimizer, held: set[int]) -> None:
    _check_for_changes(root, held)
    if _is_training(root):
        _check_deltas_are_held(root, held)
        _check_frozen_ranges_are_real(root)
        # GradScaler skips a plain optimizer's step, but has a fused one run and do nothing.
        _commit(root, getattr(optimizer, "found_inf", None))
        sync.check_in_if_sharded(root)
    else:
        _drop_deltas(root)
        _check_eval_mode_is_meant(root, held)


def _check_for_changes(root: Root, held: set[int]) -> None:
    """With several workers this waits some steps: a gradient may be from another's branch."""
    state = root._qatsync
    if state.quantizer is None or root in changes.abandoned:
        return
    steps = _steps[root] = _steps.get(root, 0) + 1
    first = _PATIENCE if state.workers.together else 1
    if steps in (first, first + _PATIENCE) or steps % _RARELY == 0:
        changes.check_layers(root)
        changes.check_for_bypasses(root, held)
    if not state.frozen_ranges and (steps == 1 or steps % _RARELY == 0):
        agreement.check_shards_are_synced(root)
    if steps == first:
        changes.forget_trained(root)


def _check_frozen_ranges_are_real(root: Root) -> None:
    state = root._qatsync
    if state.frozen_ranges and root._qatsync_provisional and state.plan.sites and state.quantizer:
        warn_once(
            f"{state.plan.token} provisional",
            "this model's ranges were frozen before it was calibrated or trained, so it keeps "
            "those of prepare's example. First run some batches inside "
            "`with qatsync.calibrate(model):`.",
        )


def _check_eval_mode_is_meant(root: Root, held: set[int]) -> None:
    state, deltas = root._qatsync, log_scale_deltas(root)
    if state.quantizer is None:
        return
    if root._qatsync_provisional and state.plan.sites:
        warn_once(
            f"{state.plan.token} provisional",
            "this model is being trained in eval mode, where ranges do not move, and was never "
            "calibrated, so it keeps the ranges of prepare's example. Call model.train(), or first "
            "run some batches inside `with qatsync.calibrate(model):`.",
        )
    elif id(deltas) in held and not state.frozen_ranges:
        warn_once(
            f"{state.plan.token} eval mode",
            "this model is being trained in eval mode, where its learned ranges do not learn. Call "
            "model.train(), or qatsync.freeze(model) if they are meant to stay.",
        )


def _is_training(root: Root) -> bool:
    return root.training or any(module.training for module in root.modules())
