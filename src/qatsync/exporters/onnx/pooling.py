"""Pooling, for the options that ONNX Runtime gets wrong."""

import itertools
import math
from collections.abc import Sequence

import onnx_ir as ir

from qatsync.exporters.onnx import activations, editing

_WINDOW = ("kernel_shape", "strides", "pads")
# The integer kernel adds up to 255 for each pixel, in an int32.
_MOST_PIXELS = 2**31 // 255


def lower_ceil_mode(model: ir.Model) -> None:
    """Replace ``ceil_mode`` by padding where ONNX Runtime would not follow torch.

    Its integer kernel counts what overhangs as if it were padding. And its shape inference keeps a
    last window that starts in the padding, which torch drops.
    """
    for node in editing.nodes(model, "AveragePool", "MaxPool"):
        attributes = node.attributes
        if not _needs_padding(node):
            continue
        kernel, stride, pads = (attributes[name].as_ints() for name in _WINDOW)
        before = list(pads[: len(kernel)])
        after = ceil_padding(kernel, stride, before)
        if attributes.get_int("count_include_pad"):
            if any(before):
                _pad_input(node, before)
            before, after = [0] * len(kernel), [a - b for a, b in zip(after, before, strict=True)]
            attributes.add(ir.AttrInt64("count_include_pad", 0))
        attributes.add(ir.AttrInt64("ceil_mode", 0))
        attributes.add(ir.AttrInt64s("pads", [*before, *after]))


def _needs_padding(node: ir.Node) -> bool:
    attributes = node.attributes
    if not attributes.get_int("ceil_mode") or max(attributes.get_ints("dilations") or [1]) > 1:
        return False
    windows = zip(*(attributes[name].as_ints() for name in _WINDOW), strict=False)
    for size, (kernel, stride, pad) in itertools.zip_longest(_sizes(node), windows):
        fits = stride == 1 or (size is not None and (size + 2 * pad - kernel) % stride == 0)
        if pad + stride > kernel or (attributes.get_int("count_include_pad") and not fits):
            return True
    return False


def _sizes(node: ir.Node) -> list[int | None]:
    """Of the axes that are pooled. None for one that may vary."""
    shape = None if node.inputs[0] is None else node.inputs[0].shape
    return [size if isinstance(size, int) else None for size in list(shape or ())[2:]]


def ceil_padding(kernel: Sequence[int], stride: Sequence[int], before: Sequence[int]) -> list[int]:
    """What to pad the end by, so that a last window may overhang but starts inside the input."""
    return [min(p + s - 1, k - 1) for k, s, p in zip(kernel, stride, before, strict=True)]


def _pad_input(node: ir.Node, padding: list[int]) -> None:
    add = editing.Before(node)
    pads = add.constant("pads", [0, 0, *padding] * 2, ir.DataType.INT64)
    node.replace_input_with(0, add.node("Pad", [node.inputs[0], pads]))


def prevent_overflow(model: ir.Model) -> None:
    """Send a pool to the float kernel if the integer one could not hold its sum."""
    for node in editing.nodes(model, "AveragePool", "GlobalAveragePool"):
        window = node.attributes.get_ints("kernel_shape") or _sizes(node)
        if math.prod(size or 1 for size in window) > _MOST_PIXELS:
            activations.hide_grid(node)
