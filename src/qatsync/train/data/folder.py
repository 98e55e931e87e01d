"""Finding the images of a data set laid out as SPLIT/CLASS/FILE."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from qatsync.train.data.decode import open_rgb

TRAIN_NAMES = ("train", "training")
VAL_NAMES = ("val", "valid", "validation", "test")
_EXTENSIONS = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pnm"),
}
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}


class Images(Protocol):
    labels: np.ndarray

    def name(self, index: int) -> str: ...

    def open(self, index: int) -> Image.Image: ...


class Folder:
    """A file list in flat arrays. Forked readers would each end up copying Python strings."""

    def __init__(self, root: Path, classes: list[str], say: Callable[[str], None]) -> None:
        self.root = root
        label_of = {name: label for label, name in enumerate(classes)}
        self._names = bytearray()
        ends, labels, others = [0], [], []
        for directory in _entries(root):
            for file in _files(directory) if directory.is_dir() else [directory.name]:
                if os.path.splitext(file)[1].lower() not in _EXTENSIONS or not directory.is_dir():
                    others.append(file)
                elif (label := label_of.get(_plain(directory.name))) is None:
                    raise ValueError(f"{directory.path} is not one of the training classes")
                else:
                    self._names += os.fsencode(file)
                    ends.append(len(self._names))
                    labels.append(label)
        if not labels:
            raise ValueError(f"{root} has no images; they belong in {root}/CLASS/")
        if others:
            say(
                f"Ignoring {len(others)} files that are not images in a class folder, "
                f"such as {root / others[0]}"
            )
        self._ends = np.array(ends, dtype=np.int64)
        self.labels = np.array(labels, dtype=np.int64)

    def name(self, index: int) -> str:
        name = self._names[self._ends[index] : self._ends[index + 1]]
        return os.path.join(self.root, os.fsdecode(bytes(name)))

    def open(self, index: int) -> Image.Image:
        return open_rgb(self.name(index))


def find_split(data_path: str, names: tuple[str, ...]) -> Path:
    root = Path(data_path)
    if not root.is_dir():
        raise ValueError(f"--data-path {root} is not a folder")
    present = {entry.name.lower(): entry.path for entry in _entries(root) if entry.is_dir()}
    for name in names:
        if name in present:
            return Path(present[name])
    raise ValueError(f"--data-path {root} has no folder named {' or '.join(names)}")


def find_classes(split: Path) -> list[str]:
    classes = [_plain(entry.name) for entry in _entries(split) if entry.is_dir()]
    if len(classes) < 2:
        raise ValueError(f"{split} needs a folder for each class, and has {len(classes)}")
    return classes


def _plain(name: str) -> str:
    """macOS spells an accent as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _entries(directory: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        kept = [e for e in entries if e.name[0] != "." and e.name.lower() not in _CLUTTER]
    return sorted(kept, key=lambda entry: (_plain(entry.name), entry.name))


def _files(directory: os.DirEntry[str], above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The files below a directory, as paths that start with its name."""
    real = os.path.realpath(directory)
    if real in above:  # a link back up
        return
    for entry in _entries(directory.path):
        for name in _files(entry, above | {real}) if entry.is_dir() else [entry.name]:
            yield directory.name + os.sep + name
