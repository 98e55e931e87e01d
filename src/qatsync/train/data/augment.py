"""Crops, flips and blanked patches. Drawn here, and applied by Pillow or by resample.py."""

import math

import numpy as np
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as transforms

from qatsync.train.data.order import stream, uniform
from qatsync.train.data.preprocessing import Preprocessing, Size, height_and_width

PADDING = 1 / 8  # of the short side: 4 pixels on CIFAR
_TRIES = 10
_LONGEST = 16  # times the short side
_DRAWS = 3 + 2 * _TRIES


def draw(seed: int, samples: np.ndarray) -> np.ndarray:
    """The random numbers that ``crops`` needs."""
    return uniform(stream(seed, 1), samples, _DRAWS)


def crops(
    kind: str, sizes: np.ndarray, draws: np.ndarray, how: Preprocessing | None = None
) -> np.ndarray:
    """Rows of (left, top, width, height, flip) for images whose sizes are (width, height)."""
    place, flip = draws[:, :2], draws[:, 2:3] < 0.5
    if kind == "resized-crop":
        extent, found = _random_extent(sizes, draws[:, 3:])
        corner = np.where(found, np.floor(place * (sizes - extent + 1)), (sizes - extent) // 2)
    else:
        extent = _usual_extent(sizes, how or Preprocessing())
        reach = 0 if kind == "none" else np.ceil(extent * PADDING)
        corner = (sizes - extent) // 2 + np.floor(place * (2 * reach + 1)) - reach
    flip &= kind in ("resized-crop", "pad-crop-flip")
    return np.hstack([corner, extent, flip]).astype(np.int64)


def _usual_extent(sizes: np.ndarray, how: Preprocessing) -> np.ndarray:
    """The most of each image that has the input's proportions, or all if the model squashes it."""
    if how.crop_mode == "squash":
        return sizes
    shape = np.array(how.train_shape[::-1])
    return np.rint(shape * (sizes / shape).min(axis=1, keepdims=True)).clip(min=1)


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


def patches(seed: int, samples: np.ndarray, size: Size, chance: float) -> np.ndarray:
    """Rows of (left, top, right, bottom) to blank: 2% to 33% of the area, or nothing."""
    draws = uniform(stream(seed, 2), samples, 5)
    height, width = height_and_width(size)
    area = height * width * (0.02 + 0.31 * draws[:, 0])
    aspect = np.exp((2 * draws[:, 1] - 1) * math.log(3))
    extent = np.rint(np.sqrt(np.stack([area * aspect, area / aspect], axis=1)))
    extent = extent.clip(max=[width, height])
    extent *= draws[:, 2:3] < chance
    corner = np.floor(draws[:, 3:] * ([width, height] - extent + 1))
    return np.hstack([corner, corner + extent]).astype(np.int64)


def training_view(image: Image.Image, crop: np.ndarray, how: Preprocessing) -> Image.Image:
    left, top, width, height, flip = crop.tolist()
    image = image.crop((left, top, left + width, top + height))
    image = transforms.resize(image, list(how.train_shape), _mode(how))
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flip else image


def validation_view(image: Image.Image, how: Preprocessing) -> Image.Image:
    """Resized and cropped. The crop modes are timm's, and ``center`` is torchvision's too."""
    height, width = height_and_width(how.val_resize_size)
    longest = min(image.size) * _LONGEST
    if how.crop_mode == "center" and max(image.size) > longest:
        # Enlarging a whole thin strip could take gigabytes.
        middle = [min(image.height, longest), min(image.width, longest)]
        image = transforms.center_crop(image, middle)
    if how.crop_mode == "squash":
        size = [height, width]
    elif how.crop_mode == "center" and height == width:
        size = [height]  # the short side
    else:
        fit = max if how.crop_mode == "border" else min
        shrink = fit(image.height / height, image.width / width)
        size = [max(1, round(side / shrink)) for side in (image.height, image.width)]
    image = transforms.resize(image, size, _mode(how))
    if how.crop_mode == "border":
        image = _padded(image, how)
    return transforms.center_crop(image, list(how.val_shape))


def _padded(image: Image.Image, how: Preprocessing) -> Image.Image:
    """In the middle of the mean colour, at least as large as the crop."""
    height, width = max(image.height, how.val_shape[0]), max(image.width, how.val_shape[1])
    canvas = Image.new("RGB", (width, height), tuple(round(255 * mean) for mean in how.mean))
    canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return canvas


def _mode(how: Preprocessing) -> InterpolationMode:
    return InterpolationMode(how.interpolation)
