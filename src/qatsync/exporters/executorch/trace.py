"""Tracing a call into a graph of ATen ops, with markers."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from qatsync.exporters import guards, sources
from qatsync.exporters.call import Call, flat
from qatsync.exporters.markers import Marks, marking
from qatsync.exporters.variations import Axis
from qatsync.runtime.state import roots

aten = torch.ops.aten

# XNNPACK has kernels for these, or a later step needs them in one piece.
_KEPT_WHOLE = (
    aten._safe_softmax.default,
    aten.hardswish.default,
    aten.linear.default,
    aten.matmul.default,
    aten.max_pool2d.default,
    aten.prelu.default,
    aten.upsample_bilinear2d.vec,
    aten.upsample_nearest2d.vec,
)
_NO_BRANCHES = (
    "what Python does there depends on the values in a tensor, and a .pte file has one path. Use "
    "torch.where. If the line is in post-processing, such as a detector's non-maximum suppression, "
    "export a module that holds the model and calls only the parts before it."
)


class Trace(NamedTuple):
    module: GraphModule
    constants: dict[Node, Tensor]  # the placeholders that are no inputs
    layers: dict[Node, str]  # for those that are weights, the name of the layer
    marks: Marks
    dynamic: dict[Axis, str]  # axes that must be equal have one name
    beyond: set[guards.Probe]  # sizes next to those for which the trace is known to hold


def trace(call: Call, axes: Collection[Axis]) -> Trace:
    marks, table = Marks(), torch.export.default_decompositions()
    for op in _KEPT_WHOLE:
        table.pop(op, None)
    try:
        with call.untouched(), marking(call.model, marks):
            program = export(_Flat(call), call.example, axes)
        beyond = set(guards.unproven_sizes(program))
        dynamic = _dynamic(program)
        _views_to_reshapes(program.graph_module)
        program = program.run_decompositions(table)
    except GuardOnDataDependentSymNode as error:
        line = sources.failing_line(error)
        raise ValueError(f"cannot export {line or 'the model'}: {_NO_BRANCHES}") from error
    except Exception as error:
        raise ValueError(sources.about_failure(error)) from error
    _keep_user_outputs(program)
    constants, names = _constants(program), _layer_names(call.model)
    layers = {n: names[x.data_ptr()] for n, x in constants.items() if x.data_ptr() in names}
    return Trace(program.graph_module, constants, layers, marks, dynamic, beyond)


def export(module: nn.Module, example: list[Tensor], axes: Collection[Axis]) -> ExportedProgram:
    """ExecuTorch plans its memory ahead, so each dynamic axis ends at the example's size."""
    shapes = torch.export.ShapesCollection()
    inputs = tuple(x.clone() for x in example)
    for place, x in enumerate(inputs):
        shapes[x] = {dim: Dim.AUTO(max=x.shape[dim]) for own, dim in axes if own == place}
    return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=False)


class _Flat(nn.Module):
    def __init__(self, call: Call) -> None:
        super().__init__()
        self.model, self.call = call.model, call

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        # Copies, or a model that writes to its input would write to the caller's memory.
        return flat(self.call.structured([x.clone() for x in inputs]))


def _views_to_reshapes(module: GraphModule) -> None:
    """Decomposed attention has other strides, which a later view may not fit, as in GPT-2."""
    for node in module.graph.nodes:
        if node.target == aten.view.default:
            node.target = aten.reshape.default
    module.recompile()


def _dynamic(program: ExportedProgram) -> dict[Axis, str]:
    names = program.graph_signature.user_inputs
    inputs = [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    return {
        Axis(place, dim): str(size)
        for place, node in enumerate(inputs)
        for dim, size in enumerate(node.meta["val"].shape)
        if not str(size).isdigit()
    }


def _keep_user_outputs(program: ExportedProgram) -> None:
    """The others are new values of buffers. A file has the present state built in."""
    output, specs = program.graph.output_node(), program.graph_signature.output_specs
    results: Any = output.args[0]
    kept = zip(results, specs, strict=True)
    output.args = (tuple(node for node, spec in kept if spec.kind == OutputKind.USER_OUTPUT),)


def _constants(program: ExportedProgram) -> dict[Node, Tensor]:
    tensors = {**program.state_dict, **program.constants}
    specs = program.graph_signature.input_specs
    inputs = zip(program.graph.find_nodes(op="placeholder"), specs, strict=True)
    return {node: tensors[spec.target].detach() for node, spec in inputs if spec.target is not None}


def _layer_names(model: nn.Module) -> dict[int, str]:
    """By the address of a parameter."""
    found: dict[int, str] = {}
    for root in roots(model):
        sites = root._qatsync.plan.weights
        layers = {p: site.name for site in sites for each in site.sources for p in each.parameters}
        found |= {x.data_ptr(): layers[p] for p, x in root.named_parameters() if p in layers}
    return found
