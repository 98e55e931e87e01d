"""Small tools for editing an ONNX graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.tensor_adapters import from_torch_dtype

from qatsync.formats.numbers import NumberFormat


def nodes(model: ir.Model, *op_types: str) -> Iterator[ir.Node]:
    """The nodes of these types, or all, in order and with those in branches."""
    found = ir.traversal.RecursiveGraphIterator(model.graph)
    return iter([node for node in found if not op_types or node.op_type in op_types])


def map_sizes(model: ir.Model, change: Callable[[str], int | str]) -> None:
    """Change each symbolic size, in the shapes of all values."""
    outputs = (output for node in nodes(model) for output in node.outputs)
    for value in (*model.graph.inputs, *outputs):
        if value.shape is not None and not value.shape.is_static():
            sizes = [size if isinstance(size, int) else size.value for size in value.shape]
            value.shape = ir.Shape([change(s) if isinstance(s, str) else s for s in sizes])


def constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def made_by(value: ir.Value | None, op_type: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type == op_type else None


def only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def operand(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


class Before:
    """Adds nodes in front of one, and names them after a site or layer, or else that node."""

    def __init__(self, node: ir.Node, name: str | None = None) -> None:
        assert node.graph is not None
        self.anchor, self.graph, self.name = node, node.graph, name or node.name

    def node(self, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=f"{self.name}/{op_type}")
        node.outputs[0].name = f"{self.name}/{op_type}:0"
        self.graph.insert_before(self.anchor, node)
        return node.outputs[0]

    def constant(self, label: str, array: Any, dtype: ir.DataType | None = None) -> ir.Value:
        return initializer(self.graph, f"{self.name}/{label}", array, dtype)


@contextmanager
def after(value: ir.Value, name: str) -> Iterator[tuple[Before, Callable[[ir.Value], None]]]:
    """Add nodes that read ``value``. Its readers get the one that is handed to the function."""
    node, anchor = value.producer(), ir.node("Identity", [None])
    assert node is not None
    assert node.graph is not None
    node.graph.insert_after(node, anchor)
    replace(value, anchor.outputs[0])
    yield Before(anchor, name), lambda result: replace(anchor.outputs[0], result)
    node.graph.remove(anchor, safe=True)


def initializer(graph: ir.Graph, stem: str, array: Any, dtype: ir.DataType | None) -> ir.Value:
    data = np.asarray(array, None if dtype is None else dtype.numpy(), order="C")
    name, count = stem, 0
    while name in graph.initializers:
        name, count = f"{stem}_{count}", count + 1
    tensor = ir.Tensor(data, dtype, name=name)
    value = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make everything that read ``old``, the graph's outputs included, read ``new``."""
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def data_type(number: NumberFormat) -> ir.DataType:
    """The type in which a file holds these codes."""
    return from_torch_dtype(number.dtype)
