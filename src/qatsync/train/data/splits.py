"""Which images a run trains and validates on."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from qatsync.train.data import digits, folder
from qatsync.train.data.order import uniform
from qatsync.train.settings import Settings


def find_images(
    settings: Settings, saved: dict[str, Any] | None, say: Callable[[str], None]
) -> tuple[list[str], folder.Images | None, folder.Images]:
    """The class names, the training images unless none are needed, and the validation images."""
    path = settings.data_path
    if path is None and settings.holdout:
        return digits.CLASSES, *hold_out(digits.Digits(train=True), settings.holdout)
    if path is None:
        return digits.CLASSES, digits.Digits(train=True), digits.Digits(train=False)
    known = saved["description"]["classes"] if saved else None
    calibrated = saved is not None and saved["progress"]["phase"] == "qat"
    if known and calibrated and settings.test_only and not settings.holdout:
        return known, None, folder.Folder(folder.find_split(path, folder.VAL_NAMES), known, say)
    train_root = folder.find_split(path, folder.TRAIN_NAMES)
    val_root = None if settings.holdout else folder.find_split(path, folder.VAL_NAMES)
    classes = folder.find_classes(train_root)
    if known not in (None, classes):
        raise ValueError(
            f"{train_root} has other classes than {settings.resume} was trained on; "
            "to start from its weights, pass it as --weights"
        )
    train = folder.Folder(train_root, classes, say)
    # A stray folder would take a label and shift all later ones.
    if len(empty := np.setdiff1d(np.arange(len(classes)), train.labels)):
        raise ValueError(f"{train_root / classes[empty[0]]} has no images; fill or remove it")
    if val_root is None:
        return classes, *hold_out(train, settings.holdout)
    return classes, train, folder.Folder(val_root, classes, say)


class _Subset:
    def __init__(self, images: folder.Images, chosen: np.ndarray) -> None:
        self._images, self._chosen = images, np.sort(chosen)
        self.labels = images.labels[self._chosen]

    def name(self, index: int) -> str:
        return self._images.name(self._chosen[index])

    def open(self, index: int) -> Image.Image:
        return self._images.open(self._chosen[index])


def hold_out(images: folder.Images, count: int) -> tuple[folder.Images, folder.Images]:
    """All but ``count`` images, and those. Every run on the same files picks the same ones."""
    total = len(images.labels)
    if count > total - 2:
        raise ValueError(f"--holdout {count} leaves too few of the {total} training images")
    order = np.argsort(uniform(0, np.arange(total), 1)[:, 0], kind="stable")
    return _Subset(images, order[count:]), _Subset(images, order[:count])
