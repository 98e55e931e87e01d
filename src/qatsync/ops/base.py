"""What every op of the table can say about its calls, and what it is given to run them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from qatsync.formats.recipe import Recipe
from qatsync.formats.reference import Clamp
from qatsync.formats.specs import Weights
from qatsync.ops.sites import UNBOUNDED, ActivationSite, OpPlan, Span, WeightSite

Function = Callable[..., Any]
Keywords = dict[str, Any]
# The parameters that a constant is made of. None for a tensor that depends on the model's input.
MadeOf = frozenset[str] | None

FLAGGED = {"input": None, "inplace": False}
_DENSE = (torch.strided, torch.jagged)


class LayerCall:
    """A call that multiplies an input, which is already quantized, by a weight, which is not."""

    def __init__(
        self, op: "WeightedOp", plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> None:
        self.op, self.plan, self.func, self.args, self.rest = op, plan, func, args, rest
        self.input: Tensor = args[op.data[0]]
        self.weight: Tensor = args[op.weight]
        self.bias: Tensor | None = None if op.bias is None else args[op.bias]

    def compute(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output, with these in the place of its parameters."""
        op, args = self.op, list(self.args)
        args[op.weight] = weight
        if op.bias is not None:
            args[op.bias] = bias
        return self.func(*args, **self.rest)


class Runner(Protocol):
    """The running module's side of an op. It may be training, calibrating or being exported."""

    def quantizes(self) -> bool:
        """False where values are only looked at, and results must be those of the float model."""

    def quantize(
        self,
        site: ActivationSite | None,
        x: Tensor,
        clamp: Clamp | None = None,
        in_place: bool = False,
    ) -> Tensor: ...

    def quantize_weight(self, site: WeightSite, weight: Tensor) -> Tensor: ...

    def input_factors(self, site: WeightSite, weight: Tensor) -> Tensor | None: ...

    def run_layer(self, call: LayerCall) -> Tensor: ...

    def fused_linear(self, plan: OpPlan, args: list[Any]) -> Tensor | None: ...

    def fused_silu(self, plan: OpPlan, x: Tensor, in_place: bool) -> Tensor | None: ...

    def rounded_silu(self, plan: OpPlan, x: Tensor, in_place: bool) -> Tensor | None: ...


@dataclass(frozen=True)
class Op:
    """One row of the op table. Each family of ops is a subclass."""

    kind: str  # part of site names, and so of the stored format
    # The leading parameters and their defaults. Calls are normalised to pass these by position.
    params: dict[str, Any] = field(default_factory=lambda: {"input": None})
    data: tuple[int, ...] = (0,)  # which parameters are activations
    limits: Span = UNBOUNDED  # beyond these inputs the result is constant, to 8 bits
    in_place: bool = False

    # Whether it multiplies activations by weights, and so is worth a warning if it stays in float.
    is_layer: ClassVar[bool] = False

    def as_in_place(self) -> Self:
        return replace(self, in_place=True)

    def bind(self, args: Sequence[Any], kwargs: Keywords) -> tuple[list[Any], Keywords]:
        """The same call, with all of the leading parameters passed by position."""
        if len(args) >= len(self.params):
            return list(args), kwargs
        rest = dict(kwargs)
        missing = list(self.params.items())[len(args) :]
        return [*args, *[rest.pop(name, default) for name, default in missing]], rest

    def activations(self, args: list[Any]) -> list[Any]:
        return [args[position] for position in self.data]

    def with_activations(self, args: list[Any], values: list[Any]) -> list[Any]:
        args = list(args)
        for position, value in zip(self.data, values, strict=True):
            args[position] = value
        return args

    def counts(self, args: list[Any], kwargs: Keywords) -> bool:
        """Whether a call takes a number in its module. Index and scalar arithmetic does not.

        Parameters count like any float tensor, which is what replicas and ``functional_call`` see.
        """
        if "out" in kwargs or "alpha" in kwargs or "beta" in kwargs:
            return False
        return all(map(is_dense_float, self.activations(args)))

    def writes_to_input(self, args: list[Any]) -> bool:
        return self.in_place or ("inplace" in self.params and bool(args[len(self.params) - 1]))

    def can_fuse(self, args: list[Any]) -> bool:
        """Whether this call can become a part of the kernel or quantizer before it."""
        return False

    def inner_sites(self, span: Span) -> dict[str, Span]:
        """The sites inside it when it runs on integers, and their ranges for this input range."""
        return {}

    def is_asked_for(self, recipe: Recipe | None) -> bool:
        """An op that was not in the first release's table gets no sites unless a recipe asks."""
        return True

    def run(
        self, runner: Runner, plan: OpPlan, func: Function, args: list[Any], rest: Keywords
    ) -> Any:
        raise NotImplementedError

    def with_quantized_inputs(self, runner: Runner, plan: OpPlan, args: list[Any]) -> list[Any]:
        if not plan.inputs:
            return args
        values = self.activations(args)
        for position, site in enumerate(plan.inputs[: len(values)]):
            values[position] = runner.quantize(site, values[position])
        return self.with_activations(args, values)


@dataclass(frozen=True)
class WeightedOp(Op):
    weight: int = 1
    bias: int | None = None
    axis: int = 0  # the weight's axis of output channels
    # The stock modules that run it, so that those which no example reaches get sites too.
    modules: tuple[type, ...] = ()

    is_layer: ClassVar[bool] = True
    has_one_weight: ClassVar[bool] = True  # which learned and pinned scales need

    def weights(self, args: list[Any]) -> list[Tensor]:
        return [args[self.weight]]

    def is_run_by(self, module: nn.Module) -> bool:
        return isinstance(module, self.modules)

    def is_surely_a_layer(self, args: list[Any]) -> bool:
        """Without the data flow. Matrix products are also used on two activations."""
        return self.is_layer

    def weight_spec(self, recipe: Recipe) -> Weights | None:
        return recipe.weights

    def macs(self, args: list[Any], result: Any) -> int:
        """The multiply-accumulates of a call."""
        return result.numel() * args[self.data[0]].shape[-1]

    def why_float(
        self, args: list[Any], rest: Keywords, data: MadeOf, weights: list[MadeOf]
    ) -> str:
        """Why a call has no weight to quantize, or "" if it has."""
        if not all(weights):
            return "its weight is not a learned constant"
        weight = self.weights(args)[0]
        is_matrix = weight.layout == torch.strided and self.takes_rank(weight.dim())
        return "" if is_matrix else "its weight is no matrix"

    def takes_rank(self, rank: int) -> bool:
        return rank == 2


Rows = list[tuple[Op, Sequence[Function]]]


def is_dense_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout in _DENSE
