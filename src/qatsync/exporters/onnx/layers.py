"""A layer's node: its axis and its bias, and the forms that ONNX Runtime's kernels take."""

import numpy as np
import onnx_ir as ir

from qatsync.exporters.onnx import editing
from qatsync.exporters.onnx.editing import Before


def constant_bias(layer: ir.Node, channels: int) -> np.ndarray | None:
    """The layer's bias, if it has an int32 form."""
    bias = editing.constant(layer.inputs[2])
    is_plain = bias is not None and bias.shape == (channels,) and np.isfinite(bias).all()
    return bias if is_plain else None


def settle_added_bias(matmul: ir.Node, channels: int) -> None:
    """ONNX Runtime joins a MatMul and an Add into a Gemm, if it has two axes or fixed sizes.

    That Gemm then runs in float, or with a bias that may have overflowed. So the first kind is
    joined here, and the second gets a bias in a shape that is left alone.
    """
    product, readers = matmul.outputs[0], matmul.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "Add" or product.is_graph_output():
        return
    total = readers[0]
    position = 1 - total.inputs.index(product)
    bias = editing.constant(total.inputs[position])
    if bias is None or product.shape is None or bias.shape not in ((channels,), (1, channels)):
        return
    if len(product.shape) == 2:
        matmul.op_type = "Gemm"
        matmul.resize_inputs(3)
        matmul.replace_input_with(2, Before(matmul).constant("bias", bias.ravel()))
        editing.replace(total.outputs[0], product)
    elif len(product.shape) > 2 and product.shape.is_static():
        padded = Before(total, f"{matmul.name}").constant("bias", bias.reshape(1, 1, -1))
        total.replace_input_with(position, padded)


def as_matmul(gemm: ir.Node) -> bool:
    """Only a MatMul becomes MatMulNBits. The caller has to undo ``transB``."""
    attributes = gemm.attributes
    factors = attributes.get_float("alpha", 1.0), attributes.get_float("beta", 1.0)
    if attributes.get_int("transA", 0) or factors != (1, 1):
        return False
    if editing.operand(gemm, 2) is not None:
        add_bias_after(gemm)
    gemm.resize_inputs(2)
    gemm.op_type = "MatMul"
    attributes.clear()
    return True


def output_axis(layer: ir.Node) -> int:
    transposed = layer.op_type == "Gemm" and layer.attributes.get_int("transB") == 1
    return 0 if layer.op_type == "Conv" or transposed else 1


def add_bias_after(layer: ir.Node) -> None:
    """For a bias that has no int32 form, such as one that is computed from the input."""
    product, bias = layer.outputs[0], layer.inputs[2]
    layer.resize_inputs(2)
    with editing.after(product, f"{layer.name}/bias") as (add, result):
        if layer.op_type == "Conv":
            assert product.shape is not None
            axes = add.constant("axes", np.arange(1, len(product.shape) - 1))
            bias = add.node("Unsqueeze", [bias, axes])
        result(add.node("Add", [product, bias]))
