"""Ways round ONNX Runtime's slow kernels for what lies between layers. No value changes."""

import numpy as np
import onnx
import onnx_ir as ir

from qatsync.exporters.onnx import activations, editing
from qatsync.exporters.onnx.editing import Before
from qatsync.targets.onnxruntime import OnnxRuntime

# ONNX Runtime has a kernel of this name. Other runtimes find its definition in the file.
_QUICK_GELU = """
<domain: "com.microsoft", opset_import: ["": 21]>
QuickGelu <alpha> (x) => (y) {
    factor = Constant <value_float: float = @alpha> ()
    scaled = Mul(x, factor)
    gate = Sigmoid(scaled)
    y = Mul(x, gate)
}
"""


def take(model: ir.Model) -> None:
    quick_gelu = ir.serde.deserialize_function(onnx.parser.parse_function(_QUICK_GELU))
    for node in editing.nodes(model, "Sigmoid"):
        _fuse_silu(model, node, quick_gelu)
    for node in editing.nodes(model, "Resize"):
        _repeat_pixels(node)
    for node in editing.nodes(model, "MaxPool"):
        _keep_in_float(node)
    for node in editing.nodes(model, "Softmax"):
        _spell_out_softmax(node)


def _is_on_grid(value: ir.Value | None) -> bool:
    mark = activations.mark_of(value)
    return mark is not None and isinstance(mark.target, OnnxRuntime)


def _fuse_silu(model: ir.Model, sigmoid: ir.Node, function: ir.Function) -> None:
    """After a DQ, ONNX Runtime would dequantize twice and run two kernels, in twice the time."""
    x, gate = sigmoid.inputs[0], sigmoid.outputs[0]
    product = editing.only_reader(gate)
    if not _is_on_grid(x) or product is None or product.op_type != "Mul" or x not in product.inputs:
        return
    model.functions[function.identifier()] = function
    model.opset_imports[function.domain] = 1
    product.domain, product.op_type = function.domain, function.name
    product.attributes.add(ir.AttrFloat32("alpha", 1.0))
    product.resize_inputs(1)
    product.replace_input_with(0, x)


def _repeat_pixels(resize: ir.Node) -> None:
    """With channels last, as between integer layers, Resize copies one code at a time."""
    source, factors = editing.made_by(resize.inputs[0], "DequantizeLinear"), _factors(resize)
    if source is None or factors is None or not _is_on_grid(resize.inputs[0]):
        return
    readers = resize.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "QuantizeLinear":
        return
    if readers[0].inputs[1:] != source.inputs[1:]:
        return
    add, (rows, columns) = Before(resize), factors
    pixels = add.node("Transpose", source.inputs[:1], perm=[0, 2, 3, 1])
    shape = add.node(
        "Mul", [add.node("Shape", [pixels]), add.constant("factors", [1, *factors, 1])]
    )
    spaced = add.node("Unsqueeze", [pixels, add.constant("axes", [2, 4])])
    repeated = add.node("Expand", [spaced, add.constant("repeats", [1, 1, rows, 1, columns, 1])])
    merged = add.node("Reshape", [repeated, shape], allowzero=1)
    editing.replace(readers[0].outputs[0], add.node("Transpose", [merged], perm=[0, 3, 1, 2]))


def _factors(resize: ir.Node) -> list[int] | None:
    """For height and width, if it repeats each pixel a whole number of times."""
    modes = ("mode", "coordinate_transformation_mode", "nearest_mode")
    if [resize.attributes.get_string(name) for name in modes] != ["nearest", "asymmetric", "floor"]:
        return None
    scales = editing.constant(editing.operand(resize, 2))
    if scales is None or scales.shape != (4,) or (scales[:2] != 1).any():
        return None
    # Its float32 division by other factors is not exact.
    return scales[2:].astype(int).tolist() if np.isin(scales, 2 ** np.arange(5)).all() else None


def _keep_in_float(pool: ir.Node) -> None:
    """ONNX Runtime would move a Q up before it, and take 40 times as long with channels first."""
    if activations.mark_of(pool.inputs[0]) is None and _leads_to_codes(pool.outputs[0]):
        with editing.after(pool.outputs[0], f"{pool.name}") as (add, result):
            result(add.node("Max", [pool.outputs[0]]))


def _leads_to_codes(value: ir.Value) -> bool:
    sites = (reader.outputs[0].meta.get("site") for reader in value.consumers())
    return any(site is not None and isinstance(site.target, OnnxRuntime) for site in sites)


def _spell_out_softmax(softmax: ir.Node) -> None:
    """Over channels, its kernel swaps two axes one value at a time: a quarter of a YOLO's time."""
    x, axis = softmax.inputs[0], softmax.attributes.get_int("axis", -1)
    if x is None or x.shape is None or axis % max(len(x.shape), 1) >= len(x.shape) - 2:
        return
    add = Before(softmax)
    axes = add.constant("axes", [axis])
    powers = add.node("Exp", [add.node("Sub", [x, add.node("ReduceMax", [x, axes])])])
    shares = add.node("Div", [powers, add.node("ReduceSum", [powers, axes])])
    editing.replace(softmax.outputs[0], shares)
