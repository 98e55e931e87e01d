"""Matching a file's layers to the plan: naming them, and finding their float weights."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import onnx_ir as ir
from torch import Tensor, nn

from qatsync.exporters.onnx import editing
from qatsync.exporters.onnx.marker_nodes import WEIGHT
from qatsync.runtime.state import roots

_LAYERS = ("Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "GRU", "LSTM", "MatMul", "RNN")


def float_weights(model: ir.Model) -> set[int]:
    """The addresses of the tensors that reach a layer with no marker. Folding would hide them."""
    return {address for _, found in _layers(model, stop_at=(WEIGHT, "Shape")) for address in found}


def name_layers(model: ir.Model, module: nn.Module) -> None:
    """Give each layer the name that ``summary`` has for it, also where it is left in float."""
    names: dict[int, list[str]] = defaultdict(list)
    for root in roots(module):
        plan, parameters = root._qatsync.plan, dict(root.named_parameters(remove_duplicate=False))
        for key, op in plan.ops.items():
            node = plan.graph.nodes[key]
            own = {name for source in node.weights for name in source.parameters}
            if node.op.is_layer and (known := own & parameters.keys()):
                names[parameters[min(known)].data_ptr()].append((op.weight or op).name)
    for layer, addresses in _layers(model, stop_at=("Shape",)):
        if layer.op_type != "Gather" and (found := addresses & names.keys()):
            waiting = names[min(found)]  # several layers may read one parameter, each in turn
            layer.name = waiting.pop(0) if waiting[1:] else waiting[0]


def _layers(model: ir.Model, stop_at: Collection[str]) -> Iterator[tuple[ir.Node, frozenset[int]]]:
    """Each layer, with the addresses of the tensors that its constants are made of."""
    made_of: dict[ir.Value | None, frozenset[int]] = {None: frozenset()}
    for value in model.graph.initializers.values():
        tensor = None if value.const_value is None else value.const_value.raw
        made_of[value] = frozenset([tensor.data_ptr()] if isinstance(tensor, Tensor) else [])
    for node in editing.nodes(model):
        inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        constants = [made_of[value] for value in inputs if value in made_of]
        if node.op_type in stop_at:
            made_of.update(dict.fromkeys(node.outputs, frozenset()))
        elif len(constants) == len(inputs):
            made_of.update(dict.fromkeys(node.outputs, frozenset().union(*constants)))
        elif node.op_type in _LAYERS:
            yield node, frozenset().union(*constants)
