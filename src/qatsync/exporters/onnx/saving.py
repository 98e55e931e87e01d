"""Writing a file beside its destination, and moving it there only when it is whole."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

# Protobuf holds 2 GiB at most, and the graph needs some of that.
LARGEST_FILE = 2**31 - 2**26


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A place to write to. What is there replaces ``path`` unless the block raises."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file, such as {path / 'model.onnx'}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=".qatsync-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        if _data_of(draft).exists():
            _flush(_data_of(draft))
            path.unlink(missing_ok=True)  # an older graph must never meet these weights
            os.replace(_data_of(draft), _data_of(path))
        _flush(draft)
        os.replace(draft, path)


def save(model: ir.Model, path: Path) -> None:
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    _data_of(path).unlink(missing_ok=True)
    # The format is given, since ONNX would write text to a path that ends in .json.
    data = _data_of(path).name if size > LARGEST_FILE else None
    ir.save(model, path, format="protobuf", external_data=data)


def _data_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
