"""Writing a file beside its destination, and moving it there only when it is whole."""

import ctypes
import gc
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A place to write to. What is there replaces ``path`` unless the block raises.

    A file at ``data_of(draft)`` moves with it. Anything else in the draft's folder is deleted.
    """
    if path.is_dir():
        example = path / f"model{path.suffix or '.onnx'}"
        raise IsADirectoryError(f"{path} is a folder; name a file, such as {example}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(prefix=".qatsync-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        if data_of(draft).exists():
            _flush(data_of(draft))
            path.unlink(missing_ok=True)  # an older graph must never meet these weights
            os.replace(data_of(draft), data_of(path))
        _flush(draft)
        os.replace(draft, path)


def data_of(path: Path) -> Path:
    """Where the weights go, if they do not fit in the file."""
    return path.with_name(f"{path.name}.data")


def release_memory() -> None:
    """Graphs are cycles that hold weights. And glibc keeps what is freed, unless it is asked."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
