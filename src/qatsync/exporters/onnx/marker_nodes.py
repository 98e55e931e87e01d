"""The markers as ONNX nodes of a domain of our own, which lowering then replaces."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21

from qatsync.exporters.markers import Marks

DOMAIN = "qatsync"
ACTIVATION, WEIGHT = "Activation", "Weight"


def mark_at(node: ir.Node, marks: Marks) -> Any:
    return marks.items[node.attributes["index"].as_int()]


def _activation(x: Any, index: int) -> Any:
    return _marker(ACTIVATION, [x], index)[0]


def _weight(weight: Any, index: int) -> Any:
    return _marker(WEIGHT, [weight], index)[0]


def _folded(weight: Any, bias: Any, mean: Any, var: Any, gamma: Any, beta: Any, index: int) -> Any:
    return _marker(WEIGHT, [weight, bias, mean, var, gamma, beta], index, outputs=2)


def _marker(op_type: str, inputs: list[Any], index: int, outputs: int = 1) -> tuple[ir.Value, ...]:
    """A translation can add only ops that ONNX knows, so this adds one and then changes it."""
    first: Any = opset21.Identity(inputs[0])
    node: ir.Node = first.producer()
    node.domain, node.op_type, node.version = DOMAIN, op_type, 1
    node.attributes.add(ir.AttrInt64("index", index))
    node.resize_inputs(len(inputs))
    node.resize_outputs(outputs)
    for position, value in enumerate(inputs):
        node.replace_input_with(position, value)
    return tuple(node.outputs)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.qatsync.mark_activation.default: _activation,
    torch.ops.qatsync.mark_weight.default: _weight,
    torch.ops.qatsync.mark_folded.default: _folded,
}
