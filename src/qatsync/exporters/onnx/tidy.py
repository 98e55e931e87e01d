"""General clean-up of an ONNX graph, before and after its markers are lowered."""

import sys
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from qatsync.exporters.onnx import editing
from qatsync.exporters.onnx.marker_nodes import WEIGHT

# Not the exporter's default rules: those take an added 1e-8 for 0, and drop it.
_RULES = (
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.fuse_pad_into_conv_rule,
)


def drop_unused(model: ir.Model) -> None:
    passes.InlinePass()(model)
    passes.RemoveUnusedNodesPass()(model)


def simplify(model: ir.Model) -> None:
    # An axis that was found to be fixed arrives as a symbol whose name is a number.
    editing.map_sizes(model, lambda size: int(size) if size.isdigit() else size)
    for _ in range(2):
        _fold_constants(model)
        rewriter.RewritePass(_RULES)(model)
        passes.RemoveUnusedNodesPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)


def _fold_constants(model: ir.Model) -> None:
    """Whatever makes a weight is computed now, however large: a slice, a weight norm."""
    for_weights: set[ir.Node] = set()
    waiting = list(editing.nodes(model, WEIGHT))
    while waiting:
        earlier = [node for node in waiting.pop().predecessors() if node not in for_weights]
        for_weights.update(earlier)
        waiting += [node for node in earlier if node.op_type != "Shape"]
    optimizer.fold_constants(model, onnx_shape_inference=True)
    if for_weights:
        optimizer.fold_constants(
            model, output_size_limit=sys.maxsize, should_fold=for_weights.__contains__
        )


def finish(model: ir.Model) -> None:
    """Drop what is unused, and the stack traces, which hold the paths of the user's files."""
    passes.RemoveUnusedNodesPass()(model)
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not value.uses() and not value.is_graph_output():
                del graph.initializers[name]
    for node in editing.nodes(model):
        for value in filter(None, (*node.inputs, *node.outputs)):
            value.metadata_props.clear()
    passes.RemoveUnusedOpsetsPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)


def name_ends(model: ir.Model, names: Sequence[str]) -> None:
    """Name the inputs and then the outputs. Whatever else had one of these names gets another."""
    graph = model.graph
    for place, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:place]:
            graph.outputs[place] = ir.Value(type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[graph.outputs[place]]))
    passes.OutputFixPass()(model)
    for value, name in zip([*graph.inputs, *graph.outputs], names, strict=True):
        value.name = name
    passes.NameFixPass()(model)
