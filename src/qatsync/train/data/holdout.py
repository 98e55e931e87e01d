"""``--holdout``: validating on a slice of the training images."""

import numpy as np
from PIL import Image

from qatsync.train.data.folder import Images
from qatsync.train.data.order import uniform


class _Subset:
    def __init__(self, images: Images, chosen: np.ndarray) -> None:
        self._images, self._chosen = images, np.sort(chosen)
        self.labels = images.labels[self._chosen]

    def name(self, index: int) -> str:
        return self._images.name(self._chosen[index])

    def open(self, index: int) -> Image.Image:
        return self._images.open(self._chosen[index])


def hold_out(images: Images, count: int) -> tuple[Images, Images]:
    """All but ``count`` images, and those. Every run on the same files picks the same ones."""
    total = len(images.labels)
    if count > total - 2:
        raise ValueError(f"--holdout {count} leaves too few of the {total} training images")
    order = np.argsort(uniform(0, np.arange(total), 1)[:, 0], kind="stable")
    return _Subset(images, order[count:]), _Subset(images, order[:count])
