"""Following tensors through one run of the model, to learn which op feeds which."""

import math
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatsync._torch_private import base_of, in_functorch_transform, tensor_version
from qatsync._trees import tensors_in
from qatsync.capture import macs
from qatsync.capture.derivations import Derivations
from qatsync.capture.first_and_last import FirstAndLast, Origin
from qatsync.capture.graph import (
    Graph,
    Key,
    Layer,
    Node,
    Path,
    Port,
    Source,
    Use,
    common_shape,
    module_of,
    op_name,
)
from qatsync.capture.preserve import own_tensors
from qatsync.capture.without_values import Hollow
from qatsync.formats.reference import extremes
from qatsync.ops import layers, movers
from qatsync.ops.base import MadeOf, Op, WeightedOp, is_dense_float
from qatsync.ops.elementwise import Arithmetic
from qatsync.ops.experts import EXPERTS, StackProduct
from qatsync.ops.norm import BatchNorm, is_per_channel
from qatsync.ops.sites import Span
from qatsync.ops.weight_sources import Stacked, WeightSource


@dataclass(eq=False)
class _Trail:
    """An entry of ``Graph.tensors`` in the making."""

    upstream: int = 0
    parents: frozenset["_Trail"] = frozenset()  # the nearest ones that have ports
    ports: set[Port] = field(default_factory=set)


@dataclass
class _Value:
    """A tensor's contents. A reshape keeps the same value; an in-place op makes a new one."""

    origin: Origin
    trail: _Trail = field(default_factory=_Trail)
    producer: Key | None = None
    first_use: Use | None = None
    constant_of: MadeOf = None
    layer_input: tuple[Tensor, int] | None = field(default=None, repr=False)
    is_picked: bool = False  # made of a constant's part that data chose, as in table[label]


class DataFlow:
    """A tensor of unknown origin counts as data, so that it is never taken for a weight."""

    def __init__(self, model: nn.Module, inputs: list[Tensor]) -> None:
        self.graph, self.ends = Graph(), FirstAndLast()
        self._derivations = Derivations(model)
        self._bits = {name: 1 << index for index, (name, _) in enumerate(model.named_modules())}
        self._modules_run = 0
        self._trails: dict[_Trail, None] = {}
        self._held = WeakIdKeyDictionary()
        self._reshaped = WeakIdKeyDictionary()  # since the last op of the table
        self._written = WeakIdKeyDictionary()  # by base: its version, and the origin of all writes
        self._first_readers: dict[str, str] = {}
        for tensor in inputs:
            self._hold(tensor, _Value(None))
        for tensor in own_tensors(model):
            self._hold(tensor, _Value(None, constant_of=frozenset()))
        for name, parameter in model.named_parameters():
            self._hold(parameter, _Value(None, constant_of=frozenset([name])))

    def _hold(self, tensor: Tensor, value: _Value) -> None:
        self._held[tensor] = value, tensor_version(tensor)

    def _made(self, tensor: Tensor, value: _Value) -> None:
        """Hold an op's result, which may be one of its inputs, and so a part of other tensors."""
        if tensor in self._held and self._held[tensor][1] != tensor_version(tensor):
            _, earlier = self._written.get(base_of(tensor), (None, None))
            origin = self.ends.mixed([earlier, value.origin])
            self._written[base_of(tensor)] = tensor_version(tensor), origin
        self._hold(tensor, value)

    def _value(self, tensor: Tensor) -> _Value:
        if tensor not in self._held:
            self._hold(tensor, _Value(self.ends.unknown(), _Trail(self._modules_run)))
        value, version = self._held[tensor]
        if version != tensor_version(tensor):  # written through a view
            self._escape(value)
            last, written = self._written.get(base_of(tensor), (None, None))
            seen = last == tensor_version(tensor)
            origin = self.ends.mixed([value.origin, written]) if seen else self.ends.unknown()
            value = _Value(origin, _Trail(self._modules_run), constant_of=value.constant_of or None)
            self._hold(tensor, value)
        return value

    def _escape(self, value: _Value) -> None:
        if value.producer is not None:
            self.graph.nodes[value.producer].escapes = True

    def kept(self, tensors: list[Tensor]) -> None:
        """Note that these tensors are read by something other than an op of the table."""
        for tensor in tensors:
            self._escape(self._value(tensor))

    def passed(self, path: Path, is_output: bool, tensors: list[Tensor]) -> None:
        """Note the tensors that go into or come out of a module's call."""
        bit = self._bits[module_of(path)] if is_output else 0
        self._modules_run |= bit
        for position, tensor in enumerate(tensors):
            value, version = self._held.get(tensor, (None, None))
            if version == tensor_version(tensor) and value.constant_of is None:
                value.trail.upstream |= bit
                self._note_port(value, Port(Key(path, "", 0), is_output, position))

    def _note_port(self, value: _Value, port: Port) -> None:
        value.trail.ports.add(port)
        self._trails[value.trail] = None

    def finish(self, outputs: list[Tensor]) -> None:
        self.kept(outputs)
        self.graph.ends = self.ends.found()
        ports = {trail: frozenset(trail.ports) for trail in self._trails}
        self.graph.tensors = {ports[trail]: trail.upstream for trail in ports}
        self.graph.parents = {ports[trail]: [ports[p] for p in trail.parents] for trail in ports}

    def run_other(
        self,
        module: str,
        func: Any,
        args: Any,
        kwargs: dict[str, Any],
        in_hook: bool,
        is_listed: bool = False,  # whether a node counts its products already
    ) -> Any:
        """Run an op outside the table. A hook that only reads a tensor must not move a site."""
        inputs = tensors_in((args, kwargs))
        values = [self._value(tensor) for tensor in inputs]
        versions = [tensor_version(tensor) for tensor in inputs]
        result = self._run(func, args, kwargs, values)
        name = getattr(func, "__name__", "an op")
        outputs = inputs[:1] if name == "__setitem__" else tensors_in(result)
        if not outputs or (
            inputs and result is inputs[0] and tensor_version(result) == versions[0]
        ):
            return result
        if inputs and (movers.can_fold_batch(func) or inputs[0] in self._reshaped):
            self._reshaped[outputs[0]] = True
        if inputs and movers.only_moves_values(func, kwargs):
            source = values[0]
            if source.producer is not None and not in_hook:
                self.graph.nodes[source.producer].moved = True
            for tensor in outputs:
                # Parts of a tensor, such as queries and values, may differ widely in size.
                part = _Value(
                    source.origin, _after([source]), source.producer, None, source.constant_of
                )
                part.is_picked = any(v.is_picked or v.constant_of is None for v in values)
                self._hold(tensor, part if movers.takes_a_part(func) else source)
            return result
        for value in () if in_hook else values:
            self._escape(value)
        constant_of = _constant_of(values)
        count = 0 if constant_of is not None else macs.of_other(func, args, kwargs, result)
        self._note_readers(name, values, is_product=count > 0)
        if count and not is_listed:
            self._note_product(f"{module}:{name}", count, macs.why_float(name, _has_weight(values)))
        origin = self.ends.mixed(value.origin for value in movers.with_values_read(func, values))
        for tensor in outputs:
            made = _Value(origin, _after(values), constant_of=constant_of)
            made.is_picked = any(value.is_picked for value in values)
            self._made(tensor, made)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[_Value]) -> Any:
        if _constant_of(operands) is None:
            return func(*args, **kwargs)
        return self._derivations.run(func, tuple(args), kwargs)

    def _note_readers(self, name: str, values: list[_Value], is_product: bool = False) -> None:
        """Note parameters that this op combines with activations, for the summary to list."""
        meets_data = _constant_of(values) is None
        for value in values:
            for parameter in value.constant_of or ():
                first = self._first_readers.setdefault(parameter, name)
                if meets_data:
                    self.graph.readers.setdefault(parameter, name if is_product else first)

    def _note_product(self, label: str, count: int, reason: str) -> None:
        before = self.graph.products.get(label, Layer(label, 0)).macs
        self.graph.products[label] = Layer(label, before + count, reason)

    def run_op(self, key: Key, op: Op, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Run an op of the table, and add it to the graph."""
        inputs = op.activations(args)
        values = [self._value(tensor) for tensor in inputs]
        node = self._add_node(key, op, args, values)
        others = tensors_in((op.with_activations(args, [None] * len(inputs)), kwargs))
        self.kept(others)
        operands = [*values, *map(self._value, others)]
        self._note_readers(op.kind, operands)
        result = self._run(func, args, kwargs, operands)
        origin, trail = self.ends.mixed(value.origin for value in operands), _after(operands)
        if isinstance(op, WeightedOp):
            self._note_weights(key, op, args, kwargs, result)
            trail.upstream |= self._bits[module_of(key.path)]
        if op.is_layer and node.weight_shape is not None:
            origin = self.ends.through_layer(key, origin)
        # An op without activations, such as an embedding, has no bearing on where their sites go.
        made = _Value(origin, trail, key if inputs else None, None, _constant_of(operands))
        made.is_picked = any(value.is_picked for value in operands)
        if isinstance(op, layers.Layer) and op.can_absorb_norm(args, result):
            made.layer_input, node.holds_bias = (inputs[0], tensor_version(inputs[0])), op.axis == 0
        elif op.kind == "mul" and node.can_fuse:
            made.layer_input = values[0].layer_input or values[1].layer_input
        if isinstance(result, Tensor):
            node.widen(_span(None, result))
            self._note_port(made, Port(key, True, 0))
        for tensor in tensors_in(result):
            self._made(tensor, made if tensor is result else _Value(origin, _after([made])))
        return result

    def is_data(self, tensor: Tensor) -> bool:
        return self._value(tensor).constant_of is None and not in_functorch_transform()

    def note_stack(
        self, key: Key, product: StackProduct, stack: Tensor, x: Tensor, result: Tensor
    ) -> None:
        """Add one product with a stack's matrices to that stack's node."""
        if key not in self.graph.nodes:
            name = f"{module_of(key.path)}.{product.stack}".lstrip(".")
            (count, rows, width), made_of = stack.shape, self._value(stack).constant_of
            rows, width = (width, rows) if product.transposed else (rows, width)
            node = Node(EXPERTS, [{Source(None, Use(key, 0))}], escapes=True)
            node.weight_shape = count * rows, width
            expression = Stacked(name, count, product.transposed)
            node.weights = [WeightSource(name, made_of or frozenset([name]), expression)]
            self.graph.nodes[key] = node
        self.graph.nodes[key].macs += result.numel() * x.shape[product.axis]
        self.graph.nodes[key].widen(_span(0, x))

    def _add_node(self, key: Key, op: Op, args: list[Any], values: list[_Value]) -> Node:
        node = self.graph.nodes[key] = Node(op, [], can_fuse=op.can_fuse(args))
        for position, (tensor, value) in enumerate(zip(op.activations(args), values, strict=True)):
            value.first_use = value.first_use or Use(key, position)
            node.inputs.append({Source(value.producer, value.first_use)})
            node.widen(_span(position, tensor))
            self._note_port(value, Port(key, False, position))
            if value.producer is not None:
                self.graph.nodes[value.producer].users.add(Use(key, position))
        if isinstance(op, BatchNorm):
            node.can_fuse &= _can_wait(values[0])
            if args[5]:
                node.per_sample = args[0].shape[0] == 1 and args[0] in self._reshaped
        elif isinstance(op, Arithmetic) and not op.in_place:
            node.can_fuse = any(
                _can_wait(values[own])
                and values[other].constant_of is not None
                and not values[other].is_picked
                and is_per_channel(args[other], args[own].shape[1], args[own].dim())
                for own, other in ((0, 1), (1, 0))
            )
        return node

    def _note_weights(
        self, key: Key, op: WeightedOp, args: list[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        node, weights = self.graph.nodes[key], op.weights(args)
        made_of = [self._value(weight).constant_of for weight in weights]
        data = _constant_of([self._value(tensor) for tensor in op.activations(args)])
        if in_functorch_transform():
            node.why_float = "it runs inside a torch.func transform"
        else:
            node.why_float = op.why_float(args, kwargs, data, made_of)
        if node.why_float != layers.BOTH_CONSTANTS:
            node.macs = op.macs(args, result)
        if node.why_float and (op.is_layer or not all(made_of)):
            return
        node.weight_shape = None if node.why_float else common_shape(weights)
        if isinstance(op, layers.Conv):
            node.input_shape = tuple(args[0].shape)
        for weight, names in zip(weights, made_of, strict=True):
            assert names is not None
            source = self._derivations.source(weight, names, module_of(key.path), op_name(key))
            node.weights.append(source)
            for name in names:
                self.graph.readers[name] = (
                    "" if op.is_layer else self.graph.readers.get(name, op.kind)
                )


def _can_wait(value: _Value) -> bool:
    """A layer will run when its batch norm does, so its input has to last until then."""
    kept = value.layer_input
    return kept is not None and tensor_version(kept[0]) == kept[1]


def _after(values: list[_Value]) -> _Trail:
    trails = [value.trail for value in values]
    parents = frozenset().union(*([trail] if trail.ports else trail.parents for trail in trails))
    return _Trail(reduce(or_, (trail.upstream for trail in trails), 0), parents)


def _has_weight(values: list[_Value]) -> bool:
    return any(value.constant_of for value in values)


def _constant_of(values: list[_Value]) -> MadeOf:
    names = [value.constant_of for value in values]
    return None if None in names else frozenset().union(*(each or () for each in names))


def _span(slot: int | None, tensor: Tensor) -> dict[int | None, Span]:
    if (
        not is_dense_float(tensor)
        or tensor.is_meta
        or type(tensor) is Hollow
        or in_functorch_transform()
    ):
        return {}
    negated_low, high = extremes(tensor).tolist()
    return {slot: (-negated_low, high)} if math.isfinite(high) else {}
