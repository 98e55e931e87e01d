"""Lowering weight markers to integer initializers, in the form that their layer's kernel takes."""

import hashlib

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from qatsync.exporters.codes import Codes, of_marker
from qatsync.exporters.markers import ActivationMark, Marks, WeightMark, not_constant
from qatsync.exporters.onnx import activations, alignment, editing, four_bits, layers, thresholds
from qatsync.exporters.onnx.editing import Before
from qatsync.exporters.onnx.marker_nodes import WEIGHT, mark_at
from qatsync.targets.onnxruntime import SAFE_WEIGHT, OnnxRuntime

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def lower(model: ir.Model, marks: Marks) -> None:
    store = _Store()
    for node in editing.nodes(model, WEIGHT):
        mark = mark_at(node, marks)
        _Weight(mark, store, marks).feed(node.outputs[0], _codes(node, mark))


def _codes(node: ir.Node, mark: WeightMark) -> Codes:
    """The codes of a marker. If it folds a batch norm, this also puts in the bias."""
    codes, bias = of_marker(mark, [_tensor(value, mark) for value in node.inputs], _as_array)
    if bias is not None:
        editing.replace(node.outputs[1], Before(node, mark.name).constant("bias", bias.numpy()))
    return codes


def _tensor(value: ir.Value | None, mark: WeightMark) -> Tensor | None:
    if value is None:
        return None
    if (array := editing.constant(value)) is None:
        raise not_constant(mark)
    return torch.from_numpy(array.astype(np.float32))


def _as_array(codes: Tensor) -> np.ndarray:
    return ir.tensor(codes).numpy()


class _Store:
    """Keeps equal codes once, in each graph: ONNX Runtime cannot pack those of an outer one."""

    def __init__(self) -> None:
        self._values: dict[object, ir.Value] = {}

    def put(self, add: Before, codes: np.ndarray, dtype: ir.DataType) -> ir.Value:
        key = add.graph, dtype, codes.shape, hashlib.sha256(codes.tobytes()).digest()
        if key not in self._values:
            self._values[key] = add.constant("weight_codes", codes, dtype)
        return self._values[key]


class _Weight:
    """Gives each reader of one weight a DequantizeLinear of its own, over shared codes."""

    def __init__(self, mark: WeightMark, store: _Store, marks: Marks) -> None:
        self.mark, self.store, self.marks = mark, store, marks
        self.dtype = editing.data_type(mark.format.number)
        if self.dtype == ir.DataType.INT8 and mark.format.number.bits <= 4:
            self.dtype = ir.DataType.INT4

    def feed(self, value: ir.Value, weight: Codes) -> None:
        for reader, position in list(value.uses()):
            add = Before(reader, self.mark.name)
            if reader.op_type == "Transpose" and (order := reader.attributes.get_ints("perm")):
                self.feed(reader.outputs[0], weight.transposed(list(order)))
            elif reader.op_type in _LAYERS and position == 1:
                self._feed_layer(add, reader, weight)
            elif _is_lookup(reader, position, weight):
                self._feed_lookup(add, reader, weight)
            else:
                reader.replace_input_with(position, self._expanded(add, weight))

    def _feed_layer(self, add: Before, layer: ir.Node, weight: Codes) -> None:
        layer.name = self.mark.name
        source, axis = activations.mark_of(layer.inputs[0]), layers.output_axis(layer)
        is_product = layer.op_type in ("Gemm", "MatMul")
        if not is_product and not self.mark.has_input_site:
            source = None  # the layer before may have left codes, but float was asked for
        on_integers = source is not None and _has_integer_kernel(layer, source, weight)
        is_onnxruntime = isinstance(self.mark.target, OnnxRuntime)
        if on_integers and is_onnxruntime and layer.op_type == "MatMul":
            layers.settle_added_bias(layer, weight.codes.shape[1])
        if source is not None and self._takes_four_bits(layer, source, weight):
            value = self._for_four_bits(layer, weight, source)
        elif source is not None and on_integers and self._may_overflow(layer, weight, source):
            self.marks.too_wide.add(self.mark.name)
            value = self._expanded(add, weight)
        elif not is_onnxruntime or _is_all_float8(source, self.mark):
            layer.meta["is_exact"] = True  # no runtime has a fusion for it that rounds again
            value = self._dequantized(add, self._stored(add, weight), weight, axis)
        elif source is not None and on_integers:
            value = self._for_integer_kernel(add, layer, weight, source.scale)
        elif not is_product or (source is not None and not source.format.is_static_int8):
            # A DQ would run on each call, and MatMulNBits would round a narrow input again.
            value = self._expanded(add, weight)
        elif self._is_lifted():
            # On a float input, 8-bit MatMulNBits takes several times a float kernel's time.
            value = self._expanded(add, weight)
        else:
            if layer.op_type == "Gemm" and layers.as_matmul(layer) and axis == 0:
                weight, axis = weight.transposed([1, 0]), 1
            value = self._dequantized(add, self._stored(add, weight), weight, axis)
        layer.replace_input_with(1, value)

    def _is_lifted(self) -> bool:
        """An 8-bit layer with a float input, in a file that is for speed more than for memory."""
        if self.mark.has_input_site or self.dtype != ir.DataType.INT8:
            return False
        sites = (mark for mark in self.marks.items if isinstance(mark, ActivationMark))
        return any(site.format.is_static_int8 for site in sites)

    def _takes_four_bits(self, layer: ir.Node, source: ActivationMark, weight: Codes) -> bool:
        if not activations.is_four_bit(source) or not _has_plain_codes(layer, weight):
            return False
        if layer.op_type == "Conv" and not (
            _ends_in_four_bits(layer, weight) or four_bits.can_be_product(layer)
        ):
            return False
        return not self._may_overflow(layer, weight, source)

    def _for_four_bits(self, layer: ir.Node, weight: Codes, source: ActivationMark) -> ir.Value:
        """The model's bias is a float, so it is fitted to the output's codes, or added after."""
        if layer.op_type == "MatMul":
            layers.settle_added_bias(layer, weight.codes.shape[1])
        has_bias = editing.operand(layer, 2) is not None
        if layer.op_type != "Conv":
            if has_bias:
                layers.add_bias_after(layer)
        elif not _ends_in_four_bits(layer, weight):
            weight = four_bits.as_product(layer, weight)
        elif has_bias and (bias := layers.constant_bias(layer, len(weight.codes))) is not None:
            gain = self.mark.target.bias_gain(self.mark.format) or 1
            weight = four_bits.with_fitted_bias(layer, weight, bias, source.scale, gain)
        return self._for_integer_kernel(Before(layer, self.mark.name), layer, weight, source.scale)

    def _feed_lookup(self, add: Before, lookup: ir.Node, table: Codes) -> None:
        """Dequantize only the rows that are read, so the table stays integers in memory too."""
        codes, indices = self._stored(add, table), lookup.inputs[1]
        if not isinstance(self.mark.target, OnnxRuntime):  # others take integers only through a DQ
            lookup.replace_input_with(0, self._dequantized(add, codes, table, 0))
            return
        if self.dtype == ir.DataType.INT4:  # which Gather does not take
            codes = add.node("Cast", [codes], to=ir.DataType.INT8)
        rows = add.node("Cast", [add.node("Gather", [codes, indices])], to=ir.DataType.FLOAT)
        if table.scale.size == 1:
            scale = add.constant("weight_scale", table.scale.reshape(()))
        else:
            scale = add.node("Gather", [add.constant("weight_scale", table.scale), indices])
        if table.group_size is not None and table.scale.size > 1:
            groups = np.arange(table.codes.shape[1]) // table.group_size
            scale = add.node("Gather", [scale, add.constant("groups", groups)], axis=-1)
        editing.replace(lookup.outputs[0], add.node("Mul", [rows, scale]))

    def _may_overflow(self, layer: ir.Node, weight: Codes, source: ActivationMark) -> bool:
        """Whether some input could take an integer kernel's sum, with its bias, beyond int32."""
        axis, number = layers.output_axis(layer), source.format.number
        low, high = number.qmin - source.zero_point, number.qmax - source.zero_point
        gain = self.mark.target.bias_gain(self.mark.format)
        steps = np.zeros(1, np.int32)
        if gain is not None and editing.operand(layer, 2) is not None:
            weight = weight.scaled_up(gain)
            if (bias := layers.constant_bias(layer, weight.codes.shape[axis])) is not None:
                weight, steps = weight.with_bias(bias, source.scale, axis)
        return weight.overflows(low, high, steps, axis)

    def _for_integer_kernel(
        self, add: Before, layer: ir.Node, weight: Codes, input_scale: float
    ) -> ir.Value:
        """The kernel takes int8, and a bias in steps that get finer as the codes get larger."""
        layer.meta["is_exact"], layer.meta[alignment.WEIGHT_SHAPE] = True, weight.codes.shape
        axis, gain = layers.output_axis(layer), 1
        if editing.operand(layer, 2) is not None:
            gain = self.mark.target.bias_gain(self.mark.format) or 1
            weight = self._put_bias(add, layer, weight.scaled_up(gain), input_scale, axis)
        if self.mark.format.number.qmax > SAFE_WEIGHT:
            # The session option against saturation fails on codes that two layers share.
            codes = add.constant("weight_codes", weight.codes)
        elif self.dtype == ir.DataType.INT8 or (weight.codes % gain).any():
            codes = self.store.put(add, weight.codes, ir.DataType.INT8)
        else:  # a runtime unpacks these once, on loading
            codes = self.store.put(add, weight.codes // gain, self.dtype)
            if gain > 1:
                codes = add.node("Cast", [codes], to=ir.DataType.FLOAT)
                codes = add.node("Mul", [codes, add.constant("gain", gain, ir.DataType.FLOAT)])
            codes = add.node("Cast", [codes], to=ir.DataType.INT8)
            codes.dtype = ir.DataType.INT8
        return self._dequantized(add, codes, weight, axis)

    def _put_bias(
        self, add: Before, layer: ir.Node, weight: Codes, input_scale: float, axis: int
    ) -> Codes:
        if (bias := layers.constant_bias(layer, weight.codes.shape[axis])) is None:
            layers.add_bias_after(layer)
            return weight
        weight, steps = weight.with_bias(bias, input_scale, axis)
        inputs = [
            add.constant("bias_codes", steps),
            add.constant("bias_scale", np.float32(input_scale) * weight.scale.reshape(-1)),
        ]
        layer.replace_input_with(2, add.node("DequantizeLinear", inputs, axis=0))
        return weight

    def _dequantized(self, add: Before, codes: ir.Value, weight: Codes, axis: int) -> ir.Value:
        if weight.group_size is not None:
            inputs = [codes, add.constant("weight_scale", weight.scale)]
            return add.node("DequantizeLinear", inputs, axis=1 - axis, block_size=weight.group_size)
        scale = weight.scale.reshape(-1 if weight.scale.size > 1 else ())
        # ONNX Runtime needs the zero point spelled out, and one for each weight.
        zero_point = add.constant("weight_zero_point", np.zeros(scale.shape, np.int8), codes.dtype)
        inputs = [codes, add.constant("weight_scale", scale), zero_point]
        return add.node("DequantizeLinear", inputs, axis=axis)

    def _expanded(self, add: Before, weight: Codes) -> ir.Value:
        """For a float kernel such as LSTM. A runtime does this once on loading, unlike a DQ."""
        codes = self._stored(add, weight)
        if not isinstance(self.mark.target, OnnxRuntime):  # others take integers only through a DQ
            return self._dequantized(add, codes, weight, _channel_axis(weight))
        scale = add.constant("weight_scale", weight.scale)
        if weight.group_size is not None:
            axis = 1 - _channel_axis(weight)
            groups = np.arange(weight.codes.shape[axis]) // weight.group_size
            scale = add.node("Gather", [scale, add.constant("groups", groups)], axis=axis)
        return add.node("Mul", [add.node("Cast", [codes], to=ir.DataType.FLOAT), scale])

    def _stored(self, add: Before, weight: Codes) -> ir.Value:
        return self.store.put(add, weight.codes, self.dtype)


def _channel_axis(weight: Codes) -> int:
    return int(weight.scale.shape[0] != weight.codes.shape[0])


def _is_all_float8(source: ActivationMark | None, weight: WeightMark) -> bool:
    numbers = [] if source is None else [source.format.number, weight.format.number]
    return bool(numbers) and all(number.dtype.is_floating_point for number in numbers)


def _is_lookup(reader: ir.Node, position: int, table: Codes) -> bool:
    is_rows = reader.op_type == "Gather" and position == 0 and not reader.attributes.get_int("axis")
    has_row_scales = table.scale.size == 1 or len(table.scale) == len(table.codes)
    return is_rows and has_row_scales and table.codes.ndim == 2 and table.codes.dtype == np.int8


def _has_integer_kernel(layer: ir.Node, source: ActivationMark, weight: Codes) -> bool:
    return _has_plain_codes(layer, weight) and source.format.is_static_int8


def _has_plain_codes(layer: ir.Node, weight: Codes) -> bool:
    is_plain = weight.group_size is None and layer.op_type != "ConvTranspose"
    return is_plain and weight.codes.dtype == np.int8


def _ends_in_four_bits(conv: ir.Node, weight: Codes) -> bool:
    """Whether its output has a 4-bit site, whose codes the kernel can write."""
    has_bias = editing.operand(conv, 2) is not None
    if has_bias and layers.constant_bias(conv, len(weight.codes)) is None:
        return False
    return weight.codes[0].size < thresholds.MOST_INPUTS and four_bits.output_of(conv) is not None
