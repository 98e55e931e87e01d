"""Lowering activation markers to QuantizeLinear and DequantizeLinear."""

import math
from dataclasses import replace

import onnx_ir as ir
import torch

from qatsync.exporters.markers import ActivationMark, Marks
from qatsync.exporters.onnx import editing
from qatsync.exporters.onnx.editing import Before
from qatsync.exporters.onnx.marker_nodes import ACTIVATION, mark_at
from qatsync.targets.onnxruntime import OnnxRuntime

_MOVER_NAMES = """
    DepthToSpace Expand Flatten Gather GatherND Identity MaxPool Pad Reshape Resize Slice
    SpaceToDepth Split Squeeze Tile Transpose Unsqueeze
"""
_KERNEL_NAMES = """
    Add AveragePool Concat Conv ConvTranspose Gemm GlobalAveragePool LeakyRelu MatMul Mul Sigmoid
"""
_MOVERS, _KERNELS = frozenset(_MOVER_NAMES.split()), frozenset(_KERNEL_NAMES.split())


def lower(model: ir.Model, marks: Marks) -> None:
    for node in editing.nodes(model, ACTIVATION):
        _lower_marker(node, mark_at(node, marks))
    for node in editing.nodes(model, "ReduceMean"):
        _as_pool(node)
    for node in editing.nodes(model, *_MOVERS):
        _carry_through(node)
    for node in editing.nodes(model, "Relu", "Clip"):
        if _reaches_float8(node.outputs[0]):
            _as_max_and_min(node)
    for node in editing.nodes(model, "DequantizeLinear"):
        _copy_into_branches(node)


def mark_of(value: ir.Value | None) -> ActivationMark | None:
    """The site whose grid ``value`` is on, if it comes straight from a DequantizeLinear."""
    return None if value is None else value.meta.get("mark")


def is_four_bit(mark: ActivationMark | None) -> bool:
    """Whether these are narrow codes in uint8, which ONNX Runtime's 8-bit kernels take."""
    if mark is None or not isinstance(mark.target, OnnxRuntime):
        return False
    return mark.format.number.dtype == torch.uint8 and mark.format.number.bits < 8


def _lower_marker(node: ir.Node, mark: ActivationMark) -> None:
    is_clipped = is_four_bit(mark) and _quantize_in_convolution(node, mark)
    if isinstance(mark.target, OnnxRuntime) and mark.format.is_static_int8:
        mark = _hardsigmoid_as_sum(node, mark)
    rounded = _rounded(Before(node, mark.name), node.inputs[0], mark, is_clipped)
    editing.replace(node.outputs[0], rounded)
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _quantize_in_convolution(marker: ir.Node, mark: ActivationMark) -> bool:
    """Also round before a ReLU and pooling, which changes no code, to end a kernel with a Q."""
    between: list[ir.Node] = []
    value = marker.inputs[0]
    while value is not None and editing.only_reader(value) and (node := value.producer()):
        if node.op_type == "Conv" and between and is_four_bit(mark_of(node.inputs[0])):
            break
        if node.op_type not in ("Flatten", "MaxPool", "Relu", "Reshape"):
            return False
        between.append(node)
        value = node.inputs[0]
    else:
        return False
    low, high = mark.clamp or (-math.inf, math.inf)
    for relu in (node for node in between if node.op_type == "Relu"):
        relu.op_type, low = "Identity", 0.0
    with editing.after(value, mark.name) as (add, result):
        result(_rounded(add, value, replace(mark, clamp=(low, high))))
    return True


def _hardsigmoid_as_sum(marker: ir.Node, mark: ActivationMark) -> ActivationMark:
    """It has no integer kernel, but is a sum that the site then clamps, and a sum has one."""
    gate = editing.made_by(marker.inputs[0], "HardSigmoid")
    source = None if gate is None else mark_of(gate.inputs[0])
    if gate is None or source is None or not source.format.is_static_int8 or mark.clamp:
        return mark
    add, given = Before(marker, mark.name), editing.made_by(gate.inputs[0], "DequantizeLinear")
    assert given is not None
    slope = gate.attributes.get_float("alpha", 0.2) * source.scale
    offset = gate.attributes.get_float("beta", 0.5)
    codes, _, zero_point = given.inputs
    terms = (
        [codes, add.constant("slope", slope, ir.DataType.FLOAT), zero_point],
        [
            add.constant("one", 1, ir.DataType.UINT8),
            add.constant("offset", offset, ir.DataType.FLOAT),
            add.constant("zero", 0, ir.DataType.UINT8),
        ],
    )
    marker.replace_input_with(0, add.node("Add", [add.node("DequantizeLinear", t) for t in terms]))
    return replace(mark, clamp=(0.0, 1.0))


def _rounded(
    add: Before, x: ir.Value | None, mark: ActivationMark, is_clipped: bool = False
) -> ir.Value:
    dtype = editing.data_type(mark.format.number)
    scale = add.constant("scale", mark.scale, ir.DataType.FLOAT)
    zero_point = add.constant("zero_point", mark.zero_point, dtype)
    low, high = mark.code_limits()
    saturates = is_clipped or (low, high) == (dtype.min, dtype.max)
    # A clamp in float, between a kernel and its Q, would send that kernel back to float.
    on_codes = isinstance(mark.target, OnnxRuntime) and dtype == ir.DataType.UINT8
    if not saturates and not on_codes:
        x = _clamp_floats(add, x, mark, low, high, dtype)
    codes = add.node("QuantizeLinear", [x, scale, zero_point])
    codes.meta["site"] = mark
    if not saturates and on_codes:
        ends = [add.constant("low", low, dtype), add.constant("high", high, dtype)]
        codes = add.node("Clip", [codes, *ends])
    return dequantize(add, [codes, scale, zero_point], mark)


def _clamp_floats(
    add: Before,
    x: ir.Value | None,
    mark: ActivationMark,
    low: float,
    high: float,
    dtype: ir.DataType,
) -> ir.Value:
    if (low, high) == (mark.zero_point, dtype.max):
        return add.node("Relu", [x])
    ends = [(code - mark.zero_point) * mark.scale for code in (low, high)]
    return add.node("Clip", [x, *(add.constant("end", end, ir.DataType.FLOAT) for end in ends)])


def dequantize(add: Before, inputs: list[ir.Value | None], mark: ActivationMark) -> ir.Value:
    value = add.node("DequantizeLinear", inputs)
    value.meta["mark"] = mark
    return value


def _as_pool(node: ir.Node) -> None:
    """Adaptive pooling arrives as ReduceMean, which has no integer kernel."""
    x, axes = node.inputs[0], editing.constant(editing.operand(node, 1))
    mark, readers = mark_of(x), node.outputs[0].consumers()
    if x is None or x.shape is None or len(x.shape) != 4 or axes is None or mark is None:
        return
    if sorted(axes % 4) != [2, 3] or not node.attributes.get_int("keepdims", 1):
        return
    scales = [editing.constant(n.inputs[1]) for n in readers if n.op_type == "QuantizeLinear"]
    # ONNX Runtime's kernel refuses scales that are further apart.
    if all(scale is not None and 2**-8 < mark.scale / scale < 2**8 for scale in scales):
        node.op_type = "GlobalAveragePool"
        node.resize_inputs(1)
        node.attributes.clear()


def _carry_through(node: ir.Node) -> None:
    """Values stay on their grid when they are only moved, but a runtime has to be told so."""
    source = editing.made_by(node.inputs[0], "DequantizeLinear")
    mark = mark_of(node.inputs[0])
    if source is None or mark is None or not _only_moves(node):
        return
    for output in node.outputs if node.op_type == "Split" else node.outputs[:1]:
        if not _reaches_kernel(output):
            continue
        uses = list(output.uses())
        assert node.graph is not None
        anchor = ir.node("Identity", [])
        node.graph.insert_after(node, anchor)
        add = Before(anchor, f"{mark.name}/{node.name}")
        codes = add.node("QuantizeLinear", [output, *source.inputs[1:]])
        moved = dequantize(add, [codes, *source.inputs[1:]], mark)
        moved.type, moved.shape = output.type, output.shape
        node.graph.remove(anchor)
        for reader, position in uses:
            reader.replace_input_with(position, moved)


def _only_moves(node: ir.Node) -> bool:
    if node.op_type == "Pad" and (fill := editing.operand(node, 2)) is not None:
        value = editing.constant(fill)
        return value is not None and not value.any()
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return node.op_type in _MOVERS


def _reaches_kernel(value: ir.Value) -> bool:
    return any(
        node.op_type in _KERNELS or (_only_moves(node) and any(map(_reaches_kernel, node.outputs)))
        for node in value.consumers()
    )


def _reaches_float8(value: ir.Value) -> bool:
    return any(
        node.inputs[2] is not None and node.inputs[2].dtype == ir.DataType.FLOAT8E4M3FN
        if node.op_type == "QuantizeLinear"
        else node.op_type in (*_MOVERS, "Relu", "Clip") and any(map(_reaches_float8, node.outputs))
        for node in value.consumers()
    )


def _as_max_and_min(clamp: ir.Node) -> None:
    """Before a Q of FP8, ONNX Runtime drops a Relu as if Q were unsigned, and fails on a Clip."""
    add, x = Before(clamp), clamp.inputs[0]
    ends = [editing.operand(clamp, 1), editing.operand(clamp, 2)]
    if clamp.op_type == "Relu":
        ends[0] = add.constant("zero", 0, ir.DataType.FLOAT)
    for op_type, end in zip(("Max", "Min"), ends, strict=True):
        x = x if end is None else add.node(op_type, [x, end])
    assert x is not None
    editing.replace(clamp.outputs[0], x)
    add.graph.remove(clamp, safe=True)


def _copy_into_branches(node: ir.Node) -> None:
    """A runtime fuses only within one graph."""
    for reader, position in list(node.outputs[0].uses()):
        if reader.graph is not node.graph:
            mark = node.outputs[0].meta["mark"]
            copied = dequantize(Before(reader, mark.name), list(node.inputs), mark)
            reader.replace_input_with(position, copied)


def hide_grid(reader: ir.Node) -> None:
    """Dequantize the first input of ``reader`` with plain arithmetic, if it has a DQ."""
    source = editing.made_by(reader.inputs[0], "DequantizeLinear")
    mark = mark_of(reader.inputs[0])
    if source is None or mark is None:
        return
    add = Before(reader, mark.name)
    x = add.node("Cast", source.inputs[:1], to=ir.DataType.FLOAT)
    if mark.zero_point:
        x = add.node("Sub", [x, add.constant("offset", mark.zero_point, ir.DataType.FLOAT)])
    reader.replace_input_with(0, add.node("Mul", [x, source.inputs[1]]))
