"""Layers with 4-bit inputs, on ONNX Runtime's 8-bit kernels and with the model's own values.

The codes travel in uint8. Such a model has a float bias and no site on a layer's output, whereas
an integer convolution has an int32 bias and must end in a Q.
"""

import itertools
import math
import sys

import numpy as np
import onnx_ir as ir

from qatsync.exporters.codes import Codes
from qatsync.exporters.markers import ActivationMark
from qatsync.exporters.onnx import activations, editing, thresholds
from qatsync.exporters.onnx.editing import Before


def output_of(conv: ir.Node) -> ActivationMark | None:
    """The 4-bit site that is all that reads this layer."""
    reader = editing.only_reader(conv.outputs[0])
    mark = None if reader is None else reader.outputs[0].meta.get("site")
    return mark if activations.is_four_bit(mark) else None


def with_fitted_bias(
    conv: ir.Node, weight: Codes, bias: np.ndarray, input_scale: float, gain: int
) -> Codes:
    """Give a convolution that ends in a 4-bit site a bias in whole steps, and the same codes."""
    add, output, (quantize,) = Before(conv), output_of(conv), conv.successors()
    assert output is not None
    weight, bias = thresholds.fit(weight, bias, input_scale, output, gain)
    conv.replace_input_with(2, add.constant("bias", bias))
    quantize.replace_input_with(2, add.constant("top", thresholds.ZERO_POINT, ir.DataType.UINT8))
    return weight


def can_be_product(conv: ir.Node) -> bool:
    attributes = conv.attributes
    is_explicit = attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    return is_explicit and attributes.get_int("group", 1) == 1


def as_product(conv: ir.Node, weight: Codes) -> Codes:
    """Turn a convolution into a matrix product of its windows, whose kernel can return floats.

    Channels go last, as the integer convolutions have them, so a runtime drops the transposes.
    """
    add, rank = Before(conv), weight.codes.ndim
    source = editing.made_by(conv.inputs[0], "DequantizeLinear")
    assert source is not None
    given = source.outputs[0]
    codes = add.node("Transpose", source.inputs[:1], perm=[0, *range(2, rank), 1])
    windows = _Windows(add, conv, weight.codes.shape[2:]).of(codes, source.inputs[2], given.shape)
    x = activations.dequantize(add, [windows, *source.inputs[1:]], given.meta["mark"])
    bias = editing.operand(conv, 2)
    conv.op_type = "MatMul"
    conv.attributes.clear()
    conv.resize_inputs(2)
    conv.replace_input_with(0, x)
    with editing.after(conv.outputs[0], f"{conv.name}") as (then, result):
        y = conv.outputs[0]
        if bias is not None:  # a bias of one axis would make a float Gemm of this
            shape = then.constant("bias_shape", [*[1] * (rank - 1), -1])
            y = then.node("Add", [y, then.node("Reshape", [bias, shape])])
        result(then.node("Transpose", [y], perm=[0, rank - 1, *range(1, rank - 1)]))
    conv.outputs[0].shape = None
    matrix = weight.codes.transpose(*range(2, rank), 1, 0).reshape(-1, len(weight.codes))
    return Codes(matrix, weight.scale.reshape(1, -1))


class _Windows:
    """Puts the codes of each of a convolution's windows side by side, on the last axis."""

    def __init__(self, add: Before, conv: ir.Node, kernel: tuple[int, ...]) -> None:
        self.add, self.kernel, count = add, kernel, len(kernel)
        self.strides = list(conv.attributes.get_ints("strides") or [1] * count)
        self.dilations = np.array(conv.attributes.get_ints("dilations") or [1] * count)
        self.pads = np.reshape(conv.attributes.get_ints("pads") or [0] * 2 * count, (2, count))

    def of(self, codes: ir.Value, zero_point: ir.Value | None, shape: ir.Shape | None) -> ir.Value:
        add = self.add
        if self.pads.any():
            pads = add.constant("pads", np.pad(self.pads, ((0, 0), (1, 1))).ravel())
            codes = add.node("Pad", [codes, pads, zero_point])
        sizes = [size for size in list(shape or ())[1:] if isinstance(size, int)]
        if math.prod(self.kernel) == 1 or len(sizes) != 1 + len(self.kernel):
            return self._sliced(codes)
        return self._gathered(codes, sizes[0], sizes[1:] + self.pads.sum(0))

    def _sliced(self, x: ir.Value) -> ir.Value:
        add = self.add
        if math.prod(self.kernel) == 1 and max(self.strides) == 1:
            return x
        axes = add.constant("axes", np.arange(len(self.kernel)) + 1)
        steps, parts = add.constant("strides", self.strides), []
        for place in itertools.product(*map(range, self.kernel)):
            to_end = (np.array(place) + 1 - self.kernel) * self.dilations
            ends = add.constant("ends", np.where(to_end, to_end, sys.maxsize))
            starts = add.constant("starts", place * self.dilations)
            parts.append(add.node("Slice", [x, starts, ends, axes, steps]))
        return add.node("Concat", parts, axis=-1) if len(parts) > 1 else parts[0]

    def _gathered(self, x: ir.Value, channels: int, sizes: np.ndarray) -> ir.Value:
        """Copies half as much. A runtime cuts the windows out of the pixels' numbers on loading."""
        add, count = self.add, int(sizes.prod())
        numbers = add.node("Range", [add.constant("range", n) for n in (0, count, 1)])
        grid = add.node("Reshape", [numbers, add.constant("grid", [1, *sizes, 1])])
        places = add.node("Squeeze", [self._sliced(grid), add.constant("first", [0])])
        pixels = add.node("Reshape", [x, add.constant("pixels", [0, count, channels])])
        shape = [0] * (len(sizes) + 1) + [channels * math.prod(self.kernel)]
        windows = add.node("Gather", [pixels, places], axis=1)
        return add.node("Reshape", [windows, add.constant("windows", shape)])
