"""Batch norm. It is synced, frozen or folded with or without a plan, so the runtime runs it."""

from dataclasses import dataclass
from typing import Any

from torch.nn import functional as F

from qatsync.ops.base import Op, Rows


@dataclass(frozen=True)
class BatchNorm(Op):
    def can_fuse(self, args: list[Any]) -> bool:
        return args[1] is not None  # it has running statistics


_TENSORS = dict.fromkeys(["input", "running_mean", "running_var", "weight", "bias"])
_PARAMS = {**_TENSORS, "training": False, "momentum": 0.1, "eps": 1e-5}

ROWS: Rows = [(BatchNorm("batch_norm", _PARAMS), [F.batch_norm])]
