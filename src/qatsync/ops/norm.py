"""Batch norm. It is synced, frozen or folded with or without a plan, so the runtime runs it.

A frozen one may be spelled ``x * factor + shift``, which folds in the same way.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from qatsync.ops.base import Op, Rows


@dataclass(frozen=True)
class BatchNorm(Op):
    def can_fuse(self, args: list[Any]) -> bool:
        return args[1] is not None  # it has running statistics


def is_per_channel(constant: Any, channels: int, rank: int) -> bool:
    """Whether it broadcasts along all axes but the second, against a tensor of this rank."""
    if not isinstance(constant, Tensor) or not constant.is_floating_point():
        return False
    return (*[1] * (rank - constant.dim()), *constant.shape) == (1, channels, *[1] * (rank - 2))


_TENSORS = dict.fromkeys(["input", "running_mean", "running_var", "weight", "bias"])
_PARAMS = {**_TENSORS, "training": False, "momentum": 0.1, "eps": 1e-5}

ROWS: Rows = [(BatchNorm("batch_norm", _PARAMS), [F.batch_norm])]
