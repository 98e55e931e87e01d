"""Writing a prepared model as ONNX, and running the file. ONNX itself is imported on first use."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from qatsync._examples import as_call
from qatsync._imports import require
from qatsync.algorithms.diagnosis import lost_accuracy

if TYPE_CHECKING:
    from qatsync.exporters.onnx.runtime import Exported

DynamicAxes = Mapping[str, Sequence[int] | Mapping[int, str]]


def export(
    model: nn.Module,
    example: Any,
    path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
) -> Path:
    """Write ``model``, as it computes in eval mode, to an ONNX file with Q/DQ nodes.

    The file is run on the example, with a warning if it disagrees with the model. The model is not
    changed, and neither is ``path`` if this raises. Inside ``qatsync.disabled(model)`` this writes
    the float model.

    Args:
        example: A tuple of arguments, a dict of keyword arguments, or else the one argument. Its
            tensors become the file's inputs, and its other values are fixed in the file.
        input_names: One for each tensor in the example. By default, those of ``forward``.
        output_names: One for each tensor in the output. By default, its keys or ``output``.
        dynamic_axes: The axes that may vary, by input name: ``{"x": [0]}`` or
            ``{"x": {0: "batch"}}``. By default, all that the model allows, except that an
            image (a float tensor with four axes or more) varies only in its first.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(
            f"export takes (model, example, path), and this path is a {type(path).__name__}"
        )
    _require_onnx("onnx", "onnx_ir", "onnxruntime", "onnxscript")
    from qatsync.exporters.onnx.writer import write

    notes = write(model, example, Path(path), input_names, output_names, dynamic_axes)
    for note in (*notes, *lost_accuracy(model, as_call(example))):
        warnings.warn(f"qatsync: {note}", stacklevel=2)
    return Path(path)


def load(path: str | os.PathLike[str], *, providers: Sequence[Any] | None = None) -> "Exported":
    """An exported file on ONNX Runtime, called as the model was: tensors in, tensors out.

    Args:
        providers: ONNX Runtime's execution providers. By default, the CPU.
    """
    _require_onnx("onnx", "onnxruntime")
    from qatsync.exporters.onnx.runtime import Exported

    return Exported(Path(path), providers)


def _require_onnx(*modules: str) -> None:
    try:
        for module in modules:
            require(module, "export")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error} With onnxruntime-gpu, which that would overwrite, use the 'export-gpu' "
            "extra; with another build of ONNX Runtime, the 'onnx' extra.",
            name=error.name,
        ) from error
