"""Giving each layer its weight as codes, if XNNPACK has an integer kernel for it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule, Node

from qatsync.exporters.codes import Codes
from qatsync.exporters.executorch import editing
from qatsync.exporters.executorch.constants import FOLDED, WEIGHT, Constants
from qatsync.exporters.executorch.editing import Before, argument, operand
from qatsync.exporters.executorch.sites import Sites
from qatsync.exporters.executorch.trace import Trace

aten = torch.ops.aten

LAYER_KEY = "qatsync_layer"  # in the custom metadata of a node, which ExecuTorch hands on
_LARGEST_GAIN = 256  # from the steps of a kernel's sum to those of its output


class _Form(NamedTuple):
    """The positions of a layer's operands."""

    input: int = 0
    weight: int = 1
    bias: int = 2
    is_product: bool = False  # its weight is that of a linear layer, transposed


_FORMS: dict[Any, _Form] = {
    aten.addmm.default: _Form(1, 2, 0, is_product=True),
    aten.convolution.default: _Form(),
    aten.linear.default: _Form(),
    aten.matmul.default: _Form(is_product=True),
    aten.mm.default: _Form(is_product=True),
}
_READ_WEIGHTS = (*_FORMS, aten.bmm.default, aten.embedding.default)


def float_weights(traced: Trace) -> set[int]:
    """The addresses of the tensors that reach a layer with no marker."""
    made_of = {node: {tensor.data_ptr()} for node, tensor in traced.constants.items()}
    found: set[int] = set()
    for node in editing.calls(traced.module):
        constants = [made_of[each] for each in node.all_input_nodes if each in made_of]
        if node.target in (WEIGHT, FOLDED):
            made_of[node] = set()
        elif len(constants) == len(node.all_input_nodes):
            made_of[node] = set().union(*constants)
        elif node.target in _READ_WEIGHTS:
            found.update(*constants)
    return found


def lower(module: GraphModule, constants: Constants, sites: Sites) -> dict[str, str]:
    """Returns why some layers stay in float. Those get the same weight, as floats."""
    reasons = {}
    for node in editing.calls(module, *_FORMS):
        source = operand(node, _FORMS[node.target].weight)
        node.meta["custom"] = {LAYER_KEY: constants.layers.get(source)}
        if source not in constants.weights or node in constants.values:
            continue
        if reason := _lower_layer(node, constants, sites):
            reasons[constants.layers[source]] = reason
    return reasons


def _lower_layer(node: Node, constants: Constants, sites: Sites) -> str:
    form, is_conv = _FORMS[node.target], node.target == aten.convolution.default
    codes, bits = constants.weights[operand(node, form.weight)]
    codes = codes.transposed([1, 0]) if form.is_product else codes
    axis = int(is_conv and argument(node, 6))
    sites.mark_again(node, form.input)
    source, outputs = sites.mark(node.args[form.input]), [sites.mark(each) for each in node.users]
    bias = _bias(argument(node, form.bias), codes.codes.shape[axis], constants)
    if axis and argument(node, 8) > 1:
        return "XNNPACK has no integer kernel for a transposed convolution with groups"
    if source is None or len(outputs) != 1 or outputs[0] is None:
        return "its input or its output is not quantized"
    if bias is None:
        return "its bias is not one constant for each channel"
    codes, steps = codes.with_bias(bias, source.scale, axis)
    if codes.overflows(-source.zero_point, 255 - source.zero_point, steps, axis):
        return "its sums could overflow an int32"
    step = np.float32(source.scale) * codes.scale.ravel()
    if step.max() / outputs[0].scale >= _LARGEST_GAIN:
        return "its output's range is narrower than one step of its sums"
    add = Before(node)
    # Only linear layers have 4-bit kernels. Their packing goes wrong for a single row, and on some
    # CPUs for an odd number of inputs.
    rows, columns = codes.codes.shape[:2]
    is_packed = bits <= 4 and not is_conv and rows > 1 and columns % 2 == 0
    weight = _dequantized(add, codes, axis, (-8, 7) if is_packed else (-127, 127))
    # The delegate takes the bias in float, and rounds it to these steps again.
    operands = node.args[form.input], weight, add.constant(torch.from_numpy(steps * step).float())
    node.args = (*operands, *node.args[3:]) if is_conv else operands
    node.target = node.target if is_conv else aten.linear.default
    return ""


def _bias(node: Node | None, channels: int, constants: Constants) -> np.ndarray | None:
    if node is None:
        return np.zeros(channels, np.float32)
    bias = constants.values.get(node)
    if bias is None or bias.shape not in ((channels,), (1, channels)) or not bias.isfinite().all():
        return None
    return bias.numpy().ravel()


def _dequantized(add: Before, weight: Codes, axis: int, limits: tuple[int, int]) -> Node:
    scales = torch.from_numpy(weight.scale.ravel())
    tensors = torch.from_numpy(weight.codes), scales, torch.zeros_like(scales, dtype=torch.int64)
    dequantize = torch.ops.quantized_decomposed.dequantize_per_channel.default
    return add.call(dequantize, *map(add.constant, tensors), axis, *limits, torch.int8)
