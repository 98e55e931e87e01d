"""Writing a file beside its destination, and moving it there only when it is whole."""

import gc
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from qatsync import _memory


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


@contextmanager
def draft_of_folder(path: Path, outdated: Sequence[str]) -> Iterator[Path]:
    """The same for a folder. Its files stay, unless the draft has them or they match a glob."""
    path = path.resolve()
    if path.is_file():
        raise NotADirectoryError(f"{path} is a file, and this target writes a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path == Path.cwd() or os.path.ismount(path):
        raise ValueError(f"{path} cannot be replaced whole; name a new folder inside it")
    with tempfile.TemporaryDirectory(prefix=".qatsync-", dir=path.parent) as folder:
        draft, earlier = Path(folder, "draft"), Path(folder, "earlier")
        draft.mkdir()
        yield draft
        for file in filter(Path.is_file, draft.rglob("*")):
            _flush(file)
        if path.exists():
            skipped = shutil.ignore_patterns(*outdated, *os.listdir(draft))

            def at_the_top(inside: str, names: list[str]) -> set[str]:
                return skipped(inside, names) if Path(inside) == path else set()

            shutil.copytree(path, draft, symlinks=True, ignore=at_the_top, dirs_exist_ok=True)
        try:
            if path.exists():
                path.rename(earlier)
            draft.rename(path)
        finally:
            if earlier.exists() and not path.exists():
                earlier.rename(path)


def data_of(path: Path) -> Path:
    """Where the weights go, if they do not fit in the file."""
    return path.with_name(f"{path.name}.data")


def release_memory() -> None:
    """Graphs are cycles that hold weights."""
    gc.collect()
    _memory.trim()


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
