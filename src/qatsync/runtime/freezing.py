"""Keeping ranges and batch-norm statistics from moving."""

from typing import Any

import torch

from qatsync import _torch_private as private
from qatsync.capture.preserve import WANTED_MODE
from qatsync.formats.ranges import NOTHING
from qatsync.runtime.state import Root, change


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
