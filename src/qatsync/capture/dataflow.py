"""Following tensors through one run of the model, to learn which op feeds which."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatsync import ops
from qatsync._torch_private import base_of, in_functorch_transform, tensor_version
from qatsync._trees import tensors_in
from qatsync.capture.first_and_last import FirstAndLast, Origin
from qatsync.capture.graph import Graph, Key, Node, Source, Use
from qatsync.capture.preserve import own_tensors
from qatsync.formats.reference import extremes
from qatsync.ops import Op, Span, macs, recurrent
from qatsync.planning.plan import Layer

Names = frozenset[str]


@dataclass
class _Value:
    """What a tensor holds. Ops that only move values pass it on, and writing makes a new one."""

    origin: Origin
    producer: Key | None = None
    first_use: Use | None = None
    # For what does not depend on the model's input: the parameters that it is made from.
    constant_of: Names | None = None
    layer_input: tuple[Tensor, int] | None = field(default=None, repr=False)


class DataFlow:
    """A tensor of unknown origin counts as data, so that it is never taken for a weight."""

    def __init__(self, model: nn.Module, inputs: list[Tensor]) -> None:
        self.graph, self.ends = Graph(), FirstAndLast()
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
            self._hold(tensor, _Value(self.ends.unknown()))
        value, version = self._held[tensor]
        if version != tensor_version(tensor):  # written through a view
            self._escape(value)
            last, written = self._written.get(base_of(tensor), (None, None))
            seen = last == tensor_version(tensor)
            origin = self.ends.mixed([value.origin, written]) if seen else self.ends.unknown()
            value = _Value(origin, constant_of=value.constant_of or None)
            self._hold(tensor, value)
        return value

    def _escape(self, value: _Value) -> None:
        if value.producer is not None:
            self.graph.nodes[value.producer].escapes = True

    def kept(self, tensors: list[Tensor]) -> None:
        """Note that something other than an op of the table will read these."""
        for tensor in tensors:
            self._escape(self._value(tensor))

    def run_other(
        self, module: str, func: Any, args: Any, kwargs: dict[str, Any], in_hook: bool
    ) -> Any:
        """Run an op that takes no number. Hooks come and go, so merely looking moves no site."""
        inputs = tensors_in((args, kwargs))
        values = [self._value(tensor) for tensor in inputs]
        versions = [tensor_version(tensor) for tensor in inputs]
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "an op")
        outputs = inputs[:1] if name == "__setitem__" else tensors_in(result)
        if not outputs or (
            inputs and result is inputs[0] and tensor_version(result) == versions[0]
        ):
            return result
        if inputs and (ops.can_fold_batch(func) or inputs[0] in self._reshaped):
            self._reshaped[outputs[0]] = True
        if inputs and ops.only_moves_values(func, kwargs):
            source = values[0]
            if source.producer is not None and not in_hook:
                self.graph.nodes[source.producer].moved = True
            for tensor in outputs:
                # Parts of a tensor, such as queries and values, may differ widely in size.
                part = _Value(source.origin, source.producer, constant_of=source.constant_of)
                self._hold(tensor, part if ops.takes_a_part(func) else source)
            return result
        for value in () if in_hook else values:
            self._escape(value)
        constant_of = _constant_of(values)
        count = 0 if constant_of is not None else macs.of_other(func, args, kwargs, result)
        self._note_readers(name, values, is_product=count > 0)
        if count:
            self._note_product(f"{module}:{name}", count, macs.why_float(name, _has_weight(values)))
        origin = self.ends.mixed(value.origin for value in ops.with_values_read(func, values))
        for tensor in outputs:
            self._made(tensor, _Value(origin, constant_of=constant_of))
        return result

    def _note_readers(self, name: str, values: list[_Value], is_product: bool = False) -> None:
        """A parameter that meets data here stays in float, unless a layer takes it as well."""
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
        inputs = ops.activations(op, args)
        values = [self._value(tensor) for tensor in inputs]
        node = self.graph.nodes[key] = Node(op, [])
        for position, (tensor, value) in enumerate(zip(inputs, values, strict=True)):
            value.first_use = value.first_use or Use(key, position)
            node.inputs.append({Source(value.producer, value.first_use)})
            node.widen(_span(position, tensor))
            if value.producer is not None:
                self.graph.nodes[value.producer].users.add(Use(key, position))
        node.plain = _is_plain(op, args, values[0])
        if op.role == "norm" and args[5]:
            node.per_sample = inputs[0].shape[0] == 1 and inputs[0] in self._reshaped
        others = tensors_in((ops.with_activations(op, args, [None] * len(inputs)), kwargs))
        self.kept(others)
        operands = [*values, *map(self._value, others)]
        self._note_readers(op.kind, operands)
        result = func(*args, **kwargs)
        if op.role in ("weighted", "recurrent"):
            self._note_weights(node, args, values[0], result)
        origin = self.ends.mixed(value.origin for value in operands)
        if node.weight_shape is not None:
            origin = self.ends.through_layer(key, origin)
        made = _Value(origin, key, constant_of=_constant_of(operands))
        can_fold = op.role == "weighted" and op.bias is not None and op.axis == 0
        if can_fold and result.dim() == args[op.weight].dim():
            made.layer_input = inputs[0], tensor_version(inputs[0])
            node.holds_bias = True
        if isinstance(result, Tensor):
            node.widen(_span(None, result))
        for tensor in tensors_in(result):
            self._made(tensor, made if tensor is result else _Value(origin))
        return result

    def _note_weights(self, node: Node, args: list[Any], data: _Value, result: Any) -> None:
        op = node.op
        weights = recurrent.matrices(args) if op.role == "recurrent" else [args[op.weight]]
        made_of = [self._value(weight).constant_of for weight in weights]
        node.why_float = macs.why_no_layer(op, data.constant_of, made_of, weights[0])
        if node.why_float != macs.BOTH_CONSTANTS:
            node.macs = macs.of_layer(op, args, weights, result)
        if not node.why_float:
            node.weight_shape = tuple(weights[0].shape)
            self.graph.readers.update({name: "" for names in made_of for name in names or ()})


def _has_weight(values: list[_Value]) -> bool:
    return any(value.constant_of for value in values)


def _constant_of(values: list[_Value]) -> Names | None:
    names = [value.constant_of for value in values]
    return None if None in names else frozenset().union(*(each or () for each in names))


def _span(slot: int | None, tensor: Tensor) -> dict[int | None, Span]:
    if not ops.is_dense_float(tensor) or in_functorch_transform():
        return {}
    negated_low, high = extremes(tensor).tolist()
    return {slot: (-negated_low, high)} if math.isfinite(high) else {}


def _is_plain(op: Op, args: list[Any], source: _Value) -> bool:
    if op.role == "clamp":
        low, high = ops.clamp_of(op, args)
        return low <= 0 <= high
    if op.role == "norm":
        # The layer will run when its batch norm does, so its input has to last until then.
        kept = source.layer_input
        return args[1] is not None and kept is not None and tensor_version(kept[0]) == kept[1]
    return True
