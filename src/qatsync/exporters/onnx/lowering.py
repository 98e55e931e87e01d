"""From a traced graph with markers to one that a runtime runs as it was trained."""

from collections.abc import Iterator

import onnx_ir as ir

from qatsync.exporters.markers import Marks
from qatsync.exporters.onnx import activations, alignment, detours, editing, pooling, tidy, weights
from qatsync.targets import TARGETS
from qatsync.targets.onnxruntime import OnnxRuntime


def lower(model: ir.Model, marks: Marks) -> None:
    pooling.lower_ceil_mode(model)
    activations.lower(model, marks)
    weights.lower(model, marks)
    _prevent_inexact_rewrites(model)
    pooling.prevent_overflow(model)
    if isinstance(TARGETS[marks.target()], OnnxRuntime):
        tidy.drop_unused(model)
        alignment.pad_channels(model)
        detours.take(model)
    tidy.finish(model)


def _prevent_inexact_rewrites(model: ir.Model) -> None:
    """ONNX Runtime changes the arithmetic of two patterns that start with a DQ.

    It rounds the weight and bias of a float layer between a DQ and a Q, and it merges two Q/DQ
    pairs in a row into one with a scale of its own.
    """
    for node in editing.nodes(model, "Conv", "ConvTranspose", "Gemm", "MatMul", "QuantizeLinear"):
        mark = activations.mark_of(node.inputs[0])
        if mark is None or not isinstance(mark.target, OnnxRuntime):
            continue
        if node.op_type == "QuantizeLinear" or not node.meta.get("is_exact"):
            activations.hide_grid(node)


def notes(model: ir.Model, marks: Marks) -> Iterator[str]:
    """Of ops that the parser of TensorRT for RTX refuses."""
    if marks.target() != "tensorrt":
        return
    if list(editing.nodes(model, "NonZero")):
        yield (
            "the file picks a number of elements that depends on the data (NonZero), as a "
            "detector's post-processing does. TensorRT for RTX cannot build that; for it, export "
            "a module that calls only the parts before"
        )
    if any(node.attributes.get_int("antialias") for node in editing.nodes(model, "Resize")):
        yield "TensorRT cannot build an antialiased resize; use antialias=False, or a fixed size"
