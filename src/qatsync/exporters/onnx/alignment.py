"""Padding channels with zero weights, so that convolutions get ONNX Runtime's fast integer kernels.

Those take 16 output channels or more, and inputs and outputs in fours; if depthwise, in sixteens.
Other shapes run up to four times as long. No value changes. The constants are padded by Pad nodes,
which a runtime folds on loading, so the file still holds exactly the model's codes.
"""

import onnx_ir as ir

from qatsync.exporters.onnx import activations, editing
from qatsync.exporters.onnx.editing import Before
from qatsync.targets.onnxruntime import is_stem

WEIGHT_SHAPE = "weight_shape"  # in the ``meta`` of each layer that is on integers
_UNARY_NAMES = """
    AveragePool Clip DequantizeLinear GlobalAveragePool HardSigmoid HardSwish Identity LeakyRelu
    QuantizeLinear Relu Sigmoid
"""
_UNARY = frozenset(_UNARY_NAMES.split())


def pad_channels(model: ir.Model) -> None:
    seen: set[ir.Node] = set()
    for conv in editing.nodes(model, "Conv"):
        if conv not in seen and _kind(conv) == "dense":
            channels = _Channels(conv)
            seen.update(channels.writers)
            if channels.is_closed and (extra := channels.missing()):
                channels.pad(extra)
    for conv in editing.nodes(model, "Conv"):
        if _kind(conv) == "dense":
            _pad_stem(conv)


def _kind(node: ir.Node) -> str | None:
    if node.op_type != "Conv" or (shape := node.meta.get(WEIGHT_SHAPE)) is None:
        return None
    groups = node.attributes.get_int("group", 1)
    return "dense" if groups == 1 else "depthwise" if shape[:2] == (groups, 1) else None


class _Channels:
    """The tensors that have one convolution's output channels, and the layers around them."""

    def __init__(self, conv: ir.Node) -> None:
        shape = conv.meta[WEIGHT_SHAPE]
        self.count, self.rank, self.graph = shape[0], len(shape), conv.graph
        self.values = [conv.outputs[0]]
        self.writers: list[ir.Node] = []
        self.depthwise: list[ir.Node] = []
        self.readers: list[ir.Node] = []
        # Whether only zero weights would read more channels. The list grows on the way.
        self.is_closed = all(self._is_made(v) and self._is_read(v) for v in self.values)

    def _is_made(self, value: ir.Value) -> bool:
        node = value.producer()
        if node is None or node.graph is not self.graph:
            return False
        if (kind := _kind(node)) is not None:
            shape = node.meta[WEIGHT_SHAPE]
            (self.writers if kind == "dense" else self.depthwise).append(node)
            if (shape[0], len(shape)) != (self.count, self.rank):  # it is broadcast
                return False
        self._add(*_same_channels(node))
        return kind == "dense" or bool(_same_channels(node))

    def _is_read(self, value: ir.Value) -> bool:
        for node, position in value.uses():
            if _kind(node) == "dense" and position == 0:
                self.readers.append(node)
            elif value in _same_channels(node):
                self._add(node.outputs[0])
            else:
                return False
        return not value.is_graph_output()

    def _add(self, *values: ir.Value) -> None:
        self.values.extend(value for value in dict.fromkeys(values) if value not in self.values)

    def missing(self) -> int:
        if self.depthwise or self.count < 16:
            return -self.count % 16
        return -self.count % 4

    def pad(self, extra: int) -> None:
        for conv in (*self.writers, *self.depthwise):
            _pad_weight(conv, 0, extra)
        for conv in self.depthwise:
            conv.attributes.add(ir.AttrInt64("group", self.count + extra))
        for conv in self.readers:
            _pad_weight(conv, 1, extra)
        for value in self.values:
            if value.shape is not None:
                value.shape = ir.Shape([value.shape[0], self.count + extra, *value.shape[2:]])


def _same_channels(node: ir.Node) -> list[ir.Value]:
    """The inputs of an op that treats each channel by itself, or none for another op."""
    if node.op_type in ("Add", "Mul"):
        return [value for value in node.inputs if value is not None and not _is_number(value)]
    is_pool = node.op_type == "MaxPool" and not any(each.uses() for each in node.outputs[1:])
    if node.op_type in _UNARY or is_pool or _kind(node) == "depthwise":
        return [value for value in node.inputs[:1] if value is not None]
    return []


def _is_number(value: ir.Value) -> bool:
    source = editing.made_by(value, "DequantizeLinear")
    array = editing.constant(value if source is None else source.inputs[0])
    return array is not None and array.ndim == 0


def _pad_stem(conv: ir.Node) -> None:
    """An image gets a fourth channel."""
    outputs, channels, *kernel = conv.meta[WEIGHT_SHAPE]
    source = editing.made_by(conv.inputs[0], "DequantizeLinear")
    mark = activations.mark_of(conv.inputs[0])
    if source is None or mark is None or not is_stem(channels, kernel):
        return
    if outputs >= 16 and outputs % 4 == 0:
        add = Before(conv)
        codes = _padded(add, source.inputs[0], 1, 4 - channels)
        conv.replace_input_with(0, activations.dequantize(add, [codes, *source.inputs[1:]], mark))
        _pad_weight(conv, 1, 4 - channels)


def _pad_weight(conv: ir.Node, axis: int, extra: int) -> None:
    """With zero codes. For new output channels, also the bias, the scales and the zero points."""
    shape = list(conv.meta[WEIGHT_SHAPE])
    shape[axis] += extra
    conv.meta[WEIGHT_SHAPE] = tuple(shape)
    for constant in filter(None, conv.inputs[1 : 3 if axis == 0 else 2]):
        dequantize = editing.made_by(constant, "DequantizeLinear")
        assert dequantize is not None
        add, (codes, *grid) = Before(dequantize, f"{conv.name}"), dequantize.inputs
        dequantize.replace_input_with(0, _padded(add, codes, axis, extra))
        for position, value in enumerate(grid, 1):
            array = editing.constant(value)
            if axis == 0 and array is not None and array.ndim:
                dequantize.replace_input_with(position, _padded(add, value, 0, extra, "edge"))


def _padded(
    add: Before, value: ir.Value | None, axis: int, extra: int, mode: str = "constant"
) -> ir.Value:
    pads, axes = add.constant("pads", [0, extra]), add.constant("axes", [axis])
    return add.node("Pad", [value, pads, None, axes], mode=mode)
