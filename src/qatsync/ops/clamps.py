"""ReLU and hardtanh, which cost nothing when a quantizer follows."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from qatsync.ops.base import FLAGGED, Function, Keywords, Op, Rows, Runner
from qatsync.ops.sites import OpPlan, Span


@dataclass(frozen=True)
class Clamp(Op):
    bounds: Span | None = None  # None if each call gives them

    def bounds_of(self, args: list[Any]) -> Span:
        return self.bounds or (float(args[1]), float(args[2]))

    def can_fuse(self, args: list[Any]) -> bool:
        low, high = self.bounds_of(args)
        return low <= 0 <= high  # as every range does

    def run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        if plan.output is None:
            return func(*args, **rest)
        return runner.quantize(
            plan.output, args[0], self.bounds_of(args), self.writes_to_input(args)
        )


_RELU = Clamp("relu", bounds=(0.0, math.inf))
_HARDTANH = Clamp("hardtanh", {"input": None, "min_val": -1.0, "max_val": 1.0})

ROWS: Rows = [
    (_RELU, [torch.relu, Tensor.relu]),
    (_RELU.as_in_place(), [torch.relu_, Tensor.relu_]),
    (replace(_RELU, params=FLAGGED), [F.relu]),
    (Clamp("hardtanh", FLAGGED, bounds=(0.0, 6.0)), [F.relu6]),
    (replace(_HARDTANH, params={**_HARDTANH.params, "inplace": False}), [F.hardtanh]),
    (_HARDTANH.as_in_place(), [F.hardtanh_]),
]
