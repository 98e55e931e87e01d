"""Float16 for what is not integer. TensorRT computes in the types that the file has.

The file is first run on the example, and an op stays in float32 if it meets a value that float16
would hold badly: a mask's fill, a norm's epsilon, a sum of squares, a coordinate in pixels.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from torch import Tensor

from qatsync.exporters.onnx import editing, saving, tidy
from qatsync.exporters.onnx.editing import Before
from qatsync.exporters.onnx.runtime import Exported
from qatsync.exporters.onnx.trace import OPSET

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
NOISE = 1e-2  # the relative error of an output that this explains

# A tensor's largest value lies between these. Above, steps are a half or more, and other inputs
# would have too little room. Below, float16 loses bits.
_LOWEST, _HIGHEST = 2**-14, 2**9
_SMALLEST_SCALE = 2**-24  # the scale of a dead channel must not become 0
_BOUNDING = ("Clip", "Sigmoid", "Softmax", "Tanh")
_OF_ANY_TYPE = ("Cast", "Shape", "Size")
_DQ = "DequantizeLinear"


def convert(model: ir.Model, draft: Path, example: Sequence[Tensor]) -> None:
    """For a model that is saved as a draft. Its inputs, outputs and branches stay in float32."""
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    unfit = _unfit_values(model, draft, example)
    halved: set[ir.Value] = set()
    wanted: dict[ir.Node, set[int]] = {}
    for node in model.graph:
        # Codes are no reason for float16, so a Q follows its input, and a DQ each of its readers.
        if node.op_type == "QuantizeLinear" and node.inputs[0] not in halved:
            continue
        if node.op_type != _DQ and unfit.isdisjoint([*node.inputs, *node.outputs]):
            wanted[node] = _half_inputs(node)
            halved.update(filter(_is_float, node.outputs) if wanted[node] else ())
    _Conversions(model.graph, halved).apply(model, wanted)
    tidy.finish(model)
    passes.NameFixPass()(model)
    saving.save_graph(model, draft)


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.dtype == FLOAT


def _unfit_values(model: ir.Model, draft: Path, example: Sequence[Tensor]) -> set[ir.Value]:
    peaks = _peaks(model, draft, example)
    unfit = {
        value for value, peak in peaks.items() if not (peak == 0 or _LOWEST <= peak <= _HIGHEST)
    }
    # The example's mask may be empty, so all that its fill can reach counts as well.
    huge = {v for v in unfit if v.const_value is not None and peaks[v] > np.finfo(np.float16).max}
    for node in model.graph:
        if node.op_type not in _BOUNDING and not huge.isdisjoint(node.inputs):
            huge.update(filter(_is_float, node.outputs))
        if node.op_type == _DQ and node.inputs[1] in unfit:
            unfit.update(node.outputs)
    return unfit | huge


def _peaks(model: ir.Model, draft: Path, example: Sequence[Tensor]) -> dict[ir.Value, float]:
    """The largest magnitude in each float tensor."""
    graph, probe = model.graph, draft.with_name(f"{draft.name}.peaks")
    made = [value for node in graph for value in node.outputs if value.name]
    values = list(filter(_is_float, [*graph.inputs, *graph.initializers.values(), *made]))
    count = len(graph.outputs)
    for place, value in enumerate(values):
        size = ir.node("Abs", [value], outputs=[ir.Value(name=f"size of {place}")])
        peak = ir.val(f"peak of {place}", FLOAT, ())
        graph.extend([size, ir.node("ReduceMax", size.outputs, {"keepdims": 0}, outputs=[peak])])
        graph.outputs.append(peak)
    saving.save_graph(model, probe)
    found = Exported(probe).run(example)[count:]
    while len(graph.outputs) > count:
        graph.outputs.pop()
    passes.RemoveUnusedNodesPass()(model)
    return {value: peak.item() for value, peak in zip(values, found, strict=True)}


def _half_inputs(node: ir.Node) -> set[int]:
    """The positions that take float16, if the node's float outputs then become float16 too."""
    if node.op_type in _OF_ANY_TYPE or any(
        v and v.name and v.type is None for v in (*node.inputs, *node.outputs)
    ):
        return set()
    schema = onnx.defs.get_schema(node.op_type, OPSET, node.domain)
    floats = {i: _formal(schema.inputs, i) for i, x in enumerate(node.inputs) if _is_float(x)}
    inputs = {i: each.type_str for i, each in floats.items() if "tensor(float16)" in each.types}
    for position, value in enumerate(node.outputs):
        follows = _formal(schema.outputs, position).type_str in inputs.values()
        if value.name and value.dtype == FLOAT and not (follows and _is_float(value)):
            return set()
    return set(inputs)


def _formal(parameters: Sequence[Any], position: int) -> Any:
    return parameters[min(position, len(parameters) - 1)]  # the last may repeat


class _Conversions:
    """Gives each reader its values in the type that it wants."""

    def __init__(self, graph: ir.Graph, halved: set[ir.Value]) -> None:
        self._graph, self._halved = graph, halved
        self._others: dict[ir.Value, ir.Value] = {}

    def apply(self, model: ir.Model, wanted: dict[ir.Node, set[int]]) -> None:
        for node in editing.nodes(model):
            for position, value in enumerate(
                node.inputs if node.op_type not in _OF_ANY_TYPE else ()
            ):
                if value is not None and (position in wanted.get(node, ())) != (
                    value in self._halved
                ):
                    node.replace_input_with(position, self._in_other_type(value))
        for place, value in enumerate(self._graph.outputs):
            if value in self._halved:
                self._graph.outputs[place] = other = self._in_other_type(value)
                other.name, value.name = value.name, other.name
        for value in self._halved:
            value.type = ir.TensorType(HALF)

    def _in_other_type(self, value: ir.Value) -> ir.Value:
        if value not in self._others:
            self._others[value] = other = self._converted(value)
            other.type = ir.TensorType(FLOAT if value in self._halved else HALF)
            other.shape = value.shape
        return self._others[value]

    def _converted(self, value: ir.Value) -> ir.Value:
        """A Cast between a DQ and its layer would keep TensorRT from fusing the two."""
        if value.const_value is not None and value.is_initializer():
            array = value.const_value.numpy()
            return editing.initializer(self._graph, f"{value.name}/half", array, HALF)
        maker = value.producer()
        if maker is not None and maker.op_type == _DQ:
            add = Before(maker, f"{maker.name}/half")
            scale = np.asarray(editing.constant(maker.inputs[1])).clip(min=_SMALLEST_SCALE)
            inputs = [maker.inputs[0], add.constant("scale", scale, HALF), *maker.inputs[2:]]
            return add.node(_DQ, inputs, **maker.attributes)
        cast = ir.node("Cast", [value], {"to": FLOAT if value in self._halved else HALF})
        cast.outputs[0].name = f"{value.name}/cast"
        if maker is None:
            self._graph.insert_before(self._graph[0], cast)
        else:
            self._graph.insert_after(maker, cast)
        return cast.outputs[0]
