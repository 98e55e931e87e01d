"""Crops, flips and blanked patches. Drawn here, and applied by Pillow or by resample.py."""

import math

import numpy as np
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as transforms

from qatsync.train.data.order import stream, uniform
from qatsync.train.data.preprocessing import Preprocessing

PADDING = 1 / 8  # of the short side: 4 pixels on CIFAR
_TRIES = 10
_LONGEST = 16  # times the short side
_DRAWS = 3 + 2 * _TRIES


def draw(seed: int, samples: np.ndarray) -> np.ndarray:
    """The random numbers that ``crops`` needs."""
    return uniform(stream(seed, 1), samples, _DRAWS)


def crops(kind: str, sizes: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Rows of (left, top, width, height, flip) for images whose sizes are (width, height)."""
    place, flip = draws[:, :2], draws[:, 2:3] < 0.5
    if kind == "resized-crop":
        extent, found = _random_extent(sizes, draws[:, 3:])
        corner = np.where(found, np.floor(place * (sizes - extent + 1)), (sizes - extent) // 2)
    else:
        extent = sizes.min(axis=1, keepdims=True).repeat(2, axis=1)
        reach = 0 if kind == "none" else np.ceil(extent * PADDING)
        corner = (sizes - extent) // 2 + np.floor(place * (2 * reach + 1)) - reach
    flip &= kind in ("resized-crop", "pad-crop-flip")
    return np.hstack([corner, extent, flip]).astype(np.int64)


def _random_extent(sizes: np.ndarray, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first try that fits, of 8% to 100% of the area with sides from 3:4 to 4:3.

    Also says where one did. Elsewhere the extent is the largest of such a shape.
    """
    area = sizes.prod(axis=1, keepdims=True) * (0.08 + 0.92 * draws[:, :_TRIES])
    aspect = np.exp((2 * draws[:, _TRIES:] - 1) * math.log(4 / 3))
    tries = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=2)))
    fits = ((tries >= 1) & (tries <= sizes[:, None])).all(axis=2)
    first = tries[np.arange(len(sizes)), fits.argmax(axis=1)]
    largest = np.minimum(sizes, np.rint(sizes[:, ::-1] * 4 / 3))
    found = fits.any(axis=1, keepdims=True)
    return np.where(found, first, largest), found


def patches(seed: int, samples: np.ndarray, side: int, chance: float) -> np.ndarray:
    """Rows of (left, top, right, bottom) to blank: 2% to 33% of the area, or nothing."""
    draws = uniform(stream(seed, 2), samples, 5)
    area = side * side * (0.02 + 0.31 * draws[:, 0])
    aspect = np.exp((2 * draws[:, 1] - 1) * math.log(3))
    extent = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=1)))
    extent *= draws[:, 2:3] < chance
    corner = np.floor(draws[:, 3:] * (side - extent + 1))
    return np.hstack([corner, corner + extent]).astype(np.int64)


def training_view(image: Image.Image, crop: np.ndarray, how: Preprocessing) -> Image.Image:
    left, top, width, height, flip = crop.tolist()
    image = image.crop((left, top, left + width, top + height))
    image = transforms.resize(image, [how.train_crop_size] * 2, _mode(how))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image


def validation_view(image: Image.Image, how: Preprocessing) -> Image.Image:
    longest = min(image.size) * _LONGEST
    if max(image.size) > longest:  # Enlarging a whole thin strip could take gigabytes.
        middle = [min(image.height, longest), min(image.width, longest)]
        image = transforms.center_crop(image, middle)
    image = transforms.resize(image, [how.val_resize_size], _mode(how))
    return transforms.center_crop(image, [how.val_crop_size])


def _mode(how: Preprocessing) -> InterpolationMode:
    return InterpolationMode(how.interpolation)
