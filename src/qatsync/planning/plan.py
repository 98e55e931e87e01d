"""What ``prepare`` decided. All of it is immutable, and shared between copies of a model."""

from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar
from uuid import uuid4

from qatsync.formats.recipe import Recipe
from qatsync.formats.specs import ActivationFormat, WeightFormat
from qatsync.ops import UNBOUNDED, Span
from qatsync.targets import Target

T = TypeVar("T")


class Shared:
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@dataclass(frozen=True)
class ActivationSite:
    """One activation quantizer. ``row`` is its place in the model's tables of ranges.

    A site with a dynamic grid has no row, and is not among the plan's sites.
    """

    name: str
    row: int
    grid: ActivationFormat
    limits: Span = UNBOUNDED


@dataclass(frozen=True)
class Clips:
    """Where the ratios of one learned weight are in the model's table of clips."""

    name: str
    start: int
    stop: int


@dataclass(frozen=True)
class Fold:
    """Where the batch norm after a layer is: ``up`` callers out, then down ``path``."""

    up: int
    path: tuple[str, ...]


@dataclass(frozen=True)
class OpPlan:
    """What happens at one op."""

    name: str
    inputs: tuple[ActivationSite | None, ...] = ()
    output: ActivationSite | None = None
    gate: ActivationSite | None = None  # the sigmoid inside a SiLU
    weight: WeightFormat | None = None
    clips: Clips | None = None
    fold: Fold | None = None
    bias_site: ActivationSite | None = (
        None  # that of the input, if the layer's bias ships as integers
    )
    rounded_before: bool = False  # a layer whose input an earlier op's site has quantized
    # For a batch norm that takes statistics in eval mode too: whether they are each sample's own.
    per_sample: bool | None = None


@dataclass(frozen=True)
class Series(Generic[T]):
    """What the first, second, ... op of one kind, or call of one child, gets within a forward."""

    items: tuple[T | None, ...]
    lengths: frozenset[int]  # how many the examples made
    loop: int = 0  # how many of the last items repeat if there are more

    def at(self, index: int) -> T | None:
        extra = index - len(self.items)
        if extra < 0:
            return self.items[index]
        return self.items[extra % self.loop - self.loop] if self.loop else None


@dataclass(frozen=True)
class Table:
    """One call of one module, in one mode."""

    ops: dict[str, Series[OpPlan]] = field(default_factory=dict)
    children: dict[str, "Series[Scope]"] = field(default_factory=dict)
    # How far the counters have got when forward reaches a public method such as forward_features.
    entries: dict[str, dict[str, int]] = field(default_factory=dict)
    problem: str = ""  # if set, prepare did not foresee this call, and this is what follows


@dataclass(frozen=True)
class Scope:
    """One use of one module. A module that is called twice has two, with sites of their own."""

    eval: Table = field(default_factory=Table)
    train: Table = field(default_factory=Table)


@dataclass(frozen=True)
class ModulePlan(Shared):
    """A module's name, and the scope that it runs in when called from anywhere unforeseen."""

    name: str
    scope: Scope


@dataclass(frozen=True)
class Layer:
    """An op that multiplies and accumulates, and why it stays in float if it does."""

    name: str
    macs: int
    reason: str | None = None


@dataclass(frozen=True)
class Plan(Shared):
    recipe: Recipe
    target: Target
    sites: tuple[ActivationSite, ...]
    clips: tuple[Clips, ...]
    layers: tuple[Layer, ...]
    # For each module with an op: its recipe. For each site and weight: whose recipes put it there.
    recipes: dict[str, Recipe | None] = field(hash=False)
    causes: dict[str, set[str]] = field(hash=False)
    token: str = field(default_factory=lambda: uuid4().hex, compare=False)  # tells plans apart
