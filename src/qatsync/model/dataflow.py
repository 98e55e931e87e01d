"""Following tensors through one run of the model, to learn which op feeds which."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from qatsync._torch_private import tensor_version, tree_leaves
from qatsync.model import macs, ops, recurrent
from qatsync.model.graph import Graph, Key, Node, Source, Use
from qatsync.model.ops import Op, Span
from qatsync.model.plan import Layer
from qatsync.quant.reference import extremes


@dataclass
class _Value:
    """What a tensor holds. Ops that only move values pass it on, and writing makes a new one."""

    producer: Key | None = None
    first_use: Use | None = None
    # For what does not depend on the model's input: the parameters that it is made from.
    constant_of: frozenset[str] | None = None
    layer_input: tuple[Tensor, int] | None = field(default=None, repr=False)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class DataFlow:
    def __init__(self, model: nn.Module, inputs: Any) -> None:
        self.graph = Graph()
        self._held = WeakIdKeyDictionary()
        for name, parameter in model.named_parameters():
            self._hold(parameter, _Value(constant_of=frozenset([name])))
        for tensor in tensors_in(inputs):
            self._hold(tensor, _Value())

    def _hold(self, tensor: Tensor, value: _Value) -> None:
        self._held[tensor] = value, tensor_version(tensor)

    def _value(self, tensor: Tensor) -> _Value:
        if tensor not in self._held:
            self._hold(tensor, _Value(constant_of=frozenset()))
        value, version = self._held[tensor]
        if version != tensor_version(tensor):  # written through a view or an index
            self._escape(value)
            value = _Value(constant_of=value.constant_of or None)
            self._hold(tensor, value)
        return value

    def _escape(self, value: _Value) -> None:
        if value.producer is not None:
            self.graph.nodes[value.producer].escapes = True

    def returned(self, output: Any) -> None:
        for tensor in tensors_in(output):
            self._escape(self._value(tensor))

    def run_other(self, module: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op that takes no number."""
        inputs = tensors_in((args, kwargs))
        values = [self._value(tensor) for tensor in inputs]
        versions = [tensor_version(tensor) for tensor in inputs]
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "an op")
        if name == "__setitem__":
            self.returned(args[2:])
        outputs = tensors_in(result)
        if not outputs or (
            inputs and result is inputs[0] and tensor_version(result) == versions[0]
        ):
            return result
        if inputs and ops.only_moves_values(func, kwargs):
            made = values[0]
            if made.producer is not None:
                self.graph.nodes[made.producer].moved = True
        else:
            made = _Value(constant_of=_constant_of(values))
            for value in values:
                self._escape(value)
            if made.constant_of is None:
                self._note_float_op(module, name, values, macs.of_other(func, args, kwargs, result))
        for tensor in outputs:
            self._hold(tensor, made if made.producer or len(outputs) == 1 else _fresh(made))
        return result

    def _note_float_op(self, module: str, name: str, values: list[_Value], count: int) -> None:
        for value in values:
            for parameter in value.constant_of or ():
                self.graph.readers.setdefault(parameter, name)
        if count:
            label = f"{module}:{name}"
            before = self.graph.products.get(label, Layer(label, 0)).macs
            reason = macs.why_float(name, any(value.constant_of for value in values))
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
        others = [t for t in tensors_in((args, kwargs)) if not any(t is given for given in inputs)]
        self.returned(others)
        made = _Value(key, constant_of=_constant_of([*values, *map(self._value, others)]))
        result = func(*args, **kwargs)
        if op.role in ("weighted", "recurrent"):
            self._note_weights(node, args, result)
        if op.role == "weighted" and op.bias is not None and op.axis == 0:
            if result.dim() == args[op.weight].dim():
                made.layer_input = inputs[0], tensor_version(inputs[0])
        if isinstance(result, Tensor):
            node.widen(_span(None, result))
        for tensor in tensors_in(result):
            self._hold(tensor, made if tensor is result else _Value())
        return result

    def _note_weights(self, node: Node, args: list[Any], result: Any) -> None:
        op = node.op
        weights = recurrent.matrices(args) if op.role == "recurrent" else [args[op.weight]]
        node.macs = macs.of_layer(op, args, weights, result)
        made_of = [self._value(weight).constant_of for weight in weights]
        is_matrix = weights[0].dim() == 2 or (op.kind.startswith("conv") and weights[0].dim() > 2)
        if all(made_of) and is_matrix:
            node.weight_shape = tuple(weights[0].shape)
            self.graph.readers.update({name: "" for names in made_of for name in names or ()})


def _fresh(value: _Value) -> _Value:
    return _Value(constant_of=value.constant_of)


def _constant_of(values: list[_Value]) -> frozenset[str] | None:
    names = [value.constant_of for value in values]
    return None if None in names else frozenset().union(*(each or () for each in names))


def _span(slot: int | None, tensor: Tensor) -> dict[int | None, Span]:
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
