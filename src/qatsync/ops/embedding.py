"""Embedding tables, which are quantized where a recipe has ``embeddings``."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn
from torch.nn import functional as F

from qatsync.formats.recipe import Recipe
from qatsync.formats.specs import Weights
from qatsync.ops.base import Function, Keywords, MadeOf, Rows, Runner, WeightedOp
from qatsync.ops.sites import OpPlan


@dataclass(frozen=True)
class Embedding(WeightedOp):
    """Its input is indices, so it has no activation to quantize."""

    is_layer: ClassVar[bool] = False

    def is_asked_for(self, recipe: Recipe | None) -> bool:
        return recipe is not None and recipe.embeddings is not None

    def is_run_by(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Embedding) and not module.sparse and module.max_norm is None

    def weight_spec(self, recipe: Recipe) -> Weights | None:
        return recipe.embeddings

    def macs(self, args: list[Any], result: Any) -> int:
        return 0

    def why_float(
        self, args: list[Any], rest: Keywords, data: MadeOf, weights: list[MadeOf]
    ) -> str:
        if rest.get("sparse"):
            return "its gradient is sparse"
        if rest.get("max_norm") is not None:
            return "max_norm rewrites its rows in each forward"
        return super().why_float(args, rest, data, weights)

    def run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        if plan.weight is not None:
            args = [args[0], runner.quantize_weight(plan.weight, args[1]), *args[2:]]
        return func(*args, **rest)


_PARAMS = dict.fromkeys(["input", "weight"])

ROWS: Rows = [
    (Embedding("embedding", _PARAMS, ()), [F.embedding]),
]
