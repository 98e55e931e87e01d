"""Writing an ONNX model."""

from pathlib import Path

import onnx_ir as ir

from qatsync.exporters.saving import data_of

# Protobuf holds 2 GiB at most, and the graph needs some of that.
LARGEST_FILE = 2**31 - 2**26


def save(model: ir.Model, path: Path) -> None:
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    data_of(path).unlink(missing_ok=True)
    # The format is given, since ONNX would write text to a path that ends in .json.
    data = data_of(path).name if size > LARGEST_FILE else None
    ir.save(model, path, format="protobuf", external_data=data)
