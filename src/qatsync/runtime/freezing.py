"""Keeping ranges and batch-norm statistics from moving."""

from typing import Any

import torch
from torch import Tensor

from qatsync import _torch_private as private
from qatsync.capture.preserve import WANTED_MODE
from qatsync.formats.ranges import NOTHING
from qatsync.runtime.notices import warn_once
from qatsync.runtime.state import MARK, Root, change


def set_frozen(root: Root, ranges: bool, batch_norm: bool) -> None:
    change(root, frozen_ranges=bool(ranges), frozen_batch_norm=bool(batch_norm))
    with torch.inference_mode():  # in which these tensors may have been made
        root.qatsync_frozen[0], root.qatsync_frozen[1] = bool(ranges), bool(batch_norm)
        if ranges:
            root._qatsync_pending.fill_(NOTHING)
    for module in root.modules():
        if isinstance(module, private.BatchNorm):
            hold_norm(module, batch_norm)


def hold_norm(norm: Any, frozen: bool) -> None:
    """Keep a batch norm in eval mode, or give it back the mode that it was last asked for."""
    if not frozen:
        norm.training = vars(norm).pop(WANTED_MODE, norm.training)
    elif norm.running_mean is not None:
        vars(norm).setdefault(WANTED_MODE, norm.training)
        norm.training = False


def check_new_buffer(module: Any, name: str, new: Tensor | None) -> None:
    """Lightning's weight averaging resets statistics by assigning new tensors."""
    if name != "running_var" or WANTED_MODE not in vars(module) or new is None:
        return
    old = module.running_var
    if not (new.is_meta or old.is_meta) and (new == 1).all() and not (old == 1).all():
        warn_of_reset(vars(module)[MARK].args[1], "They stay at mean 0 and variance 1.")


def warn_of_reset(root: Root, outcome: str) -> None:
    warn_once(
        f"{root._qatsync.plan.token} reset",
        "something resets the statistics of a frozen batch norm, as swa_utils.update_bn does, but "
        f"no forward can move those. {outcome} To measure them again, run batches inside `with "
        "qatsync.reestimate_batch_norm(model):`, or call qatsync.unfreeze first.",
    )
