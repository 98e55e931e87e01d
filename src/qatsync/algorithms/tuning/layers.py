"""The quantized layers of a plan, and which of the model's tensors may be changed for each."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qatsync._torch_private import BatchNorm
from qatsync.algorithms.tuning.edits import Edits
from qatsync.capture.graph import Key, module_of
from qatsync.distributed import shards
from qatsync.ops import adapters
from qatsync.ops import layers as ops
from qatsync.ops.embedding import Embedding
from qatsync.ops.experts import Experts
from qatsync.ops.sites import WeightSite
from qatsync.ops.weight_sources import Stored, attribute
from qatsync.planning.plan import Plan
from qatsync.runtime.state import Root


@dataclass(frozen=True)
class Slot:
    """Where a weight is kept: a parameter, or a view of one, such as its transpose."""

    key: str
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None = None  # shape, strides and offset
    is_whole: bool = True  # False if forward adds something to it, as an adapter
    is_tied: bool = False  # to an embedding, which reads it unrounded

    def within(self, parameter: Tensor) -> Tensor:
        if self.view is None:
            return parameter
        shape, strides, offset = self.view
        return parameter.as_strided(shape, strides, parameter.storage_offset() + offset)

    def write(self, edits: Edits, values: Tensor) -> None:
        if self.view is not None:
            self.within(parameter := edits.read(self.key).clone()).copy_(values)
            values = parameter
        edits.write(self.key, values)


@dataclass(frozen=True)
class Bias:
    """A vector that shifts a layer's outputs, and no others."""

    key: str
    is_mean: bool  # the running mean of the layer's batch norm, which is subtracted

    def shift(self, edits: Edits, by: Tensor) -> None:
        """A live batch norm centres by itself, so its mean can take a shift and its bias cannot."""
        values = edits.read(self.key)
        edits.write(self.key, values + (-by if self.is_mean else by).to(values.device))


@dataclass(frozen=True)
class Layer:
    """A weight site that multiplies an input, with all of its calls."""

    site: WeightSite
    keys: tuple[Key, ...]
    op: ops.Layer
    slot: Slot | None  # None if the weight is computed, or is shared with another layer
    bias: Bias | None

    @property
    def name(self) -> str:
        return self.site.name


def layers_of(root: Root) -> dict[str, Layer]:
    """In the order of their use. One whose weight has another site too must stay equal to that."""
    plan, calls = root._qatsync.plan, defaultdict(list)
    for key, op in plan.ops.items():
        if op.weight is not None:
            calls[op.weight].append(key)
    owners, readers = names_per_parameter(root), _readers(plan)
    sources = Counter(_identity(root, each.expression) for site in calls for each in site.sources)
    found = {}
    for site, keys in calls.items():
        layer = plan.graph.nodes[keys[0]].op
        if not isinstance(layer, ops.Layer) or isinstance(layer, Experts):
            continue
        if len(site.sources) != 1 or 0 in site.shape:
            continue
        expression = site.sources[0].expression
        if expression is None or sources[_identity(root, expression)] > 1:
            continue
        slot = _slot(root, site)
        if slot and not _is_its_own(root, slot, owners, readers):
            slot = _as_tied(root, slot)
        found[site.name] = Layer(site, tuple(keys), layer, slot, _bias(root, site, keys))
    used = Counter(layer.bias for layer in found.values())
    return {
        name: layer if used[layer.bias] == 1 else replace(layer, bias=None)
        for name, layer in found.items()
    }


def names_per_parameter(root: Root) -> Counter[int]:
    """By the parameter's ``id``. One with several names cannot be changed for just one of them."""
    return Counter(id(p) for _, p in root.named_parameters(remove_duplicate=False))


def _identity(root: Root, expression: object) -> object:
    return id(attribute(root, expression.key)) if isinstance(expression, Stored) else expression


def _readers(plan: Plan) -> Counter[str]:
    """For each parameter: how many of its elements are weights, in float too, each time over."""
    weights = {
        (module_of(key.path), key.kind, source): node.weight_shape
        for key, node in plan.graph.nodes.items()
        for source in node.weights
    }
    counts: Counter[str] = Counter()
    for (_, _, source), shape in weights.items():
        counts.update(dict.fromkeys(source.parameters, torch.Size(shape or ()).numel()))
    return counts


def _is_its_own(root: Root, slot: Slot, owners: Counter[int], readers: Counter[str]) -> bool:
    parameter = attribute(root, slot.key)
    return owners[id(parameter)] == 1 and readers[slot.key] <= parameter.numel()


def _as_tied(root: Root, slot: Slot) -> Slot | None:
    """If one layer and embedding tables are all that read the weight."""
    parameter = attribute(root, slot.key)
    readers = [
        node.op
        for node in root._qatsync.plan.graph.nodes.values()
        if any(attribute(root, k) is parameter for each in node.weights for k in each.parameters)
    ]
    tables = sum(isinstance(op, Embedding) for op in readers)
    is_tied = slot.is_whole and tables and len(readers) == tables + 1
    return replace(slot, is_tied=True) if is_tied else None


def _slot(root: Root, site: WeightSite) -> Slot | None:
    (source,) = site.sources
    if len(source.parameters) != 1:
        return None
    (key,) = source.parameters
    if isinstance(source.expression, Stored):
        owner = attribute(root, source.expression.key.rpartition(".")[0])
        return Slot(source.expression.key, None, is_whole=not adapters.is_adapter(owner))
    parameter = attribute(root, key)
    if shards.is_sharded(parameter) or not parameter.is_contiguous():
        return None
    weight = source.read(root)
    if weight.untyped_storage().data_ptr() != parameter.untyped_storage().data_ptr():
        return None
    offset = int(weight.storage_offset() - parameter.storage_offset())
    return Slot(key, (tuple(weight.shape), weight.stride(), offset))


def _bias(root: Root, site: WeightSite, keys: list[Key]) -> Bias | None:
    """A parameter is only guessed by its name here, and has to be seen in a call."""
    plan = root._qatsync.plan
    if all(plan.ops[key].fold for key in keys):
        norms = {module_of(use.key.path) for key in keys for use in plan.graph.nodes[key].users}
        calls = sum(k.kind == "batch_norm" and module_of(k.path) in norms for k in plan.graph.nodes)
        name = min(norms)
        if len(norms) == 1 and calls == len(keys) and isinstance(attribute(root, name), BatchNorm):
            return Bias(f"{name}.running_mean", is_mean=True)
    name = site.sources[0].name
    if not name.endswith("weight"):
        return None
    path, _, leaf = (key := f"{name.removesuffix('weight')}bias").rpartition(".")
    bias = getattr(attribute(root, path), leaf, None)
    return Bias(key, is_mean=False) if isinstance(bias, torch.nn.Parameter) else None
