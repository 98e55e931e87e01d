"""Joining the paths through a model into one graph with If nodes. What they share is kept once."""

import hashlib
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from qatsync.exporters.onnx import editing
from qatsync.exporters.onnx.branches import Path

Known = dict[Any, ir.Node]  # the nodes that a graph can read, by what they compute


def merge(paths: Sequence[Path]) -> ir.Model:
    first = paths[0].model
    if len(paths) == 1:
        for _ in paths[0].choices:
            first.graph.outputs.pop()
        return first
    inputs = [_widest(each) for each in zip(*(p.model.graph.inputs for p in paths), strict=True)]
    opsets = {key: version for p in paths for key, version in p.model.opset_imports.items()}
    graph = ir.Graph(inputs, [], nodes=[], opset_imports=opsets, name="main")
    constants: dict[Any, ir.Value] = {}
    _fill(graph, [_Donor(path, graph, constants) for path in paths], 0, {})
    return ir.Model(graph, ir_version=first.ir_version)


def _widest(inputs: Sequence[ir.Value]) -> ir.Value:
    """An axis can vary only if every path allows it."""
    sizes = zip(*(value.shape or () for value in inputs), strict=True)
    shape = [next((size for size in each if isinstance(size, int)), each[0]) for each in sizes]
    return ir.Value(name=inputs[0].name, type=inputs[0].type, shape=ir.Shape(shape))


class _Donor:
    """A path whose nodes are moved out of its own graph as they are needed."""

    def __init__(self, path: Path, main: ir.Graph, constants: dict[Any, ir.Value]) -> None:
        self.graph, self.choices = path.model.graph, path.choices
        # Readers, since these follow a value when it is replaced.
        ends = [ir.node("Identity", [value]) for value in self.graph.outputs]
        split = len(ends) - len(path.choices)
        self.outputs, self.conditions = ends[:split], ends[split:]
        self.graph.outputs.clear()
        for own, shared in zip(self.graph.inputs, main.inputs, strict=True):
            own.replace_all_uses_with(shared)
        made = [node.outputs[0] for node in self.graph if node.op_type == "Constant"]
        for value in [*self.graph.initializers.values(), *made]:
            value.replace_all_uses_with(_shared_constant(value, main, constants))

    def give(self, ends: Sequence[ir.Node], graph: ir.Graph, known: Known) -> list[Any]:
        needed, waiting = set(), list(ends)
        while waiting:
            earlier = [node for node in _predecessors(waiting.pop()) if node not in needed]
            needed.update(earlier)
            waiting += earlier
        for node in [node for node in self.graph if node in needed]:
            self.graph.remove(node)
            twin = known.setdefault(_key(node), node)
            if twin is node:
                graph.append(node)
                continue
            for own, shared in zip(node.outputs, twin.outputs, strict=True):
                own.replace_all_uses_with(shared)
            _detach(node)
        values = [end.inputs[0] for end in ends]
        for end in ends:
            _detach(end)
        return values


def _fill(graph: ir.Graph, donors: list[_Donor], depth: int, known: Known) -> None:
    if len(donors) == 1:
        for value in donors[0].give(donors[0].outputs, graph, known):
            output = ir.Value(type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[output]))
            graph.outputs.append(output)
        return
    while len({donor.choices[depth] for donor in donors}) == 1:
        depth += 1
    condition = donors[0].give([donors[0].conditions[depth]], graph, known)
    sides = {}
    for name, choice in (("then_branch", True), ("else_branch", False)):
        sides[name] = ir.Graph([], [], nodes=[], name=name)
        taking = [donor for donor in donors if donor.choices[depth] == choice]
        _fill(sides[name], taking, depth + 1, dict(known))
    outputs = [_either(a, b) for a, b in zip(*(s.outputs for s in sides.values()), strict=True)]
    graph.append(ir.node("If", condition, dict(sides), outputs=outputs))
    graph.outputs.extend(outputs)


def _either(a: ir.Value, b: ir.Value) -> ir.Value:
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return ir.Value(type=a.type)
    sizes = [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]
    return ir.Value(type=a.type, shape=ir.Shape(sizes))


def _shared_constant(value: ir.Value, main: ir.Graph, constants: dict[Any, ir.Value]) -> ir.Value:
    tensor = ir.convenience.get_const_tensor(value)
    assert tensor is not None
    key = tensor.dtype, tensor.shape.dims, hashlib.sha256(tensor.tobytes()).digest()
    if key not in constants:
        name = f"{value.name}#{len(constants)}"
        constants[key] = editing.initializer(main, name, tensor.numpy(), tensor.dtype)
    return constants[key]


def _predecessors(node: ir.Node) -> list[ir.Node]:
    inner = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    readers = [node, *(each for graph in inner for each in graph.all_nodes())]
    return [earlier for reader in readers for earlier in reader.predecessors()]


def _key(node: ir.Node) -> Any:
    values = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type.startswith("Random") or any(isinstance(v, ir.Graph) for v in values.values()):
        return node
    plain = {k: v.tobytes() if isinstance(v, ir.TensorProtocol) else v for k, v in values.items()}
    return node.op_identifier(), tuple(node.inputs), len(node.outputs), repr(sorted(plain.items()))


def _detach(node: ir.Node) -> None:
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)
