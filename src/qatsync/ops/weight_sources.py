"""Where a weight comes from, so that it can be read without running the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from qatsync._torch_private import tree_leaves, tree_map
from qatsync.distributed import shards
from qatsync.ops import adapters


class StaleSource(ValueError):
    """The model no longer makes a weight as it did when it was captured."""


def attribute(model: nn.Module, path: str) -> Any:
    """By ``getattr``, which wrappers hand on to the module inside them."""
    try:
        return reduce(getattr, path.split("."), model) if path else model
    except AttributeError:
        raise StaleSource(f"{path} is gone") from None


@dataclass(frozen=True)
class Stored:
    """A parameter, buffer or tensor attribute of the model."""

    key: str
    is_parameter: bool

    def read(self, model: nn.Module, known: dict[int, Tensor]) -> Tensor:
        path, _, name = self.key.rpartition(".")
        owner = attribute(model, path)
        if adapters.is_adapter(owner) and adapters.ADOPTED in vars(owner):
            return self._read_merged(model, owner, known)
        with shards.reading(model, path) as whole:
            tensor = attribute(model, self.key)
            # Pruning leaves a plain tensor in the parameter's place, which only a forward renews.
            if not isinstance(tensor, Tensor) or (self.is_parameter and name in vars(owner)):
                raise StaleSource(f"{self.key} is no longer a parameter")
            return whole(tensor)

    def _read_merged(
        self, model: nn.Module, adapter: nn.Module, known: dict[int, Tensor]
    ) -> Tensor:
        path, _, name = self.key.rpartition(".")
        paths = {module: inside for inside, module in adapter.named_modules(prefix=path)}

        def read(module: nn.Module, key: str) -> Tensor:
            return Stored(f"{paths[module]}.{key}", self.is_parameter).read(model, known)

        low_ranks = adapters.low_ranks(adapters.chain(adapter), name, read)
        return adapters.merged(read(adapters.inner(adapter), name), low_ranks)


@dataclass(frozen=True)
class Computed:
    """The ``index``-th tensor that a torch function made of other such expressions."""

    function: Callable[..., Any] = field(compare=False, repr=False)
    args: tuple[Any, ...] = field(compare=False, repr=False)
    kwargs: dict[str, Any] = field(compare=False, repr=False)
    index: int
    in_place: bool
    digest: str  # of all of the above, so that comparing need not walk them

    def read(self, model: nn.Module, known: dict[int, Tensor]) -> Tensor:
        def value(part: Any) -> Any:
            if isinstance(part, torch.device):  # the model may have moved
                return next(model.parameters()).device
            return part.read(model, known) if isinstance(part, Stored | Computed) else part

        if id(self) not in known:
            args, kwargs = tree_map(value, (list(self.args), self.kwargs))
            if self.in_place:
                args[0] = args[0].clone()
            result = self.function(*args, **kwargs)
            made = args[:1] if self.in_place else tree_leaves(result)
            known[id(self)] = [each for each in made if isinstance(each, Tensor)][self.index]
        return known[id(self)]


@dataclass(frozen=True)
class Stacked:
    """A stack of matrices, as one matrix with a row for each output of each."""

    key: str
    count: int
    transposed: bool  # whether it is stored with a column for each output

    def read(self, model: nn.Module, known: dict[int, Tensor]) -> Tensor:
        return self.as_rows(Stored(self.key, True).read(model, known))

    def as_rows(self, stack: Tensor) -> Tensor:
        return (stack.mT if self.transposed else stack).flatten(0, 1)

    def as_stack(self, rows: Tensor, count: int) -> Tensor:
        """``count`` differs from the model's where workers share out the experts."""
        stack = rows.reshape(count, -1, rows.shape[-1])
        return stack.mT.contiguous() if self.transposed else stack


Expression = Stored | Computed | Stacked


def transposed_key(expression: Expression | None) -> str | None:
    """For ``weight.T``, by which Falcon's layers multiply: the key of that parameter."""
    if not isinstance(expression, Computed) or len(expression.args) != 1:
        return None
    (stored,), function = expression.args, expression.function
    is_getter = repr(function) in (repr(attrgetter("T")), repr(attrgetter("mT")))
    flips = is_getter or function in (Tensor.t, torch.t)
    return stored.key if flips and isinstance(stored, Stored) and stored.is_parameter else None


@dataclass(frozen=True)
class WeightSource:
    name: str  # its state-dict key, if it is a parameter
    parameters: frozenset[str]  # those that it is made of
    expression: Expression | None  # None if the ops that make it cannot be repeated
    # Attributes whose values the expression has built in, such as an adapter's scaling.
    settings: tuple[tuple[str, Any], ...] = ()

    def read(self, model: nn.Module) -> Tensor:
        """The weight, from the model's present parameters."""
        if self.expression is None:
            raise ValueError(
                f"{self.name} is computed by ops that cannot be repeated outside forward"
            )
        for path, value in self.settings:
            if attribute(model, path) != value:
                raise StaleSource(f"{path} has changed")
        with torch.no_grad():
            return self.expression.read(model, {}).detach()
