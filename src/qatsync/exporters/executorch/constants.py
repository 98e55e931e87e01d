"""Computing ahead whatever does not depend on the input, which includes each weight's codes."""

import operator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from qatsync.exporters.codes import Codes, of_marker
from qatsync.exporters.executorch import editing
from qatsync.exporters.executorch.editing import Before
from qatsync.exporters.executorch.trace import Trace
from qatsync.exporters.markers import ActivationMark, not_constant

ACTIVATION = torch.ops.qatsync.mark_activation.default
WEIGHT, FOLDED = torch.ops.qatsync.mark_weight.default, torch.ops.qatsync.mark_folded.default


class Weight(NamedTuple):
    codes: Codes
    bits: int


class Constants:
    """The nodes of a trace that read no input, with their values.

    Attributes:
        values: The result of each constant node.
        weights: The codes of those that are quantized weights.
        layers: For those that are weights, quantized or not, the name of their layer.
    """

    def __init__(self, traced: Trace) -> None:
        self._module, self._marks = traced.module, traced.marks
        self.values: dict[Node, Any] = dict(traced.constants)
        self.weights: dict[Node, Weight] = {}
        self.layers = dict(traced.layers)
        for node in editing.calls(self._module):
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if all(each in self.values for each in node.all_input_nodes) and not is_random:
                self.values[node] = self._compute(node)
            elif node.target in (WEIGHT, FOLDED):
                raise not_constant(self._mark(node))

    def _mark(self, node: Node) -> Any:
        return self._marks.items[editing.argument(node, -1)]

    def _compute(self, node: Node) -> Any:
        args: Any = map_arg(node.args, self.values.__getitem__)
        if node.target == ACTIVATION:
            return _rounded(args[0], self._mark(node))
        if node.target in (WEIGHT, FOLDED):
            mark = self._mark(node)
            codes, bias = of_marker(mark, args[:-1])
            self.weights[node] = Weight(codes, mark.format.number.bits)
            self.layers[node] = mark.name
            weight = torch.from_numpy(codes.codes * codes.scale)
            return weight if node.target == WEIGHT else (weight, bias)
        if (source := next(iter(node.all_input_nodes), None)) in self.layers:
            self.layers[node] = self.layers[source]
        if source in self.weights and node.target is operator.getitem and args[1] == 0:
            self.weights[node] = self.weights[source]
        if source in self.weights and node.target == torch.ops.aten.unsqueeze.default:
            codes, bits = self.weights[source]
            wider, scale = (np.expand_dims(each, args[1]) for each in (codes.codes, codes.scale))
            self.weights[node] = Weight(Codes(wider, scale), bits)
        assert callable(node.target)
        return node.target(*args, **map_arg(node.kwargs, self.values.__getitem__))

    def store(self) -> None:
        """Put the values that the rest of the graph reads in the place of these nodes."""
        for node in self._module.graph.nodes:
            if node not in self.values:
                node.args, node.kwargs = self._for_reader(node, (node.args, node.kwargs))
        for node in reversed(list(self._module.graph.nodes)):
            if node in self.values:
                self._module.graph.erase_node(node)

    def _for_reader(self, reader: Node, arguments: Any) -> Any:
        def stored(node: Node) -> Any:
            value = self.values.get(node, node)
            return Before(reader).constant(value) if isinstance(value, Tensor) else value

        return map_arg(arguments, stored)


def _rounded(x: Tensor, mark: ActivationMark) -> Tensor:
    codes = (torch.round(x / mark.scale) + mark.zero_point).clamp(*mark.code_limits())
    return (codes - mark.zero_point) * mark.scale
