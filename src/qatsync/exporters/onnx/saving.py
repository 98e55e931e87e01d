"""Writing an ONNX model one weight at a time. Protobuf would hold the whole file three times."""

from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import external_data_helper as external

from qatsync.exporters.saving import data_of

# Protobuf holds 2 GiB at most, and the graph needs some of that.
LARGEST_FILE = 2**31 - 2**26
_SMALLEST_WEIGHT = 2**14  # bytes. Shape inference reads smaller constants, so they stay inline.


def save_draft(model: ir.Model, path: Path) -> None:
    """Save with the weights in a file of their own, to which ``model`` refers from now on."""
    data = data_of(path)
    data.unlink(missing_ok=True)
    ir.external_data.unload_from_model(
        model, data.parent, data.name, size_threshold_bytes=_SMALLEST_WEIGHT
    )
    save_graph(model, path)


def save_final(model: ir.Model, path: Path) -> None:
    """Save the drafted model again, in one file if it fits."""
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > LARGEST_FILE:
        save_graph(model, path)
    else:
        _save_with_weights(ir.to_proto(model), path)
        data_of(path).unlink(missing_ok=True)


def save_graph(model: ir.Model, path: Path) -> None:
    # The format is given, since ONNX would write text to a path that ends in .json.
    ir.save(model, path, format="protobuf")


def _save_with_weights(proto: onnx.ModelProto, path: Path) -> None:
    """A message is its fields in any order, so each weight's bytes can follow the rest."""
    tensors = list(proto.graph.initializer)
    proto.graph.ClearField("initializer")
    external.load_external_data_for_model(proto, str(path.parent))  # those in branches
    pieces = [(proto.graph.SerializeToString(), 0, 0), *map(_initializer, tensors)]
    proto.ClearField("graph")
    size = sum(len(head) + length for head, _, length in pieces)
    with path.open("wb") as file:
        file.write(proto.SerializeToString() + _field(onnx.ModelProto.GRAPH_FIELD_NUMBER, size))
        for head, offset, length in pieces:
            file.write(head)
            if length:
                with data_of(path).open("rb") as data:
                    data.seek(offset)
                    file.write(data.read(length))


def _initializer(tensor: onnx.TensorProto) -> tuple[bytes, int, int]:
    """Its bytes up to the values, and the offset and length of those in the data file."""
    offset, length, values = 0, 0, b""
    if external.uses_external_data(tensor):
        place = external.ExternalDataInfo(tensor)
        offset, length = place.offset or 0, place.length or 0
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        values = _field(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, length)
    head = tensor.SerializeToString() + values
    field = _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(head) + length)
    return field + head, offset, length


def _field(number: int, length: int) -> bytes:
    """How a field of this many bytes starts: its tag, and then its length in base 128."""
    start = [number << 3 | 2]
    while length > 127:
        start.append(length & 127 | 128)
        length >>= 7
    return bytes([*start, length])
