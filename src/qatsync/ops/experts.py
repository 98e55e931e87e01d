"""Stacks of matrices, such as a mixture's experts: a module's own parameters with three axes.

Models multiply by them in a loop, in a batch or in groups, and may choose anew for each input. So
the site belongs to the parameter, as one matrix with a row for each output of each expert.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from qatsync.formats.recipe import Recipe
from qatsync.formats.specs import Weights
from qatsync.ops.layers import Layer

# Functions by name, since some are private, and some belong to other libraries.
_PICKING = ("__getitem__", "index_select", "select", "unbind")
_KEEPING = ("bfloat16", "contiguous", "float", "half", "to", "type_as")
_FLIPPING = ("T", "mT", "t", "transpose")
# Where each product has its left operand. The right one follows.
_LEFT = {"addmm": 1, "baddbmm": 1} | dict.fromkeys(
    ["__matmul__", "_grouped_mm", "bmm", "grouped_mm", "grouped_mm_fallback", "matmul", "mm"], 0
)
_GETTERS = {Tensor.T.__get__: "T", Tensor.mT.__get__: "mT"}  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Experts(Layer):
    """No function has this row. A module has one such op for each of its stacks."""

    def is_asked_for(self, recipe: Recipe | None) -> bool:
        return recipe is not None and recipe.experts

    def weight_spec(self, recipe: Recipe) -> Weights | None:
        spec = recipe.weights
        return replace(spec, per="channel") if spec.per == "tensor" else spec


EXPERTS = Experts("experts")


class StackProduct(NamedTuple):
    stack: str  # the parameter's name
    transposed: bool  # whether its matrices have a column for each output, and not a row
    weight: int  # which argument holds its matrices
    data: int  # and which the activation
    axis: int  # the activation's axis that is summed over, from the end


class StackViews:
    """Follows some of a stack's matrices, picked out or transposed, into a product."""

    def __init__(self) -> None:
        self._views: list[tuple[Tensor, str, bool]] = []

    def add(self, view: Tensor, stack: str, flipped: bool = False) -> None:
        self._views.append((view, stack, flipped))

    def _find(self, value: Any) -> tuple[str, bool] | None:
        for view, stack, flipped in reversed(self._views):
            if view is value:
                return stack, flipped
        return None

    def follow(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        if not args or (found := self._find(args[0])) is None:
            return
        name = _name(func)
        if name in _KEEPING or (name in _PICKING and _picks_matrices(name, args, kwargs)):
            for view in result if isinstance(result, tuple) else (result,):
                self.add(view, *found)
        elif name in _FLIPPING and _flips_matrices(name, [*args, *kwargs.values()]):
            self.add(result, found[0], not found[1])

    def product(self, func: Any, args: Any) -> StackProduct | None:
        for weight, weight_axis, data, axis in _roles(_name(func), args) if self._views else ():
            if (found := self._find(args[weight])) and self._find(args[data]) is None:
                axis = max(axis, -args[data].dim())
                return StackProduct(found[0], (weight_axis == -2) != found[1], weight, data, axis)
        return None


def _name(func: Any) -> str:
    name = getattr(func, "__name__", "")
    return _GETTERS.get(func, name) if name == "__get__" else name


def _picks_matrices(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if args[0].dim() != 3:
        return False
    if name != "__getitem__":
        return (args[1] if len(args) > 1 else kwargs.get("dim", 0)) == 0
    index = args[1]
    return isinstance(index, int | slice) or (isinstance(index, Tensor) and index.dim() < 2)


def _flips_matrices(name: str, args: Any) -> bool:
    rank = args[0].dim()
    if name == "transpose":
        return {axis % rank for axis in args[1:]} == {rank - 2, rank - 1}
    return name == "mT" or rank == 2


def _roles(name: str, args: Any) -> list[tuple[int, int, int, int]]:
    """Each operand that could be the weight, and then the other, with their summed axes."""
    if name == "linear" and len(args) > 1:
        return [(1, -1, 0, -1)]
    if name in _LEFT and len(args) > _LEFT[name] + 1:
        left = _LEFT[name]
        return [(left + 1, -2, left, -1), (left, -1, left + 1, -2)]
    if name != "einsum" or len(args) != 3 or not isinstance(args[0], str) or "->" not in args[0]:
        return []
    operands, output = args[0].replace(" ", "").split("->")
    first, second = operands.split(",")
    return [
        (place, axis, 3 - place, other.index(own[axis]) - len(other))
        for place, own, other in ((1, first, second), (2, second, first))
        for axis in (-1, -2)
        if len(own) > 1 and own[axis] in other.rpartition(".")[2] and own[axis] not in output
    ]
