"""What planning decided. All of it is immutable, and shared between copies of a model."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeVar
from uuid import uuid4

from qatsync.capture.graph import Graph, Key, Layer, Port
from qatsync.formats.recipe import Recipe
from qatsync.ops.sites import ActivationSite, OpPlan, Span, Stretch, WeightSite
from qatsync.targets.base import Target

T = TypeVar("T")


class Shared:
    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@dataclass(frozen=True)
class Series(Generic[T]):
    """The plans of one forward's successive calls, of one kind of op or of one child."""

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
    problem: str = ""  # the warning to give, if prepare did not foresee this call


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

    @property
    def entry_points(self) -> tuple[str, ...]:
        """The methods through which a call can reach its ops."""
        return ("forward", *{**self.scope.eval.entries, **self.scope.train.entries})


class Anchor(NamedTuple):
    """The tensor that a site quantizes. ``inner`` names one that its op makes of that port's."""

    port: Port
    inner: str = ""


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Shared):
    graph: Graph  # kept, so that another recipe can be planned without running the model
    recipe: Recipe
    target: Target
    ops: dict[Key, OpPlan]
    modules: dict[str, ModulePlan]
    sites: tuple[ActivationSite, ...]  # by row
    spans: tuple[Span, ...]  # by row: what the examples showed
    anchors: tuple[Anchor, ...]  # by row
    weights: tuple[WeightSite, ...]
    clips: tuple[Stretch, ...]
    pinned: tuple[Stretch, ...]
    factors: tuple[Stretch, ...]
    layers: tuple[Layer, ...]
    recipes: dict[str, Recipe | None]  # for each module with an op
    causes: dict[str, set[str]]  # for each site: the modules whose recipes put it there
    token: str = field(default_factory=lambda: uuid4().hex)  # tells plans apart in warnings
    # Also a frozen one that is spelled as arithmetic. No property, since torch.compile reads it.
    has_norms: bool = field(init=False, default=True)

    def __post_init__(self) -> None:
        found = any(key.kind == "batch_norm" or op.fold for key, op in self.ops.items())
        object.__setattr__(self, "has_norms", found)

    @cached_property
    def rounds_only_weights(self) -> bool:
        """Whether no op quantizes an activation, or folds a norm."""
        return all(op == OpPlan(op.name, weight=op.weight) for op in self.ops.values())

    @property
    def learns_scales(self) -> bool:
        return bool(self.clips) or any(site.format.learned for site in self.sites)
