"""What runs of the model showed, as plain data that merges over examples and workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from qatsync.ops.base import Op
from qatsync.ops.sites import Span
from qatsync.ops.weight_sources import WeightSource

# One call of a module: for each caller from the root down, the child's name and which call of it.
Path = tuple[tuple[str, int], ...]


def module_of(path: Path) -> str:
    return path[-1][0] if path else ""


class Key(NamedTuple):
    """The ``number``-th op of its kind in one call of a module."""

    path: Path
    kind: str
    number: int


class Use(NamedTuple):
    key: Key
    position: int


class Source(NamedTuple):
    """Where an op's input comes from, looking back through ops that only move values."""

    producer: Key | None  # None for an op outside the table
    first_use: Use  # the same for all ops that take this value


class Port(NamedTuple):
    """An input or output of an op, or of a module's call, whose key has no kind."""

    key: Key
    is_output: bool
    position: int


class ModuleInfo(NamedTuple):
    kind: str  # the class that defines its forward, so sharding or parametrizing changes nothing
    has_state: bool


@dataclass(frozen=True)
class Layer:
    """An op that multiplies and accumulates, and why it stays in float if it does."""

    name: str
    macs: int
    reason: str | None = None
    number: str = ""  # of a quantized one's weights, such as "int4"
    float_input: bool = False


@dataclass
class Node:
    op: Op
    inputs: list[set[Source]]
    users: set[Use] = field(default_factory=set)
    escapes: bool = False  # the output is also returned, or read by an op outside the table
    escapes_in_training: bool = False
    moved: bool = False  # the output is also reshaped, pooled or the like
    weight_shape: tuple[int, ...] | None = None  # None if the op has no learned weight
    weights: list[WeightSource] = field(default_factory=list)
    why_float: str = ""  # why it has none, for a product
    macs: int = 0
    input_shape: tuple[int, ...] = ()  # of a convolution, in the run that gave ``macs``
    can_fuse: bool = False  # (half of) a norm that can be folded, or a clamp whose range holds 0
    stack: Key | None = None  # for a product with a stack's matrices: that stack's own node
    holds_bias: bool = False  # a layer whose exported op takes the bias itself
    per_sample: bool | None = None  # see OpPlan
    # The extremes of each input, and under None of the output. Empty if the run had no values.
    spans: dict[int | None, Span] = field(default_factory=dict)

    @property
    def outputs(self) -> int:
        """How many values a convolution made, in the run that gave ``macs``."""
        assert self.weight_shape is not None
        return self.macs // math.prod(self.weight_shape[1:])

    def widen(self, spans: dict[int | None, Span]) -> None:
        for slot, (low, high) in spans.items():
            known = self.spans.get(slot, (low, high))
            self.spans[slot] = min(low, known[0]), max(high, known[1])

    def merge(self, other: "Node") -> None:
        self.inputs += [set() for _ in other.inputs[len(self.inputs) :]]
        for sources, more in zip(self.inputs, other.inputs, strict=False):
            sources |= more
        self.users |= other.users
        self.escapes |= other.escapes
        self.escapes_in_training |= other.escapes_in_training
        self.moved |= other.moved
        self.can_fuse &= other.can_fuse
        self.weights += [source for source in other.weights if source not in self.weights]
        self.holds_bias &= other.holds_bias
        self.per_sample = self.per_sample and other.per_sample
        if self.weight_shape is None or other.weight_shape is None:
            self.weight_shape, self.why_float = None, self.why_float or other.why_float
        else:  # branches may bring different weights, and groups have to divide them all
            self.weight_shape = tuple(map(math.gcd, self.weight_shape, other.weight_shape))
        self.widen(other.spans)


@dataclass
class Numbering:
    """Maps one forward's calls of an op or a child to their numbers in eval mode."""

    numbers: list[int | None]  # None for what runs only in training
    lengths: set[int]
    loop: int

    def merge(self, other: "Numbering") -> None:
        if len(other.numbers) > len(self.numbers):
            self.numbers += other.numbers[len(self.numbers) :]
            self.loop = other.loop
        self.lengths |= other.lengths


@dataclass
class Calls:
    """One call of a module, in one mode. Children are labelled ``name()``, ops by their kind."""

    numberings: dict[str, Numbering] = field(default_factory=dict)
    entries: dict[str, dict[str, int]] = field(default_factory=dict)

    def merge(self, other: "Calls") -> None:
        for label, numbering in other.numberings.items():
            self.numberings.setdefault(label, numbering).merge(numbering)
        self.entries = other.entries | self.entries


@dataclass
class Graph:
    nodes: dict[Key, Node] = field(default_factory=dict)
    eval_calls: dict[Path, Calls] = field(default_factory=dict)
    train_calls: dict[Path, Calls] = field(default_factory=dict)
    train_modules: set[str] = field(default_factory=set)
    checkpointing: set[Path] = field(default_factory=set)  # calls that open a checkpoint
    ends: set[Key] = field(default_factory=set)  # the first and last layers of each run
    products: dict[str, Layer] = field(default_factory=dict)  # by ops outside the table
    readers: dict[str, str] = field(default_factory=dict)  # parameter name: its op, "" if in table
    modules: dict[str, ModuleInfo] = field(default_factory=dict)  # in the model's order
    matrices: list[str] = field(default_factory=list)  # the parameters with two axes or more
    # The ports that each tensor passes, and a bit for each of ``modules`` that it depends on.
    tensors: dict[frozenset[Port], int] = field(default_factory=dict)
    # For each of ``tensors``, those that it was computed from. Parents come before children.
    parents: dict[frozenset[Port], list[frozenset[Port]]] = field(default_factory=dict)

    def merge(self, other: "Graph") -> None:
        for key, node in other.nodes.items():
            if key in self.nodes:
                self.nodes[key].merge(node)
            else:
                self.nodes[key] = node
        for own, more in (self.eval_calls, other.eval_calls), (self.train_calls, other.train_calls):
            for path, calls in more.items():
                own.setdefault(path, calls).merge(calls)
        self.train_modules |= other.train_modules
        self.checkpointing |= other.checkpointing
        self.ends |= other.ends
        self.products = other.products | self.products
        self.modules, self.matrices = other.modules, other.matrices
        self.tensors |= other.tensors
        self.parents |= other.parents
        for name, reader in other.readers.items():
            self.readers[name] = reader and self.readers.get(name, reader)


def numbered(name: str, number: int) -> str:
    return f"{name}#{number}" if number else name


def op_name(key: Key) -> str:
    """``module:kind``, with ``#n`` after the first of a kind. All calls of a module share it."""
    return f"{module_of(key.path)}:{numbered(key.kind, key.number)}"


def common_shape(weights: Sequence[Tensor]) -> tuple[int, ...]:
    """For ``Node.weight_shape``. An op's weights share a format, so groups must divide them all."""
    shape = tuple(weights[0].shape)
    if len(shape) != 2:
        return shape
    return shape[0], math.gcd(*(weight.shape[1] for weight in weights if weight.dim() == 2))
