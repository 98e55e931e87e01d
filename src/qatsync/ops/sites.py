"""What a plan says about one op. All of it is immutable."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from qatsync.formats.scaled import ActivationFormat, WeightFormat
from qatsync.ops.weight_sources import WeightSource

Span = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class ActivationSite:
    """One activation quantizer. ``row`` is its place in the model's tables of ranges.

    A site with a dynamic format has no row, and is not among the plan's sites.
    """

    name: str
    row: int
    format: ActivationFormat
    limits: Span = UNBOUNDED


class Stretch(NamedTuple):
    """A named part of a flat table."""

    name: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class WeightSite:
    """One weight quantizer, which all calls of a module share."""

    name: str
    format: WeightFormat
    shape: tuple[int, ...]
    # Mostly one. A recurrent op has several weights, and branches may each bring their own.
    sources: tuple[WeightSource, ...] = field(compare=False, repr=False)
    axis: int = 0  # of the output channels
    clips: Stretch | None = None  # its learned ratios, in the model's table of clips
    pinned: Stretch | None = None  # its scales, in the model's table of pinned scales
    # In the model's table of factors: a power of two for each input feature. The input is
    # multiplied and the weight divided by it before either is rounded, which evens out outliers.
    factors: Stretch | None = None


@dataclass(frozen=True)
class Fold:
    """Where the batch norm after a layer is: ``up`` callers out, then down ``path``."""

    up: int
    path: tuple[str, ...]
    any_spelling: bool = False  # whether it may be any module, and ``x * factor + shift`` too
    clamp: str | None = None  # the module beside the norm that alone reads it, and quantizes


@dataclass(frozen=True)
class IntegerBias:
    """A bias that ships in steps of the input's scale times the weight's, divided by ``gain``."""

    input: ActivationSite
    gain: int


@dataclass(frozen=True)
class OpPlan:
    name: str
    # The output site of the op before, if its range ends where this op becomes constant. It acts
    # here, so that a hook or another branch that reads the same tensor does not find it clipped.
    incoming: ActivationSite | None = None
    inputs: tuple[ActivationSite | None, ...] = ()
    inner: tuple[ActivationSite, ...] = ()  # such as the sigmoid inside a SiLU
    output: ActivationSite | None = None
    weight: WeightSite | None = None
    fold: Fold | None = None
    bias: IntegerBias | None = None
    rounded_before: bool = False  # a layer whose input an earlier op's site has quantized
    # For a batch norm that takes statistics in eval mode too: whether they are each sample's own.
    per_sample: bool | None = None

    @property
    def does_work(self) -> bool:
        return self != OpPlan(self.name)
